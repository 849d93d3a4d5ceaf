"""Results in a terminal, a notebook, a DataFrame and a paper."""

import json
import pickle

import pytest
from jupyter_client.manager import run_kernel

import flatness
from tests.material import labelled_by, refused, small_cnn

NAME = "a_b & 50% <i>$x$ λ"


@pytest.fixture(scope="module")
def outcomes():
    options = {"epsilon": 0.001, "allow_chance": True, "normalize": "none"}
    data, brief = labelled_by(small_cnn()), options | {"measures": "robust_loss"}
    results = [flatness.measure(small_cnn(), data, **options)] * 2
    return {
        "result": results[0],
        "landscape": flatness.landscape(small_cnn(), data, points=3, directions=1, **options),
        "check": flatness.check(small_cnn(), data, policy={"limits": {"robust_loss": 99}}, **brief),
        "study": flatness.study({f"at/seed{seed}/epoch-1": each for seed, each in enumerate(results)}),
        "ranking": flatness.compare({NAME: small_cnn(), "[b]": small_cnn(1)}, data, **brief),
    }


def test_each_prints_briefly_and_has_its_figures_as_a_frame(outcomes):
    result = outcomes["result"]
    for outcome, rows in zip(outcomes.values(), (6, 3, 1, 2, 2), strict=True):
        assert 2 <= len(repr(outcome).splitlines()) <= 8
        assert len(outcome.to_pandas()) == rows
    assert f"{result.robust_loss.value:.3f} ({result.robust_loss.low:.3f} to" in str(result)
    assert result.to_pandas().set_index("figure").loc["worst_flatness", "high"] == result.worst_flatness.high
    assert result.to_pandas("per_example").average_flatness.mean() == pytest.approx(result.average_flatness.value)
    assert result.to_pandas("per_class").robust_error.tolist() == [each.robust_error.value for each in result.per_class]
    assert outcomes["study"].to_pandas("methods").best_robust_loss[0] == pytest.approx(result.robust_loss.value)
    single = result.model_copy(
        update={"per_class": [*result.per_class, result.per_class[0].model_copy(update={"robust_loss": None})]}
    )
    assert single.to_pandas("per_class").robust_loss.isna().tolist()[-2:] == [False, True]
    with refused("invalid_request", "per_class"):
        result.to_pandas("per_clas")


def test_latex_has_methods_over_seeds_and_keeps_names_as_text(outcomes):
    study, ranking, loss = outcomes["study"].to_latex(), outcomes["ranking"].to_latex(), outcomes["result"].robust_loss
    assert f"${loss.value:.3f}_{{{loss.value:.3f}}}^{{{loss.value:.3f}}}$" in study
    assert ("best, over 2 runs" in study, "last, over" in study) == (True, False)
    assert r"a\_b \& 50\% \textless{}i\textgreater{}\$x\$" in ranking
    assert (study + ranking).isascii()


def test_a_plot_is_a_figure_that_can_be_kept_and_restyled(outcomes, tmp_path):
    figure = pickle.loads(pickle.dumps(flatness.plot(outcomes["check"], theme="dark")))
    figure.set_facecolor("red")
    figure.savefig(tmp_path / "plot.svg")
    assert "#ff0000" in (tmp_path / "plot.svg").read_text()


def test_a_real_kernel_shows_tables_and_plots(outcomes, tmp_path):
    (tmp_path / "ranking.json").write_text(outcomes["ranking"].model_dump_json())
    cell = f"""
import flatness, pathlib
from flatness.schema.rankings import Ranking
display(ranking := Ranking.model_validate_json(pathlib.Path({json.dumps(str(tmp_path / "ranking.json"))}).read_text()))
flatness.plot(ranking)
"""
    messages = []
    with run_kernel() as kernel:
        assert kernel.execute_interactive(cell, output_hook=messages.append, timeout=60)["content"]["status"] == "ok"
    table, plot = (each["content"]["data"] for each in messages if "data" in each["content"])
    assert "<td>a_b &amp; 50% &lt;i&gt;$x$ λ</td>" in table["text/html"]
    assert "data:image/png;base64,iVBOR" in table["text/html"]
    assert plot["image/png"].startswith("iVBOR")
