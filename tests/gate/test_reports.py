from xml.etree import ElementTree

import pytest

import flatness
from examples.network import trained
from flatness.decisions.gate.policy_file import read_policy
from flatness.reports.checks import junit, markdown
from flatness.schema.checks import Policy
from tests.material import TEST_DATA, refused

LABELS = {"branch": "`<img src=x>` @everyone | ]]>\x07"}
POLICY = '[tool.flatness]\nlooks = 2\n[tool.flatness.tolerances]\nrobust_loss = "2%"  # é\n'


@pytest.fixture(scope="module")
def comparison(late):
    return flatness.check(late, TEST_DATA, baseline=trained(30), examples=64, epsilon=0.1, policy={"looks": 1})


def test_junit_has_a_case_for_each_figure(comparison):
    root = ElementTree.fromstring(junit(comparison, LABELS))
    verdicts = [finding.verdict for finding in comparison.findings]
    assert [case.get("name") for case in root.iter("testcase")] == [finding.figure for finding in comparison.findings]
    assert int(root.get("failures")) == verdicts.count("regressed") > 0
    assert int(root.get("errors")) == verdicts.count("undecided")
    assert root.find(".//property").get("value").startswith("`<img src=x>`")


def test_markdown_gives_the_verdict_and_keeps_labels_as_text(comparison):
    report = markdown(comparison, LABELS)
    assert report.startswith("## flatness: regressed")
    assert f"| {comparison.worsened[0].index} |" in report
    assert "<img" not in report
    assert report.rstrip().splitlines()[-1].startswith("`` branch=")


def test_a_check_that_ended_early_says_so_and_on_how_many_examples(late, comparison):
    found = flatness.check(late, TEST_DATA, epsilon=0.1, examples=512, policy={"limits": {"robust_error": 0.05}})
    assert (found.verdict, found.ended_early, found.looks, found.examples) == ("regressed", True, 1, 64)
    assert found.candidate.worst_flatness is None
    for report in (markdown, junit):
        assert "ended early, on 64 examples" in report(found, {})
        assert "early" not in report(comparison, {})


def test_an_error_is_reported_as_one():
    problem = flatness.FlatnessError("state_dict", "Not <a> model.").problem
    assert ElementTree.fromstring(junit(problem, {})).get("errors") == "1"
    assert r"Not \<a\> model" in markdown(problem, {})


@pytest.mark.parametrize(
    "content", [POLICY.encode(), POLICY.encode("utf-8-sig"), POLICY.replace("\n", "\r\n").encode()]
)
def test_the_policy_is_found_above_the_working_folder_however_it_was_saved(tmp_path, monkeypatch, content):
    (tmp_path / "pyproject.toml").write_bytes(content)
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "pyproject.toml").write_text("[project]\n")
    monkeypatch.chdir(tmp_path / "inner")
    assert read_policy() == Policy.parse({"looks": 2, "tolerances": {"robust_loss": "2%"}})
    (tmp_path / "inner" / ".git").mkdir()
    assert read_policy() == Policy()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (POLICY.replace("tolerances", "tolerance").encode(), "Did you mean 'tolerances'"),
        (POLICY.replace('"2%"', "2%").encode(), "line 4"),
        (POLICY.replace("2%", "2,5%").encode(), "robust_loss: '2,5%' is not a number"),
        (POLICY.encode("utf-16"), "UTF-8"),
        (b"[project]\n", "[tool.flatness]"),
    ],
)
def test_a_bad_policy_is_refused_with_its_place(tmp_path, content, words):
    (tmp_path / "policy.toml").write_bytes(content)
    with refused("invalid_policy", words):
        read_policy(tmp_path / "policy.toml")
