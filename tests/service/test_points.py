"""A job's adversarial images and worst ν, from the confined child to the user's own model."""

import json
import os
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import flatness
from app.operations import backup
from flatness.cli.main import cli
from flatness.inputs import points
from flatness.inputs.datasets import stored
from flatness.inputs.datasets.sources import open_split
from flatness.revision import engine_revision
from flatness.schema.datasets import Decoding
from flatness.service.settings import ServerSettings, SlotSettings
from tests.engine.test_points import losses_of
from tests.material import refused
from tests.service.conftest import member, run_flatness
from tests.service.test_storage import served
from worker.messages import DATASET, POINTS, SCRATCH
from worker.slot import Slot

ASKED = {"examples": 8, "epsilon": 0.02, "measures": "worst_flatness", "precision": "float32"}


@pytest.fixture(scope="module")
def sample(data):
    return data[0][:8], data[1][:8]


@pytest.fixture(scope="module")
def kept(runs, sample):
    return flatness.measure(runs[0], sample, keep_points=True, device="cpu", **ASKED)


@pytest.fixture
def arrays(tmp_path, sample):
    np.savez(file := tmp_path / "small.npz", x=sample[0], y=sample[1])
    return file


def assert_they_give(result, model, labels, found, worst, shift):
    assert losses_of(model, found, labels).mean() == pytest.approx(result["robust_loss"]["value"], abs=1e-5)
    perturbed = losses_of(model, worst, labels, shift).mean()
    assert perturbed == pytest.approx(result["worst_flatness"]["perturbed_loss"], abs=1e-5)


def test_a_live_module_scores_what_the_client_gets_to_the_reported_losses(service, runs, sample):
    result = member(service).measure(runs[0], sample, keep_points=True, **ASKED)
    examples = result.per_example
    assert losses_of(runs[0], result.points, examples.label).tolist() == pytest.approx(examples.robust_loss, abs=1e-5)
    assert (result.points - torch.from_numpy(sample[0][examples.index]) / 255).abs().max() < 0.020001
    assert [*result.worst_shift] == ["1.weight", "1.bias"]
    tensors = result.points, result.worst_points, result.worst_shift
    assert_they_give(result.model_dump(), runs[0], examples.label, *tensors)


def test_the_command_writes_one_file_here_and_from_a_server_where_it_needs_no_torch(
    service, runs, saved, arrays, tmp_path
):
    client, model = member(service), saved(runs[1], "model.pt")
    client.measure(model, arrays, **ASKED)
    (plain,) = client.jobs.list()
    with refused("no_points", "keep_points"):
        client.jobs.save_points(plain.id, tmp_path / "none")
    assert not (tmp_path / "none").exists()

    command = ["measure", str(model), f"--dataset={arrays}", "--json", *(f"--{k}={v}" for k, v in ASKED.items())]
    here, there, again = (tmp_path / name for name in ("here", "there", "again"))
    variables = {"FLATNESS_TOKEN": client.headers["Authorization"].split()[1], "PYTHONPROFILEIMPORTTIME": "1"}
    remote = run_flatness(*command, "--points", there, "--server", service.url, env=os.environ | variables)
    assert (remote.returncode, " torch\n" in remote.stderr) == (0, False)
    local = CliRunner().invoke(cli, [*command, "--points", str(here)])
    for file, output in ((here, local.stdout), (there, remote.stdout)):
        found = load_file(file)
        assert json.loads(safe_open(file, "pt").metadata()["settings"])["epsilon"] == 0.02
        assert sorted(found.pop("index").tolist()) == [*range(8)]
        parts = found.pop("labels").tolist(), found.pop("points"), found.pop("worst_points")
        shift = {name.removeprefix("worst_shift."): own for name, own in found.items()}
        assert_they_give(json.loads(output), runs[1], *parts, shift)

    job, _ = client.jobs.list()
    CliRunner().invoke(cli, ["jobs", "points", job.id, str(again), "--server", service.url], env=variables)
    assert again.read_bytes() == there.read_bytes()
    assert (job.points_bytes, there.stat().st_mode) == (here.stat().st_size, here.stat().st_mode)
    with refused("not_found"):
        member(service).jobs.save_points(job.id, again)
    assert f'/v1/jobs/{job.id}/points"' in service.http.get(f"/jobs/{job.id}", headers=client.headers).text
    assert (
        '"keep_points" value="true" checked'
        in service.http.get(f"/jobs/new?like={job.id}", headers=client.headers).text
    )


def test_a_worker_sends_only_a_plain_file_that_fits_the_result(kept, sample, tmp_path):
    points.save(kept, good := tmp_path / "good")
    tensors, metadata = load_file(good), safe_open(good, "pt").metadata()
    changes = (
        {"points": tensors["points"][:4].clone()},
        {"worst_points": tensors["worst_points"].double()},
        {"labels": tensors["labels"] + 1},
        {"worst_shift.other": torch.zeros(1)},
    )
    faults = [
        lambda file: None,
        lambda file: file.symlink_to(good),
        os.mkfifo,
        lambda file: file.write_bytes(good.read_bytes() + b"more"),
        lambda file: save_file(tensors, file, {"settings": "other"}),
        *(lambda file, change=change: save_file(tensors | change, file, metadata) for change in changes),
    ]
    with closing(Slot(SlotSettings(device="cpu"), tmp_path)) as slot:
        stored.save(open_split(sample, Decoding()), slot.files / DATASET)
        file = tmp_path / SCRATCH / POINTS
        for fault in faults:
            fault(file)
            with refused("invalid_result"):
                slot.points_of(kept)
            file.unlink(missing_ok=True)
        good.rename(file)
        assert slot.points_of(kept) == file


@pytest.fixture
def http(tmp_path, runs, saved, data):
    """A server in this process, with the test in the worker's place."""
    with served(tmp_path / "data", max_upload_bytes=50_000) as http:
        stored.save(open_split((data[0][:64], data[1][:64]), Decoding()), split := tmp_path / "split")
        http.post("/v1/datasets?name=small", content=split.read_bytes()).raise_for_status()
        request = ASKED | {"checkpoint": http.upload(saved(runs[0], "model.pt")), "dataset": "small"}
        worker = {"name": "w", "device": "cpu", "confined": True, "engine": engine_revision()}
        http.submit = lambda **changes: http.post("/v1/jobs", json=request | {"keep_points": True} | changes).json()
        http.claim = lambda: http.post("/v1/workers/claim", json=worker).json()
        http.inputs = http.files()
        yield http


def send(http, claim, content):
    return http.put(f"/v1/workers/jobs/{claim['job']}/points?attempt={claim['attempt']}", content=content).status_code


def conclude(http, claim, measurement=None):
    outcome = {"attempt": claim["attempt"], "measurement": measurement and measurement.model_dump(mode="json")}
    return http.post(f"/v1/workers/jobs/{claim['job']}/outcome", json=outcome).status_code


def test_the_file_lives_and_goes_with_its_job(http, kept, tmp_path):
    def finished(content):
        job, claim = http.submit(), http.claim()
        assert (job["repeated"], send(http, claim, content), conclude(http, claim, kept)) == (False, 204, 204)
        return f"/v1/jobs/{job['id']}"

    def files():
        http.services.files.sweep(http.services.database)
        return [http.services.files.path(name) for name in http.files() - http.inputs]

    refusal = http.submit(examples=64)
    assert (refusal["code"], "keep_points" in refusal["detail"]) == ("job_too_large", True)

    path, first = f"/v1/jobs/{http.submit()['id']}", http.claim()
    assert [send(http, first, b"abandoned"), http.get(f"{path}/points").status_code] == [204, 409]
    assert [len(files()), conclude(http, first), len(files())] == [1, 204, 0]
    second = http.claim()
    assert [send(http, first, b"stale"), conclude(http, second, kept)] == [409, 422]
    assert [send(http, second, bytes(50_001)), send(http, second, b"one"), conclude(http, second, kept)] == [
        413,
        204,
        204,
    ]
    assert (http.get(f"{path}/points").content, http.submit()["repeated"]) == (b"one", True)

    backup.back_up(http.services.settings, tmp_path / "backup")
    backup.restore(ServerSettings(data_dir=tmp_path / "restored"), tmp_path / "backup")
    with served(tmp_path / "restored") as restored:
        assert restored.get(f"{path}/points").content == b"one"

    files()[0].write_bytes(b"damaged")
    assert http.get(f"{path}/points").json()["code"] == "no_points"
    with refused("file_missing"):
        backup.back_up(http.services.settings, tmp_path / "incomplete")
    http.delete(finished(b"two")).raise_for_status()
    assert http.files() == http.inputs

    path = finished(b"three")
    http.put("/v1/baselines/main", json={"checkpoint": http.get(path).json()["checkpoint"]})
    for days, dry_run, count in ((1, False, 0), (0, True, 1), (0, False, 1)):
        cleaned = http.post("/v1/cleanup", json={"older_than_days": days, "dry_run": dry_run}).json()
        assert cleaned == {"checkpoints": 0, "points": count, "bytes": 5 * count}
    assert (http.get(f"{path}/points").status_code, http.get(path).json()["status"]) == (410, "succeeded")
    assert not http.submit()["repeated"]
