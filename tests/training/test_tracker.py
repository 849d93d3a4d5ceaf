"""The tracker in a plain loop."""

import json
import logging
import os
import pickle
import time
from datetime import timedelta

import pytest
import torch
from torch import distributed, nn

import flatness
from tests.material import figures, refused
from tests.training.runs import SNIPPETS, TINY, classifier, examples, loader, losses, scalars, train_one_epoch


def tracked(scales, data=None, **options):
    tracker = flatness.Tracker(data or examples(), **{"every": 1, **TINY, **options})
    for epoch, scale in enumerate(scales):
        tracker.step(classifier(scale), epoch)
    return tracker


def test_the_manuals_loop_logs_to_tensorboard_and_trains_as_it_would_without_a_tracker(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"model": classifier(), "epochs": 2, "test_loader": loader(8), "train_loader": loader(8, 1)}
    torch.manual_seed(0)
    exec(SNIPPETS[0], names := names | {"train_one_epoch": train_one_epoch})
    study, model, state, alone = names["study"], names["model"], torch.get_rng_state(), classifier()
    torch.manual_seed(0)
    for _ in range(2):
        train_one_epoch(alone)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(model[2].weight, alone[2].weight)
    assert torch.equal(model[2].weight.grad, alone[2].weight.grad)
    assert model[1].training
    assert scalars("runs/seed0", "flatness/robust_loss") == pytest.approx(losses(study))
    for name in ("train/worst_flatness", "average_flatness", "robust_loss_gap"):
        assert [*scalars("runs/seed0", f"flatness/{name}")] == [0, 1]
    assert r"\toprule" in capsys.readouterr().out
    assert (tmp_path / "study.pdf").exists()


def test_a_tracker_finds_what_a_study_of_the_same_epochs_finds():
    scales = (1, 9, 3, 9, 3, 2)
    study = tracked(scales, every=2).finish()
    expected = flatness.study(
        {f"epoch-{epoch}": classifier(scales[epoch]) for epoch in (0, 2, 4, 5)}, examples(), **TINY
    )
    assert [figures(entry.test) for entry in study.checkpoints] == [figures(e.test) for e in expected.checkpoints]
    assert (study.best, study.best_chosen_on, study.last) == ("epoch-2", "held_out", "epoch-5")
    assert study.last_minus_best == expected.last_minus_best
    assert [entry.name for entry in study.checkpoints if not entry.held_out] == ["epoch-5"]


def test_failed_epochs_and_a_failing_logger_are_told_and_auto_is_one_epsilon(caplog):
    logged = []
    options = {"epsilon": 0.8, "auto_epsilon": True, "log": [lambda _: 1 / 0, logged.append]}
    one_shot = zip(*(each.split(8) for each in examples()), strict=True)
    study = tracked((0, 1, 2, float("nan")), one_shot, **options).finish()
    errors = [entry.error and entry.error.code for entry in study.checkpoints]
    assert errors == ["chance_accuracy", None, None, "non_finite_weights"]
    assert [(each["epoch"], each["flatness/failed"], each.get("flatness/epsilon")) for each in logged] == [
        (0, 1, None),
        (1, 0, 0.1),
        (2, 0, 0.1),
        (3, 1, None),
    ]
    assert "epoch-3 cannot be measured" in caplog.text
    assert "ZeroDivisionError" in caplog.text
    with refused("non_finite_weights", "Each of the 2"):
        tracked([float("nan")] * 2).finish()


def test_a_saturated_epoch_logs_no_robust_loss(caplog):
    logged = []
    tracked([1], epsilon=0.5, log=logged.append)
    assert (logged[0]["flatness/saturated"], logged[0]["flatness/robust_error"]) == (1, 1)
    assert "flatness/robust_loss" not in logged[0]
    assert "epoch-0 is saturated" in caplog.text


@pytest.mark.parametrize(
    ("code", "word", "options"),
    [
        ("invalid_request", "examples", {"example": 3}),
        ("too_many_examples", "32", {"examples": 33}),
        ("invalid_request", "every", {"every": 0}),
        ("invalid_request", "no logger", {"log": "tensorboard"}),
        ("invalid_request", "prefix", {"prefix": "ε?"}),
        ("invalid_request", ".json", {"file": "run.csv"}),
        ("unusable_path", "run.json", {"file": f"{__file__}/run.json"}),
        ("invalid_request", "finite", {"labels": {"lr": float("nan")}}),
        ("unknown_device", "cpu", {"device": "tpu"}),
        ("not_a_dataset", "int", {"train_data": 3}),
    ],
)
def test_a_mistake_is_refused_before_training_starts(code, word, options):
    with refused(code, word):
        flatness.Tracker(examples(), **options)


def test_runs_join_into_one_study_from_their_files_or_their_results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = {
        f"{method}-seed{seed}": tracked(scales, file=f"runs/{method}-seed{seed}/flatness.json").finish()
        for method, seed, scales in (("at", 0, (3, 1)), ("at", 1, (3, float("nan"))), ("trades", 0, (2,)))
    }
    exec(SNIPPETS[2], names := {"flatness": flatness})
    study = names["study"]
    assert study == flatness.study(runs)
    assert {method.name: len(method.runs) for method in study.methods} == {"at": 2, "trades": 1}
    assert study.best_chosen_on == "held_out"
    assert study.runs[0].last_minus_best == runs["at-seed0"].last_minus_best
    assert [entry.name for entry in study.checkpoints if entry.error] == ["at-seed1/epoch-1"]
    with refused("invalid_request", "`epsilon`"):
        flatness.study(runs | {"other": tracked([1], epsilon=0.01).finish()})


def test_a_run_resumes_with_its_results_and_only_under_the_same_options():
    state, tracker = tracked((1, 2)).state_dict(), pickle.loads(pickle.dumps(tracked(())))
    tracker.load_state_dict(state)
    tracker.step(classifier(1), 1)
    found = losses(tracker.finish())
    assert found == {0: found[0], 1: found[0]}
    with refused("incomparable_results", "other data"):
        tracked((), examples(seed=1)).load_state_dict(state)


def _rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    logging.getLogger("flatness").addHandler(logging.FileHandler(folder / f"{rank}.log"))
    distributed.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=60), 2, rank)
    model, logged = nn.parallel.DistributedDataParallel(classifier()), []
    tracker = flatness.Tracker(examples(), every=1, log=logged.append, **TINY)
    for epoch in range(2):
        train_one_epoch(model)
        tracker.step(model, epoch)
    distributed.barrier()
    distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=0.1))
    tracker.log = [lambda _: time.sleep(0.3), logged.append]
    tracker.step(model, 2)
    study = tracker.finish()
    (folder / f"{rank}.json").write_text(json.dumps([len(logged), study and study.last]))


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_under_ddp_only_the_first_rank_measures_and_it_warns_before_the_others_give_up(tmp_path):
    torch.multiprocessing.start_processes(_rank, (tmp_path,), 2, start_method="fork")
    assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)] == [[3, "epoch-2"], [0, None]]
    assert "longer `timeout`" in (tmp_path / "0.log").read_text()
    assert not (tmp_path / "1.log").read_text()
