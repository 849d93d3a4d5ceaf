"""The tracker with a server."""

import socket
import tempfile
import threading
from contextlib import suppress

import pytest
import torch
from torch import nn

import flatness
from benchmarks.cluster import TOKEN
from flatness.client.collections import Checkpoints
from flatness.engine.building import exporting
from tests.material import refused
from tests.training.runs import TINY, classifier, examples, losses


class Gate:
    """A proxy before the server, which drops every connection while it is shut."""

    def __init__(self, port):
        self.port, self.is_open, self.listener = port, True, socket.create_server(("127.0.0.1", 0))
        self.url, self.sockets = f"http://127.0.0.1:{self.listener.getsockname()[1]}", [self.listener]
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        with suppress(OSError):
            while True:
                pair = self.listener.accept()[0], socket.create_connection(("127.0.0.1", self.port))
                self.sockets += pair
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=self.forward, args=ends, daemon=True).start()

    def forward(self, source, target):
        with suppress(OSError):
            while (data := source.recv(2**16)) and self.is_open:
                target.sendall(data)
            source.shutdown(socket.SHUT_RDWR)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.network, self.factor = classifier(), 1.0

    def forward(self, images):
        return self.factor * self.network(images)


@pytest.fixture
def gate(service):
    yield (gate := Gate(service.port))
    for each in gate.sockets:
        with each, suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


def test_a_server_gives_the_same_figures_later_and_an_outage_loses_none(service, gate, monkeypatch, caplog):
    monkeypatch.setenv("FLATNESS_RETRY_SECONDS", "0")
    options, logged, model = TINY | {"every": 1, "epsilon": 0.8, "auto_epsilon": True}, [], Scaled()
    here = flatness.Tracker(examples(8), **options)
    there = flatness.Tracker(examples(8), server=gate.url, token=TOKEN, log=logged.append, **options)
    gate.is_open = False
    for epoch, (growth, factor) in enumerate(((1, 1.0), (2, 1.0), (1, 3.0))):  # new weights, and then new code
        model.factor = factor
        for parameter in model.parameters():
            parameter.data *= growth
        for tracker in (here, there):
            tracker.step(model, epoch)
        if epoch == 1:
            assert (logged[0]["flatness/failed"], "server_unreachable" in caplog.text) == (1, True)
            gate.is_open = True
    assert 2 not in [each["epoch"] for each in logged]
    state, study = there.state_dict(), there.finish()
    assert losses(study) == pytest.approx(losses(here.finish()), rel=1e-4)
    assert {each["epoch"]: each["flatness/robust_loss"] for each in logged if not each["flatness/failed"]} == losses(
        study
    )
    assert losses(service.client.studies.wait(study.url.rpartition("/")[2]).result) == losses(study)
    resumed = flatness.Tracker(examples(8), server=service.url, token=TOKEN, **options)
    resumed.load_state_dict(state)
    assert losses(resumed.finish()) == losses(study)
    with refused("unauthorized"):
        flatness.Tracker(examples(), server=service.url, token="wrong")


def test_an_epoch_stepped_again_during_its_upload_is_measured_and_leaves_no_file(service, monkeypatch, tmp_path):
    def upload(checkpoints, file):
        together.wait(30)
        return original(checkpoints, file)

    original, together = Checkpoints.upload, threading.Barrier(2)
    tracker = flatness.Tracker(examples(8), server=service.url, token=TOKEN, **TINY)
    monkeypatch.setattr(Checkpoints, "upload", upload)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for scale in (1, 2):
        tracker.step(classifier(scale), 0)
    expected = flatness.measure(classifier(2), examples(8), **TINY).robust_loss.value
    assert losses(tracker.finish()) == pytest.approx({0: expected}, rel=1e-4)
    assert not [*tmp_path.glob("flatness-*")]


class Clipped(nn.Module):
    """Its limits are outside the range of any image, so comparing scores does not show them."""

    def __init__(self):
        super().__init__()
        self.network, self.most = classifier(), 2.0
        self.register_buffer("least", torch.tensor(-1.0), persistent=False)

    def forward(self, images):
        return self.network(images.clamp(max=self.most).maximum(self.least))


def test_an_export_is_used_again_only_while_nothing_but_weights_change(monkeypatch, tmp_path):
    export, made = exporting.export, []
    monkeypatch.setattr(exporting, "export", lambda *given: made.append(export(*given)))
    exporter, model, counts = exporting.Exporter((1, 2, 2)), Clipped(), []
    for change in (list, model.network[2].weight.data.neg_, model.least.zero_, lambda: setattr(model, "most", 1.0)):
        change()
        model._calls = len(counts)
        exporter.export(model, tmp_path / "model.pt2")
        counts.append(len(made))
    assert counts == [1, 1, 2, 3]
