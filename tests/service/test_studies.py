"""Studies and comparisons, by the library and by a server. Most are of made-up results, which take no measuring."""

import csv
import io
import json

import numpy as np
import pytest
import torch
import typer
from matplotlib.figure import Figure
from scipy import stats
from torch import nn

import flatness
from benchmarks.cluster import eventually
from flatness.cli.main import cli
from flatness.decisions.ranking import rank
from flatness.decisions.studies.methods import over_runs
from flatness.reports.plots.studies import draw_study
from flatness.reports.studies import study_csv, study_notes, study_sentence, study_tables
from flatness.schema.figures import Estimate, Flatness, Searched
from flatness.schema.service import StudyEntry, StudyRequest
from flatness.statistics import Mean
from tests.material import refused

TINY = {"examples": 16, "measures": "robust_loss", "allow_chance": True, "precision": "float32"}
LABELS = torch.arange(16) % 2
DATA = (0.5 + 0.02 * (1 - 2 * LABELS)).view(-1, 1, 1, 1) + torch.tensor([[0, 0.01], [-0.01, 0]]), LABELS


def threshold(*weights):
    """Tells bright images from dark ones by the first weight. The second adds only a weakness."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2)).eval()
    row = torch.tensor([weights[0], weights[1], weights[1], -2 * weights[1]], dtype=torch.float32)
    model[1].weight.data, model[1].bias.data = torch.stack([row, -row]), torch.stack([-row.sum(), row.sum()]) / 2
    return model


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """`strong` withstands an ε of up to 0.02, and `weak` a fifth of that."""
    folder = tmp_path_factory.mktemp("models")
    for name, weights in {"strong": (50, 0), "weak": (50, 50)}.items():
        torch.jit.trace(threshold(*weights), DATA[0]).save(folder / f"{name}.pt")
    (folder / "pointer.pt").write_text("version https://git-lfs")
    np.savez(folder / "data.npz", x=DATA[0], y=DATA[1])
    return folder


@pytest.fixture(scope="module")
def made():
    """A measurement with that robust loss. None makes a saturated one, whose loss is the lowest."""
    real = flatness.measure(threshold(50, 0), DATA, epsilon=0.01, **TINY)

    def make(loss):
        losses = (loss or 0.05) * np.linspace(0.5, 1.5, 16)
        fields = {
            "robust_loss": Searched(**dict(Mean.of(losses).estimate())),
            "worst_flatness": Flatness(value=losses[0] ** 2, low=0, high=9, radius=0.003, perturbed_loss=9),
            "per_example": real.per_example.model_copy(update={"robust_loss": losses.tolist()}),
        }
        return real.model_copy(update=fields | ({} if loss else {"robust_error": Estimate(value=1, low=0.8, high=1)}))

    return make


@pytest.fixture(params=["library", "server"])
def doer(request):
    return flatness if request.param == "library" else request.getfixturevalue("service").client


@pytest.fixture
def study(doer, made):
    return lambda losses, **more: doer.study({name: made(loss) for name, loss in losses.items()}, **more)


def command(*arguments):
    typer.main.get_command(cli).main([*map(str, arguments)], standalone_mode=False)


def test_runs_are_the_units_of_means_and_contrasts(study):
    bests = {"trades": (1.80, 2.17, 1.61), "at": (3.0, 3.3), "mart": (4.0,)}
    losses = {
        f"{method}/seed{seed}/epoch_{epoch}": best + rise
        for method, seeds in bests.items()
        for seed, best in enumerate(seeds)
        for epoch, rise in ((9, 5), (10, 0), (100, 1 + seed))
    }
    found = study(losses, labels={name: {"wd": "0.1" if "trades" in name else 0.2} for name in losses})
    assert {run.best: run.last for run in found.runs} == {name: f"{name}0" for name in losses if name.endswith("_10")}
    trades, _, mart = found.methods
    for mean in (trades.best.robust_loss, found.by_label[0].robust_loss):
        assert (mean.value, mean.low, mean.high, mean.runs) == pytest.approx((1.86, 1.15, 2.56, 3), abs=0.01)
    assert (trades.last.robust_loss.value, trades.last_minus_best.value) == pytest.approx((3.86, 2))
    assert (mart.best.robust_loss.low, found.contrasts[1].best.robust_loss.low) == (None, None)
    welch = stats.ttest_ind(bests["at"], bests["trades"], equal_var=False).confidence_interval()
    contrast = found.contrasts[0].best.robust_loss
    assert (len(found.contrasts), contrast.low, contrast.high) == pytest.approx((3, *welch))
    assert (found.correlations[0].checkpoints, found.correlations[0].runs) == (18, 6)
    assert any("1.860 (1.153 to 2.567)" in row for table in study_tables(found) for row in table.rows)
    draw_study(figure := Figure(layout="constrained"), found)
    assert (len(figure.axes[0].lines), len(figure.axes[0].collections)) == (3, 3)


def test_intervals_over_seeds_cover_as_they_claim():
    generator = np.random.default_rng(0)
    pairs = [(generator.normal(1, 1, 3).tolist(), generator.normal(0, 2, 5).tolist()) for _ in range(1500)]
    for means in ([over_runs(first) for first, _ in pairs], [over_runs(*pair) for pair in pairs]):
        assert 0.935 < np.mean([mean.low <= 1 <= mean.high for mean in means]) < 0.97


def test_many_methods_are_each_set_against_the_best(made):
    found = flatness.study({f"lr={n}/seed{seed}": made(n + seed) for n in range(40, 0, -1) for seed in (0, 1)})
    assert [(each.method, each.minus) for each in found.contrasts] == [(f"lr={n}", "lr=1") for n in range(2, 41)]


@pytest.mark.parametrize(
    "ordered",
    [
        "checkpoint_9 checkpoint_10 checkpoint_100",
        "model-0005 model-0010 final",
        "ckpt_e2 ckpt_e12 last.ckpt",
        "9.pt 10.pt 100.pt",
        "epoch=5-val_loss=0.9 epoch=40-val_loss=0.78 epoch=100-val_loss=0.8",
        "cnn_9_0.85 cnn_10_acc0.5 cnn_100_0.7",
        "checkpoint-500/model checkpoint-1000/model checkpoint-10000/model",
    ],
)
def test_ordinary_names_order_a_run_and_best_is_never_last(study, ordered):
    first, second, last = ordered.split()
    found = study({last: 2, "best.pt": 1.5, second: 1, first: 3})
    assert [run.checkpoints for run in found.runs] == [[first, second, last, "best.pt"]]
    assert (found.best, found.last, found.last_minus_best.value) == (second, last, pytest.approx(1))
    assert study_sentence(found).startswith(f"Stop early at {second}")


@pytest.mark.parametrize(
    "names", ["a b", "resnet18 resnet50", "eps_4 eps_8", "wd5e-4 wd5e-3", "wrn-28-10 wrn-28-20", "prune_30 prune_90"]
)
def test_where_nothing_orders_them_there_is_no_last(study, names):
    found = study(dict(zip(names.split(), (1, 2), strict=True)))
    assert (found.best, found.last, found.last_minus_best) == (names.split()[0], None, None)
    assert "stop early" not in study_sentence(found).lower()


@pytest.mark.parametrize(
    ("names", "runs"),
    [
        ("at_seed1/ep1 at_seed2/ep1 at_seed2/ep2 trades_seed1/ep1", {"at": 2, "trades": 1}),
        ("lr=0.1/seed=2/step_1 lr=0.1/seed=3/step_1 lr=1e-3/seed=2/step_1", {"lr=0.1": 2, "lr=0.001": 1}),
        ("at/run-3/10 at/run-4/10 at/run-4/20", {"at": 2}),
        ("version_0/checkpoints/epoch=4-step=99 version_0/checkpoints/last version_1/last", {"unlabelled": 2}),
        ("trades_s42/ep1 trades_s43/ep1 at_step7/ep1 at_step10/ep1", {"trades": 2, "at_step7": 1, "at_step10": 1}),
        ("1000/model 2000/model", {"1000": 1, "2000": 1}),
        ("weight-decay/weight_1 decay/weights_1 model-soup/1", {"weight-decay": 1, "decay": 1, "model-soup": 1}),
        ("weight_at_ep1 model_at_ep2", {"at": 1}),
        ("trades_seed1 trades_seed2 at_seed1", {"trades": 2, "at": 1}),
        ("epoch=4-tau=0.1 epoch=5-tau=0.1 epoch=4-tau=0.2", {"tau=0.1": 1, "tau=0.2": 1}),
    ],
)
def test_ordinary_names_tell_seeds_from_methods(made, names, runs):
    found = flatness.study(dict.fromkeys(names.split(), made(1)))
    assert {method.name: len(method.runs) for method in found.methods} == runs


def test_a_label_in_quotes_is_the_number_and_a_null_one_is_absent(study):
    labels = {
        "a": {"method": "x", "lr": "0.1", "seed": "1", "epoch": "10", "note": None},
        "b": {"method": "x", "lr": 0.1, "seed": 1, "epoch": 9, "val_loss": 0.4},
        "c": {"method": "x", "lr": 0.1, "seed": 2, "epoch": None},
    }
    found = study({"a": 2, "b": 1, "c": 3}, labels=labels)
    assert [(run.method, run.checkpoints, run.last) for run in found.runs] == [
        ("x", ["b", "a"], "a"),
        ("x", ["c"], None),
    ]


def test_a_saturated_checkpoint_is_marked_and_never_ranked(study):
    found = study({"s0/ep1": 2, "s0/ep2": 1, "s0/ep3": None, "s1/ep1": 3, "s1/ep2": 4})
    assert (found.best, found.last, found.last_minus_best) == ("s0/ep2", "s0/ep3", None)
    (method,) = found.methods
    assert (method.last.robust_loss, method.last_minus_best, found.correlations[0].checkpoints) == (None, None, 4)
    assert (method.last.robust_error.value, method.best.robust_loss.value) == pytest.approx((0.5, 2))
    assert next(study_tables(found)).rows[-1][-1] == "saturated"
    assert "not ranked: s0/ep3" in [*study_notes(found)][-1]
    assert [row["saturated"] for row in csv.DictReader(io.StringIO(study_csv(found)))] == ["False"] * 4 + ["True"]
    assert "none is best" in study_sentence(study({"ep1": None}))


def test_results_must_be_measured_alike_and_need_no_examples(doer, made, files):
    other = made(2).model_copy(update={"settings": made(2).settings.changed(epsilon=0.5)})
    with refused("invalid_request", "ep1 and ep2", "`epsilon` (0.01 and 0.5)"):
        doer.study({"ep1": made(1), "ep2": other})
    with refused("invalid_request", "not both"):
        doer.study({"ep1": made(1), "ep2": files / "strong.pt"}, DATA)
    with refused("invalid_request", "dataset"):
        doer.study([files / "strong.pt"])
    paired = doer.study({"ep1": (made(1), made(0.4)), "ep2": made(2)})
    unpaired = doer.study({"ep1": made(1).result, "ep2": made(2).result})
    assert paired.checkpoints[0].robust_loss_gap == pytest.approx(0.6)
    assert 0 < unpaired.last_minus_best.low < paired.last_minus_best.low


def test_files_are_named_alike_by_the_command_and_by_adding_to_a_study(service, made, tmp_path, capfd):
    paths = [tmp_path / f"seed{seed}" / f"checkpoint_{epoch}.json" for seed in (0, 1) for epoch in (10, 9)]
    opened = service.client.studies.submit(StudyRequest(open=True)).id
    for loss, path in enumerate(paths, 1):
        path.parent.mkdir(exist_ok=True)
        path.write_text(made(loss).model_dump_json())
        service.client.studies.add(opened, path)
    assert service.client.studies.add(opened, paths[0]).checkpoints == 4
    with refused("invalid_request", "`seed`"):
        service.client.studies.add(
            opened, made(1).model_copy(update={"settings": made(1).settings.changed(seed=1)}), "x"
        )
    service.client.studies.close(opened)
    command("study", *paths, "--json")
    served = service.http.get(f"/v1/studies/{opened}").json()["result"]
    assert served | {"url": None} == json.loads(capfd.readouterr().out)
    assert (served["last"], served["url"]) == ("seed0/checkpoint_10", f"{service.url}/studies/{opened}")


def test_a_running_or_cancelled_study_gives_no_advice(service, made):
    studies = service.client.studies
    opened = studies.submit(StudyRequest(open=True)).id
    for epoch in (5, 10):
        studies.add(opened, made(epoch), f"epoch-{epoch}")
    for step, status in ((studies.get, "running"), (studies.cancel, "cancelled")):
        assert (step(opened).status, studies.get(opened).result.final) == (status, False)
        page = service.http.get(f"/studies/{opened}").text
        assert ("gives no advice" in page, "Stop early" in page) == (True, False)
        table = csv.DictReader(io.StringIO(service.http.get(f"/v1/studies/{opened}/table.csv").text))
        assert [row["best"] for row in table] == ["", ""]


def test_one_epsilon_serves_all_and_a_refused_file_is_listed(doer, files, service):
    found = doer.study([files / f"{name}.pt" for name in ("strong", "weak", "pointer")], DATA, epsilon="auto", **TINY)
    assert [entry.test.settings.epsilon for entry in found.checkpoints[:2]] == [1 / 255] * 2
    assert found.checkpoints[2].error.code == "git_lfs_pointer"
    with refused("git_lfs_pointer", "pointer cannot be measured"):
        doer.study([files / "pointer.pt"], DATA, **TINY)
    if doer is not flatness:
        for address in (found.url, found.url.replace("/studies", "/v1/studies") + "/table.csv"):
            assert "LFS" in service.http.get(address).text.upper()
        failed = next(doer.studies.list())
        assert (failed.status, failed.error.code) == ("failed", "git_lfs_pointer")


def test_raw_http_names_as_the_library_does_and_fails_with_its_checkpoints(service, files):
    request = {
        "dataset": "fashion-mnist",
        "checkpoints": [{"checkpoint": service.client.checkpoints.upload(files / "weak.pt").id}],
    }
    assert "one ε" in service.http.post("/v1/studies", json=request | {"epsilon": "auto"}).json()["detail"]
    ended = service.client.studies.wait(service.http.post("/v1/studies", json=request).json()["id"])
    (entry,) = ended.result.checkpoints
    assert (ended.status, ended.error.code, entry.name) == ("failed", entry.error.code, "weak")


def test_a_comparison_gives_each_model_its_own_options_and_ranks_no_saturated_one(doer, files):
    models = {name: files / f"{name}.pt" for name in ("pointer", "weak", "strong")} | {"doubled": files / "strong.pt"}
    options = TINY | {"epsilon": 0.01, "own": {"doubled": {"normalize": "0.25/0.5"}}}
    found = doer.compare(models, DATA, **options)
    doubled, strong, weak, pointer = found.models
    assert [(model.name, model.rank) for model in (doubled, strong, weak)] == [
        ("doubled", 1),
        ("strong", 1),
        ("weak", None),
    ]
    assert (strong.ranks["robust_loss"], set(weak.ranks)) == (2, {"clean_error", "clean_loss"})
    assert pointer.error.code == "git_lfs_pointer"
    first, second, _ = found.differences
    assert first.robust_loss.value == pytest.approx(np.log1p(np.exp(-1)) - np.log1p(np.exp(-2)), rel=1e-3)
    assert (second.model, second.robust_error, second.clean_error.value) == ("weak", None, 0)
    with refused("invalid_request", "own `epsilon`"):
        doer.compare(models, DATA, own={"weak": {"epsilon": 0}})
    if doer is not flatness:
        jobs = [job.id for job in doer.jobs.list() if job.checkpoint_name == "strong.pt"]
        assert doer.jobs.compare(jobs[:2]).differences[0].robust_loss == first.robust_loss


def test_resized_examples_are_paired_by_their_place_in_the_split(made):
    ours = made(1)
    columns = {name: values[::-1] for name, values in ours.per_example if values}
    changes = {"per_example": ours.per_example.model_copy(update=columns)}
    theirs = ours.model_copy(update=changes | {"provenance": ours.provenance.model_copy(update={"sample_sha256": "0"})})
    assert rank({"a": ours, "b": theirs}, may_be_resized=True).differences[0].robust_loss.high == 0
    with refused("invalid_request", "the sample"):
        rank({"a": ours, "b": theirs})


def test_the_commands_give_several_models_one_epsilon(files, tmp_path, capfd):
    shared = (
        files / "strong.pt",
        files / "weak.pt",
        "--dataset",
        files / "data.npz",
        "--epsilon=auto",
        "--allow-chance",
    )
    own = f"--own={files / 'strong.pt'}:temperature=4"
    command(
        "compare", *shared, own, "--measures=robust_loss", "--csv", tmp_path / "a.csv", "--plot", tmp_path / "a.svg"
    )
    assert "Paired differences" in capfd.readouterr().out
    rows = [*csv.DictReader(io.StringIO((tmp_path / "a.csv").read_text()))]
    assert {row["name"]: float(row["epsilon"]) for row in rows} == {"strong": 1 / 255, "weak": 1 / 255}
    assert {row["name"]: row["clean_loss_rank"] for row in rows} == {"strong": "2", "weak": "1"}
    command("landscape", *shared, "--points=3", "--directions=1", "--json")
    assert [each["settings"]["epsilon"] for each in json.loads(capfd.readouterr().out).values()] == [1 / 255] * 2


def test_a_large_studys_answers_are_cached_until_it_changes_and_its_page_does_not_wait(service, made):
    client = service.client
    study = client.studies.submit(StudyRequest(open=True, name="large")).id
    for epoch in range(1, 16):
        client.studies.enter(study, StudyEntry(name=f"epoch-{epoch}", test=made(20 - epoch).result))
        if epoch >= 14:
            assert client.studies.get(study).result.best == f"epoch-{epoch}"
            eventually(lambda best=epoch: f"So far, epoch-{best} has" in service.http.get(f"/studies/{study}").text)
    # An SVG holds the time at which it was drawn.
    first, second = (service.http.get(f"/v1/studies/{study}/plot.svg").text for _ in range(2))
    client.studies.close(study)
    assert first == second != service.http.get(f"/v1/studies/{study}/plot.svg").text
