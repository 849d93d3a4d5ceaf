"""A check, and what a pipeline does around it: a first run, promotion, and accepting a regression.

action.yml and gitlab.yml both run this. docs/recipes.md lists the variables that it reads.
"""

import hashlib
import io
import os
import secrets
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import flatness
from flatness.cli.checking import EXIT_STATUS
from flatness.cli.main import main as flatness_main
from flatness.cli.options import labels_of
from flatness.decisions.gate.comparison import verdict_of
from flatness.decisions.gate.local import LocalBaselines, is_baseline_name
from flatness.decisions.saturation import epsilon_text
from flatness.errors import FlatnessError, named, printable
from flatness.locations import cache_folder
from flatness.reports import checks as reports
from flatness.schema.checks import Comparison
from flatness.schema.service import Baseline

JUNIT = Path("flatness.xml")
NOTHING_TESTED = (
    '<testsuites><testsuite name="flatness" tests="1" skipped="1"><testcase classname="flatness" name="check">'
    '<skipped message="A first run, or an accepted model."/></testcase></testsuite></testsuites>\n'
)
MOST_MEASUREMENTS = 500
GITHUB_PROMOTES_ON = ("push", "schedule", "workflow_dispatch")  # others may run a pull request's code on this branch


def setting(name: str, *choices: str) -> str:
    """The first choice is the default."""
    value = os.environ.get(f"GATE_{name}") or choices[0]
    if value not in choices:
        raise FlatnessError("invalid_setting", f"`{name.lower().replace('_', '-')}` is one of {', '.join(choices)}.")
    return value


def is_on_default_branch() -> bool:
    get = os.environ.get
    if event := get("GITHUB_EVENT_NAME"):
        on_it = event == "schedule" or get("GITHUB_REF") == f"refs/heads/{get('GATE_DEFAULT_BRANCH', '')}"
        return on_it and event in GITHUB_PROMOTES_ON
    is_a_request = get("CI_PIPELINE_SOURCE", "").endswith("request_event")
    return not is_a_request and get("CI_COMMIT_BRANCH", "") == (get("CI_DEFAULT_BRANCH") or None)


def commit_labels() -> dict[str, str]:
    get = os.environ.get
    branch = get("GITHUB_HEAD_REF") or get("GITHUB_REF_NAME") or get("CI_COMMIT_REF_NAME")
    return {
        key: value
        for key, value in (("commit", get("GITHUB_SHA") or get("CI_COMMIT_SHA")), ("branch", branch))
        if value
    }


def command(*arguments: str) -> bytes:
    """What `flatness` prints. It runs in this process, so that several checks import torch once."""
    output = io.TextIOWrapper(printed := io.BytesIO(), "utf-8", write_through=True)
    before, sys.argv = sys.argv, ["flatness", *arguments]
    try:
        with redirect_stdout(output):
            flatness_main()
    except SystemExit as end:
        if end.code not in EXIT_STATUS.values():
            raise CommandFailed from None
    finally:
        sys.argv = before
    return printed.getvalue()


class CommandFailed(Exception):
    """It has said why on standard error."""


def emit(**outputs: str) -> None:
    if path := os.environ.get("GITHUB_OUTPUT"):
        with Path(path).open("a", encoding="utf-8") as file:
            file.writelines(f"{name}={printable(value)}\n" for name, value in outputs.items())


@dataclass
class Run:
    model: str
    words: list[str]
    baselines: list[str]
    notes: list[str] = field(default_factory=list)
    report: str = ""
    url: str = ""
    promoted: bool = False

    def given(self, name: str) -> list[str]:
        words = [part for word in self.words for part in (word.split("=", 1) if word.startswith("--") else [word])]
        return [value for word, value in pairwise(words) if word == f"--{name}"]

    def option(self, name: str) -> str:
        """As `flatness` will read it: the last one given, or else its variable."""
        return [os.environ.get(f"FLATNESS_{name.upper().replace('-', '_')}", ""), *self.given(name)][-1]

    def note(self, text: str, level: str = "notice") -> None:
        self.notes.append(text)
        print(f"::{level} title=flatness::{text}" if os.environ.get("GITHUB_EVENT_NAME") else f"{level}: {text}")

    def find(self, name: str) -> Baseline | None:
        """None only if the name is missing. A server that is down, or refuses the token, is an error."""
        try:
            if server := self.option("server"):
                with flatness.Client(server) as client:
                    return client.baselines.get(name)
            return LocalBaselines().get(name)
        except FlatnessError as error:
            if error.code != "unknown_baseline":
                raise
            return None

    def check(self, *arguments: str, reported: bool = True) -> Comparison:
        """One that is not `reported` leaves the reports as they are, unless it ends in an error."""
        # --shape is for `baselines set` alone.
        pairs = pairwise(["", *self.words])
        words = [word for before, word in pairs if "--shape" not in (before, word.partition("=")[0])]
        labels = [f"--label={key}={value}" for key, value in commit_labels().items()]
        with tempfile.TemporaryDirectory() as folder:
            files = Path(folder, "junit"), Path(folder, "markdown")
            outputs = ("--json", f"--junit={files[0]}", f"--markdown={files[1]}")
            try:
                printed = command("check", *words, *arguments, *outputs, *labels, "--", self.model)
            except CommandFailed:
                if not files[1].exists():
                    raise FlatnessError("invalid_request", "The options were refused. The log says why.") from None
                JUNIT.write_bytes(files[0].read_bytes())
                self.report = files[1].read_text("utf-8")
                raise
        comparison = Comparison.model_validate_json(printed)
        if reported:
            self.show(comparison)
        return comparison

    def show(self, comparison: Comparison) -> None:
        labels = labels_of(self.given("label")) | commit_labels()
        JUNIT.write_text(reports.junit(comparison, labels), "utf-8")
        self.report, self.url = reports.markdown(comparison, labels), comparison.url or ""

    def move(self, names: list[str], why: str, epsilon: float | None = None) -> None:
        passed_on = ("server", "architecture", "weights-key", "shape", "norm")
        arguments = [f"--{name}={value}" for name in passed_on if (value := self.option(name))]
        arguments += [f"--label={key}={value}" for key, value in (commit_labels() | {"promoted": why}).items()]
        try:
            for name in names:
                command(
                    "baselines", "set", *arguments, *[f"--epsilon={epsilon}"] * bool(epsilon), "--", name, self.model
                )
        except CommandFailed:
            raise FlatnessError(
                "not_promoted",
                "The model could not be stored as the baseline. The log says why. "
                "One that has to be built needs `--shape CxHxW` among the options.",
            ) from None
        self.promoted = True
        self.note(f"This model is now the baseline `{names[-1]}`.")
        if not self.option("server"):
            forget_superseded(names)


def forget_superseded(names: list[str]) -> None:
    """Or else the CI system's cache would grow by a checkpoint with each promotion."""
    stored = LocalBaselines()
    former = {stored.file_of(run) for name in names for move in stored.history(name) for run in move.runs}
    for file in former - {stored.file_of(run) for each in stored.list() for run in each.runs}:
        file.unlink(missing_ok=True)
    measurements = sorted(cache_folder().glob("measurements/*.json"), key=lambda file: file.stat().st_mtime)
    for file in measurements[:-MOST_MEASUREMENTS]:
        file.unlink(missing_ok=True)


def decide(run: Run) -> str:
    promote = setting("PROMOTE", "never", "first", "passed")
    accepts = setting("ACCEPT", "false", "true") == "true"
    is_required = setting("REQUIRE_BASELINE", "false", "true") == "true"
    if promote == "never" and not accepts:
        return run.check().verdict
    if promote == "never" or run.given("baseline") or len(run.baselines) != 1 or not is_baseline_name(run.baselines[0]):
        raise FlatnessError(
            "invalid_setting", "`promote` needs a baseline that is one name, and `accept` needs `promote`."
        )
    name, anchor = run.baselines[0], f"{run.baselines[0][:56]}-anchor"
    baseline = run.find(name)
    if not baseline and is_required and not accepts:
        raise FlatnessError(
            "unknown_baseline",
            f"The baseline '{name}' is missing: its cache may have been evicted. "
            "Run the default branch with `accept` to make its model the baseline.",
        )
    kept = baseline.epsilon if baseline and baseline.norm == (run.option("norm") or "linf") else None
    threat = [f"--epsilon={kept}"] if kept and run.option("epsilon") in ("", "auto") else []
    if not baseline:
        run.note(
            f"There is no baseline `{name}`, so the model was compared with no other. "
            "Unless this is the first run, the baseline was lost, as when a cache is evicted.",
            "warning",
        )
        return start_anew(run, [anchor, name], "accepted" if accepts else "first", [])
    if accepts:
        try:
            verdict: str = run.check(*threat).verdict
        except CommandFailed:  # a baseline that can no longer be measured is a reason to replace it
            verdict, run.report = "error", ""
        run.note(f"Accepting the model in place of `{name}`, against which the verdict is: {verdict}.", "warning")
        return start_anew(run, [anchor, name], "accepted", [] if run.option("epsilon") else threat)

    comparison = run.check(*threat)
    if comparison.verdict != "passed":
        return comparison.verdict
    how = baseline.labels.get("promoted")
    first = run.find(anchor) if how == "passed" else None
    if first and first.checkpoint != baseline.checkpoint:
        drift = run.check(f"--baseline={anchor}", f"--epsilon={comparison.candidate.settings.epsilon}", reported=False)
        if drift.verdict == "regressed":
            run.show(drift)
            run.note(
                f"The model passes against `{name}`, but small steps add up to a regression from `{anchor}`.", "error"
            )
            return drift.verdict
        if drift.verdict == "undecided":
            run.note(
                f"`{name}` stays, as the check cannot tell whether the model has drifted from `{anchor}`.", "warning"
            )
            return comparison.verdict
    if promote == "passed" and is_on_default_branch():
        if len(baseline.runs) > 1:
            run.note(f"`{name}` stays: it has {len(baseline.runs)} runs, and one model would lose their spread.")
        elif comparison.candidate.provenance.model_sha256 != baseline.checkpoint:
            run.move([name] if first or how in ("first", "accepted") else [anchor, name], "passed")
    return comparison.verdict


def start_anew(run: Run, names: list[str], why: str, threat: list[str]) -> str:
    """A check of the model against itself measures it once, and shows whether it can serve as a baseline."""
    itself = run.model if not is_baseline_name(run.model) else f"./{run.model}"
    own = run.check(f"--baseline={itself}", *threat, reported=False)
    result, limits = own.candidate, [finding for finding in own.findings if finding.against == "limit"]
    verdict, compared = verdict_of(limits), run.report
    if limits:
        run.show(own.model_copy(update={"verdict": verdict, "findings": limits, "baseline": None, "baseline_runs": []}))
    else:
        JUNIT.write_text(NOTHING_TESTED, "utf-8")
        run.url = run.url or own.url or ""
    if verdict == "passed" and compared:  # the summary shows what is accepted, and JUnit no failure
        run.report = compared
    run.note(
        f"The model's clean error is {result.clean_error.value:.1%}, and its robust error "
        f"{result.robust_error.value:.1%} at ε = {epsilon_text(result.settings.epsilon)}."
    )
    if verdict != "passed":
        run.note("The model is not clearly within the policy's limits, so it cannot become the baseline.", "warning")
        return verdict
    if is_on_default_branch():
        is_found = run.option("epsilon") == "auto" or threat
        run.move(names, why, result.settings.epsilon if is_found else None)
    else:
        run.note("Only a run on the default branch sets the baseline.")
    return why


def plan() -> None:
    """What action.yml is to restore and save. A cache cannot be changed, so each save has a key of its own."""
    prefix = hashlib.sha256(os.environ.get("FLATNESS_BASELINE", "").encode()).hexdigest()[:16]
    emit(
        prefix=f"{prefix}-",
        key=f"{prefix}-{secrets.token_hex(8)}",
        baselines=os.environ.get("FLATNESS_BASELINE_DIR") or ".flatness",
        measurements=str(cache_folder() / "measurements"),
    )


def main() -> int:
    get = os.environ.get
    baselines = [*filter(None, get("FLATNESS_BASELINE", "").splitlines())]
    run = Run(get("GATE_MODEL", ""), get("GATE_OPTIONS", "").split(), baselines)
    measured = {*cache_folder().glob("measurements/*.json")}
    try:
        verdict = decide(run)
    except CommandFailed:
        verdict = "error"
    except Exception as error:  # exit status 1 would mean a regression
        verdict, problem = "error", named(error).problem
        print(f"error: {printable(str(named(error)))}", file=sys.stderr)
        JUNIT.write_text(reports.junit(problem, {**commit_labels()}), "utf-8")
        run.report = reports.markdown(problem, {**commit_labels()})
    summary = "\n\n".join(
        [f"## flatness: {verdict}", *(f"> {note}" for note in run.notes), run.report.partition("\n\n")[2]]
    )
    print(summary)
    if path := get("GITHUB_STEP_SUMMARY"):
        with Path(path).open("a", encoding="utf-8") as file:
            file.write(summary)
    has_news = is_on_default_branch() and {*cache_folder().glob("measurements/*.json")} - measured
    emit(verdict=verdict, promoted=str(run.promoted).lower(), url=run.url, measured=str(bool(has_news)).lower())
    if verdict in ("first", "accepted") or (verdict == "undecided" and get("GATE_FAIL_ON_UNDECIDED") == "false"):
        return 0
    return EXIT_STATUS.get(verdict, 2)


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    if sys.argv[1:] == ["plan"]:
        plan()
    else:
        sys.exit(main())
