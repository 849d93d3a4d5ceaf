"""Plots, judged by where the renderer puts their text. One small measurement is varied to make every kind."""

from itertools import combinations
from xml.etree import ElementTree

import pytest
from matplotlib.text import Text
from PIL import Image

import flatness
from flatness.decisions.gate.findings import classes, difference, level
from flatness.decisions.ranking import rank
from flatness.reports.plots.drawing import figure_of, rendered
from flatness.reports.plots.text import families, shortened, width
from flatness.schema.checks import Comparison, Policy, Run
from flatness.schema.figures import Estimate
from flatness.schema.service import Check
from tests.material import labelled_by, refused, small_cnn

HOSTILE = "_=$x^$<b>"
LONG = [f"{'W' * 99}{number}{'m' * 100}" for number in range(2)]
CHINESE = "对抗训练的模型モデル모델" * 16
PHONE = 310  # pixels


def changed(model, **fields):
    return model.model_copy(update=fields)


def kinds(result, surface):
    plain = changed(result, robustness_curve=None, average_sweep=None, worst_sweep=None, layer_flatness=None)
    plain = changed(plain, robust_error=plain.clean_error, average_flatness=None, per_class=[])
    other = changed(plain, settings=plain.settings.changed(epsilon=0.2, worst_radius=0.1))
    broken = {"robust_error": Estimate(value=1, low=0.8, high=1)}
    many = [changed(result.per_class[0], label=label, name=CHINESE) for label in range(30)]
    rise, limit = difference("worst_flatness", plain, [plain], "auto", 0.95), level("robust_error", plain, 0.5, 0.95)
    lost = changed(classes("class_clean_error", plain, [plain], "auto", 0.95)[0], class_name=CHINESE)
    check = Comparison(
        verdict="regressed",
        findings=[rise, changed(lost, value=0.6, low=0.3, high=0.8, verdict="regressed"), limit],
        worsened=[],
        examples=16,
        looks=1,
        policy=Policy(),
        candidate=plain,
        baseline=plain,
    )
    history = [
        Check.model_construct(
            checkpoint_name=LONG[place % 2],
            labels={"commit": f"{place:02}c0ffee42"} if place % 5 else {},
            baseline_runs=[Run(checkpoint=str(place // 20) * 64)],
            result=changed(check, findings=check.findings[:2]),
        )
        for place in range(40)
    ]
    runs = {f"{name[1:-20]}/seed{s}/epoch_{e}": plain for name in LONG for s in (0, 1) for e in (1, 200_000)}
    return {
        "result": changed(result, per_class=many),
        "results": {LONG[0]: plain, LONG[1]: changed(other, **broken), CHINESE: plain, HOSTILE: plain},
        "landscapes": {
            CHINESE: surface,
            HOSTILE: changed(surface, surface=None, settings=surface.settings.changed(direction="hessian", length=2)),
        },
        "check": check,
        "history": history,
        "ranking": rank({LONG[0]: plain, LONG[1]: plain, CHINESE: changed(plain, **broken)}),
        "study": flatness.study(runs),
    }


@pytest.fixture(scope="module")
def subjects():
    model, options = small_cnn(), {"allow_chance": True, "normalize": "none", "epsilon": 0.001, "precision": "float32"}
    data = labelled_by(model, 8)
    sweeps = {"epsilons": "0,0.1", "average_radii": "0.1,0.5", "worst_radii": "0.003", "sweeps": 1}
    result = flatness.measure(model, data, measures="layer_flatness,worst_flatness", **sweeps, **options)
    return kinds(result, flatness.landscape(model, data, surface=True, points=3, **options))


def readable_text(figure, monkeypatch):
    """All that is drawn, having checked that it lies inside the picture and that no two pieces meet."""
    boxes = {}

    def note(text, renderer):
        if text.get_visible() and text.get_text():
            boxes[text] = text.get_window_extent(renderer)

    with monkeypatch.context() as patch:
        patch.setattr(Text, "draw", note)
        figure.draw_without_rendering()
    for text, box in boxes.items():
        assert all(figure.bbox.contains(*corner) for corner in box.get_points()), text
    extents = {text: box.extents.tolist() for text, box in boxes.items()}
    for (one, a), (another, b) in combinations(extents.items(), 2):
        assert a[2] < b[0] or b[2] < a[0] or a[3] < b[1] or b[3] < a[1], (one, another)
    return [*boxes]


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("result", ["8 test examples", "the 12 least robust of 30", "Worst-case flatness by layer"]),
        ("results", ["not comparable: they differ in ε, worst-case radius.", "Saturated (", HOSTILE]),
        ("landscapes", ["not comparable: they differ in direction, length."]),
        ("check", [": regressed", "(limit)", "its point is past"]),
        ("history", ["passed", "regressed", "baseline moved", "39c0ffe"]),
        ("ranking", ["saturated"]),
        ("study", ["over seeds"]),
    ],
)
def test_every_kind_of_result_can_be_drawn(subjects, monkeypatch, kind, narrow, words):
    figure = figure_of(subjects[kind], "dark", narrow, CHINESE if narrow else LONG[0])
    texts = readable_text(figure, monkeypatch)
    said = " ".join(" ".join(text.get_text() for text in texts).split())
    assert [each for each in words if each not in said] == []
    assert not narrow or min(text.get_size() for text in texts) / 72 * PHONE / figure.get_figwidth() >= 10


@pytest.mark.parametrize("epochs", [[9], [1, 9]])
def test_a_study_draws_each_method_in_its_own_way_against_robust_loss_and_the_gap(subjects, monkeypatch, epochs):
    def result(loss, flat=1):
        plain, values = subjects["check"].candidate, {"robust_loss": loss, "worst_flatness": flat}
        figures = {name: changed(getattr(plain, name), value=v, low=v - 1, high=v + 1) for name, v in values.items()}
        return changed(plain, **figures)

    flat = {"trades": [1, 2], "awp": [3, 4]}  # by seed
    runs = {
        f"{method}/seed{seed}/epoch_{epoch}": (result(3 * value, value), result(value))
        for method, values in flat.items()
        for seed, value in enumerate(values)
        for epoch in epochs
    }
    figure = flatness.plot(flatness.study(runs))
    assert {" trades", " awp"} <= {text.get_text() for text in readable_text(figure, monkeypatch)}
    scatters = {axes.get_ylabel(): axes for axes in figure.axes if axes.get_xlabel() == "Worst-case flatness"}
    for against, slope in (("Robust loss", 3), ("Robust generalisation gap", 2)):
        assert scatters[against].get_title().startswith("Pearson 1.00")
        one, another = lines = scatters[against].lines
        assert one.get_color() != another.get_color()
        assert one.get_marker() != another.get_marker()
        points = {line.get_label().strip(): {*map(tuple, line.get_xydata())} for line in lines}
        assert points == {method: {(value, slope * value) for value in values} for method, values in flat.items()}


def test_shortened_names_still_differ():
    for names in (LONG, [f"{'a' * 50}{i}{'b' * 50}{j}{'c' * 50}" for i in (0, 1) for j in (0, 1)], [CHINESE, "a"]):
        short = shortened(names, 9).values()
        assert len({*short}) == len(names)
        assert max(map(width, short)) <= 9


def test_names_in_any_script_reach_each_format(subjects, tmp_path):
    check = changed(subjects["check"], findings=subjects["check"].findings[1:2])
    assert f"模型 {HOSTILE}" in ElementTree.fromstring(rendered(check, "svg", title=f"模型\0{HOSTILE}")).itertext()
    flatness.plot(check, tmp_path / "plot.pdf")
    assert (tmp_path / "plot.pdf").read_bytes().startswith(b"%PDF")
    flatness.plot(check, tmp_path / "plot.png", "dark")
    with Image.open(tmp_path / "plot.png") as image:
        assert len(image.convert("L").getcolors()) > 50
    if families()[1:-1]:
        assert rendered([], "png", title="模") != rendered([], "png", title="型")


def test_what_cannot_be_drawn_is_refused(subjects, tmp_path):
    with refused("invalid_request", ".png"):
        flatness.plot(subjects["result"], tmp_path / "plot.jpg")
    with refused("invalid_request", "cannot share"):
        flatness.plot({"a": subjects["result"], **subjects["landscapes"]}, tmp_path / "plot.png")
