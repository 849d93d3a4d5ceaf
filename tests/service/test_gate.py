"""The gate's conclusions, which must be the same from the library and from a server."""

import re
import shutil
from xml.etree import ElementTree

import pytest
import torch

import flatness
from flatness.decisions.gate.local import LocalBaselines
from flatness.reports import checks, findings, wording
from tests.material import refused
from tests.service.conftest import member

LOSSES = {"measures": "robust_loss", "epsilon": 0.01, "examples": 256, "precision": "float32"}


@pytest.fixture(params=["library", "server"])
def gate(request):
    """`check`, `measure`, and a way to name a baseline."""
    if request.param == "server":
        client = member(request.getfixturevalue("service"))
        return client, client.baselines.set

    def name_it(name, files, labels=None, **kept):
        return LocalBaselines().set(name, [(file, file.name) for file in files], labels=labels or {}, **kept)

    return flatness, name_it


def test_a_class_that_collapses_regresses_though_the_whole_is_within_its_tolerances(gate, data, runs, saved):
    baseline, candidate = saved(runs[0], "main.pt"), saved(runs[0], "new.pt", shunned=2)
    options = LOSSES | {"examples": 1000, "classes": [f"<{n}>|kind" for n in range(10)]}
    found = gate[0].check(
        candidate, data, baseline=baseline, policy={"looks": 1, "tolerances": {"robust_loss": "50%"}}, **options
    )
    failed, *others = [each for each in found.findings if each.verdict == "regressed"]
    assert {each.label for each in others} <= {2}
    assert (found.verdict, failed.figure, failed.label) == ("regressed", "class_clean_error", 2)
    with torch.no_grad():
        wrong = torch.jit.load(candidate)(torch.from_numpy(data[0][data[1] == 2]) / 255).argmax(1) != 2
    own = found.candidate.per_class[2]
    assert (own.examples, own.name) == (len(wrong), "<2>|kind")
    assert failed.candidate == own.clean_error.value == pytest.approx(float(wrong.float().mean()))
    assert f"recall of class <2>|kind fell from {1 - failed.baseline:.0%}" in findings.verdict_sentence(found)
    assert "<2>|" not in checks.markdown(found, {})
    weighted = sum(each.examples * each.robust_loss.value for each in found.candidate.per_class) / 1000
    assert weighted == pytest.approx(found.candidate.robust_loss.value)


def test_one_temperature_explains_scaled_logits_and_a_policy_may_ignore_it(gate, data, runs, saved):
    baseline, scaled = saved(runs[0], "main.pt"), saved(runs[0], "scaled.pt", 1.15)
    options = LOSSES | {"epsilon": 0.08, "baseline": baseline}
    policy = {"tolerances": {"robust_loss": "2%"}, "looks": 1}
    found = gate[0].check(scaled, data, policy=policy, **options)
    assert (found.verdict, found.temperature.explains) == ("regressed", True)
    assert found.temperature.ratio == pytest.approx(1.15, rel=1e-3)
    assert "One temperature explains" in checks.markdown(found, {})
    ignored = gate[0].check(scaled, data, policy=policy | {"ignore_temperature": True}, **options)
    assert ignored.verdict == "passed"
    assert ignored.findings[2].value == pytest.approx(0, abs=0.005)
    harmed = saved(runs[0], "harmed.pt", 1.15, shunned=[0, 1, 2, 3])
    assert gate[0].check(harmed, data, policy=policy | {"ignore_temperature": True}, **options).verdict == "regressed"


def test_a_saturated_baseline_is_refused_with_an_epsilon_that_works_and_a_baseline_keeps_that(gate, data, runs, saved):
    (doer, name_it), model, other = gate, saved(runs[0], "main.pt"), saved(runs[1], "new.pt")
    options = {"measures": "robust_loss", "examples": 64, "precision": "float32"}
    blind = doer.measure(model, data, epsilon=0.4, **options)
    assert blind.saturated
    assert blind.model_dump()["saturated"]
    assert wording.saturation_note(blind).startswith("Saturated.")
    with refused("saturated", "The baseline", f"`epsilon` {blind.usable_epsilon:g}"):
        doer.check(other, data, baseline=model, epsilon=0.4, **options)
    found = doer.measure(model, data, epsilon=0.4, auto_epsilon=True, **options | {"seed": 5, "examples": 32})
    assert (found.settings.epsilon, found.saturated) == (blind.usable_epsilon, False)
    assert 0.2 < found.robust_error.value < 0.8

    once = {"policy": {"looks": 1}, **options}
    checked = doer.check(other, data, baseline=model, epsilon=0.4, auto_epsilon=True, **once)
    assert checked.candidate.settings.epsilon == checked.baseline.settings.epsilon == blind.usable_epsilon
    name_it("main", [other], epsilon=blind.usable_epsilon)
    name_it("main", [model])
    assert doer.check(other, data, baseline="main", **once).findings == checked.findings
    name_it("found", [model], epsilon="auto", norm="l2")
    first = doer.check(other, data, baseline="found", **once).candidate.settings
    name_it("found", [other])
    assert (first.norm, (doer.baselines if doer is not flatness else LocalBaselines()).get("found").epsilon) == (
        "l2",
        first.epsilon,
    )
    with refused("invalid_request", "must be a number"):
        doer.check(other, data, epsilon="auto", policy={"limits": {"robust_error": 0.9}})


def test_a_candidate_that_only_guesses_regresses_and_such_a_baseline_is_an_error(gate, data, runs, saved):
    model, dead = saved(runs[0], "main.pt"), saved(runs[0], "dead.pt", 0)
    found = gate[0].check(dead, data, baseline=model, **LOSSES)
    assert (found.verdict, "no better than guessing" in checks.markdown(found, {})) == ("regressed", True)
    with refused("chance_accuracy", "run dead.pt"):
        gate[0].check(model, data, baseline=[model, dead], **LOSSES)


def test_one_odd_run_does_not_blind_the_gate(data, runs, saved):
    odd, worse = (saved(runs[0], f"{count}.pt", shunned=[*range(count)]) for count in (4, 5))
    policy = {"looks": 1, "tolerances": {"class_clean_error": "off", "class_robust_error": "off"}}
    found = flatness.check(
        saved(runs[1], "blunt.pt", 20), data, baseline=[runs[0], odd, worse], policy=policy, **LOSSES
    )
    assert found.verdict == "regressed"
    assert "Are they of one recipe?" in checks.markdown(found, {})


def test_a_saturated_model_passes_no_limit_on_flatness_and_its_landscape_says_so(data, runs):
    assert flatness.landscape(runs[0], data, epsilon=0.4, examples=16, points=3, directions=1).usable_epsilon < 0.4
    with refused("saturated", "The model"):
        flatness.check(runs[0], data, policy={"limits": {"average_flatness": 100}}, epsilon=0.4, examples=32)


def test_a_limit_on_the_worst_case_is_judged_at_the_size_that_was_asked_for(gate, data, runs, saved):
    model, options = saved(runs[0], "new.pt"), LOSSES | {"examples": 32, "measures": "worst_flatness"}
    first = gate[0].measure(model, data, **options)
    limits = {"worst_flatness": first.worst_flatness.value, "robust_error": first.robust_error.value}
    found = gate[0].check(model, data, policy={"limits": limits, "looks": 2}, **options)
    assert (found.examples, found.findings[1].value) == (64, pytest.approx(first.worst_flatness.value))
    assert found.candidate.worst_flatness.value != pytest.approx(first.worst_flatness.value)
    del limits["robust_error"]
    alone = gate[0].check(model, data, policy={"limits": limits}, **options)
    assert (alone.verdict, alone.looks) == ("undecided", 1)
    said = checks.markdown(alone, {}) + checks.junit(alone, {}).replace(str(alone.url), "")
    assert not re.search("baseline|paired|tolerance", said, re.IGNORECASE)


def test_several_runs_widen_what_is_allowed_and_a_check_names_both_sides_as_they_were(gate, data, runs, saved):
    doer, name_it = gate
    files = [
        saved(run, f"seed {seed}.pt", scale)
        for seed, (run, scale) in enumerate(zip(runs, (1.5, 1.8, 2.1), strict=False))
    ]
    candidate = saved(runs[3], "earlier.pt", 2.2)
    options = LOSSES | {"policy": {"looks": 1, "tolerances": {"robust_loss": "5%"}}}
    assert doer.check(candidate, data, baseline=files[0], **options).verdict == "regressed"
    name_it("main", [*files, files[0]], {"commit": "4e1f"})
    renamed = shutil.copy(candidate, candidate.with_name("today.pt"))
    found, by_files = (doer.check(renamed, data, baseline=each, **options) for each in ("main", files))
    assert (found.verdict, found.findings) == ("passed", by_files.findings)
    losses = torch.tensor([doer.measure(file, data, **LOSSES).robust_loss.value for file in files])
    assert (found.findings[2].baseline, found.findings[2].spread) == pytest.approx(
        (float(losses.mean()), float(losses.std())), 1e-4
    )
    name_it("main", [candidate], {"commit": "later"})
    if doer is not flatness:
        listed = [*doer.checks.list()][1]
        found, page = listed.result, f"{doer.connection.url}/checks/{listed.id}"
        assert (found.url, listed.verdict) == (page, "passed")
        junit, markdown = (doer.connection.request("GET", f"/v1/checks/{listed.id}/report.{x}") for x in ("xml", "md"))
        assert ElementTree.fromstring(junit.text).find(".//*[@name='flatness.url']").get("value") == page
        assert page in markdown.text
        with refused("in_use"):
            doer.checkpoints.delete(found.baseline_runs[2].checkpoint)
    assert findings.sides_sentence(found) == "today.pt against main (seed 0.pt, seed 1.pt, seed 2.pt; commit=4e1f)."
