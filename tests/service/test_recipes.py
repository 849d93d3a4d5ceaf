"""The README's lines, the CI recipes and the Compose file's commands, run as they are written."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tomllib
from pathlib import Path
from string import Template
from unittest import mock

import numpy as np
import pytest
import torch
import yaml

from benchmarks.cluster import eventually
from examples.ci import gate, install
from flatness.decisions.gate.local import LocalBaselines
from flatness.schema.checks import Tolerances
from tests.inputs.forms import npz
from tests.material import ROOT, TEST_DATA
from tests.service.conftest import cluster_of, member, require

BIN = Path(sys.executable).parent


@pytest.fixture(scope="module")
def project(service, tmp_path_factory, early, fashion):
    """A project whose `fashion-mnist` is small, and whose baseline is the early epoch."""
    require("curl", shutil.which("curl"))
    client, data = member(service), tmp_path_factory.mktemp("data") / "few.npz"
    data.write_bytes(npz(x=fashion[0][:96], y=fashion[1][:96]))
    client.datasets.upload("fashion-mnist", data)
    client.baselines.set("main", early)
    environment = service.environment(server=service.url, token=client.headers["Authorization"].split()[1])
    return client, environment | {"PATH": f"{BIN}:{environment['PATH']}"}, data


def bash(script, environment, folder):
    return subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script], env=environment, cwd=folder, capture_output=True, text=True
    )


def test_the_readmes_curl_lines_measure_a_checkpoint(service, project, tmp_path, late):
    (script,) = (
        block for block in re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.S) if "curl" in block
    )
    for source, target in ((late, "build/demo/epoch-100.pt"), (project[2], TEST_DATA.relative_to(ROOT))):
        (tmp_path / target).parent.mkdir(parents=True)
        shutil.copy(source, tmp_path / target)
    done = bash(script.replace("http://127.0.0.1:8000", service.url), project[1], tmp_path)
    assert '"status":"succeeded"' in done.stdout, done
    assert '"worst_flatness":{"value"' in done.stdout


def test_the_curl_recipe_exits_with_the_verdict(project, tmp_path, early, late):
    odd = shutil.copy(early, tmp_path / 'a "b"; c,\\$d.pt')
    runs = ((odd, "main"), (late, "main"), (late, "absent"))
    done = [
        bash(f"{ROOT}/examples/ci/check.sh '{model}' {name} fashion-mnist", project[1], tmp_path)
        for model, name in runs
    ]
    assert [each.returncode for each in done] == [0, 1, 2]
    assert "flatness baselines set absent" in done[2].stderr
    check = [*project[0].checks.list()][1]
    assert (check.checkpoint_name, done[0].stderr) == (odd.name, f"Follow it at {check.url}\n")


def test_the_gitlab_job_fails_on_a_regression(project, tmp_path, late):
    job = yaml.safe_load((ROOT / "examples/ci/gitlab.yml").read_text())[".flatness"]
    shutil.copy(late, tmp_path / "model.pt")
    (tmp_path / "venv").symlink_to(BIN.parent)
    (tmp_path / "source").symlink_to(ROOT)
    assert bash(job["script"][0], project[1] | job["variables"] | {"tools": "."}, tmp_path).returncode == 1
    assert "<failure" in (tmp_path / job["artifacts"]["reports"]["junit"]).read_text()


@pytest.mark.parametrize(
    ("baseline", "status", "verdict"), [("main", 1, "regressed"), ("absent", 2, "error"), ("", 0, "undecided")]
)
def test_the_github_actions_script_reports_the_verdict(project, tmp_path, late, baseline, status, verdict):
    client, environment, _ = project
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    assert not any("${{" in step.get("run", "") for step in action["runs"]["steps"])
    inputs = {name: entry.get("default") for name, entry in action["inputs"].items()}
    inputs |= {
        "model": "my model.pt",
        "dataset": "fashion-mnist",
        "baseline": baseline,
        "options": "--seed 0\n--preset fast",
    }
    inputs |= {
        "server": environment["FLATNESS_SERVER"],
        "token": environment["FLATNESS_TOKEN"],
        "fail-on-undecided": "false",
    }
    (step,) = (step for step in action["runs"]["steps"] if step.get("id") == "check")
    context = {f"${{{{ inputs.{name} }}}}": value for name, value in inputs.items()}
    context["${{ github.event.repository.default_branch }}"] = "main"
    given = {name: context[value] for name, value in step["env"].items()}
    runner = {
        "RUNNER_TEMP": str(tmp_path),
        "GITHUB_ACTION_PATH": str(ROOT),
        "GITHUB_STEP_SUMMARY": "summary",
        "GITHUB_OUTPUT": "output",
        "GITHUB_SHA": "4e1f",
    }
    (tmp_path / "flatness").symlink_to(BIN.parent)
    shutil.copy(late, tmp_path / "my model.pt")
    if not baseline:
        (tmp_path / "pyproject.toml").write_text("[tool.flatness]\nlooks = 1\nlimits = {robust_error = 0.37}\n")
    done = bash(step["run"], environment | given | runner | {"GITHUB_HEAD_REF": "a; exit 9"}, tmp_path)
    assert done.returncode == status, done
    assert (tmp_path / "output").read_text().startswith(f"verdict={verdict}\npromoted=false\n")
    assert (tmp_path / "summary").read_text().startswith(f"## flatness: {verdict}")
    if verdict != "error":
        assert next(client.checks.list()).labels == {"commit": "4e1f", "branch": "a; exit 9"}


@pytest.fixture
def pipeline(tmp_path, monkeypatch):
    """Runs gate.py with no server, on models whose clean error is their name in per cent."""
    monkeypatch.chdir(tmp_path)
    points = np.linspace(0, 1, 400, dtype=np.float32).reshape(-1, 1, 1, 1)
    np.savez("data.npz", x=points, y=(points.ravel() > 0.5).astype(int))
    Path("pyproject.toml").write_text(
        "[tool.flatness]\nlooks = 1\nlimits = {clean_error = 0.7}\n[tool.flatness.tolerances]\nclean_error = 0.1\n"
        + "".join(f"{name} = 'off'\n" for name in Tolerances.model_fields if name != "clean_error")
    )
    usual = {
        "FLATNESS_DATASET": "data.npz",
        "FLATNESS_BASELINE": "main",
        "GATE_OPTIONS": "--epsilon 0.001 --measures robust_loss --normalize none",
        "GATE_PROMOTE": "passed",
        "GATE_DEFAULT_BRANCH": "main",
        "GITHUB_EVENT_NAME": "push",
        "GITHUB_REF": "refs/heads/main",
        "GITHUB_OUTPUT": "output",
        "GITHUB_STEP_SUMMARY": "summary",
    }

    def run(error, **variables):
        if not Path(f"{error}.pt").exists():
            line = torch.nn.Linear(1, 2)
            line.weight.data, line.bias.data = torch.tensor([[0.0], [9]]), torch.tensor([9 * (0.5 + error / 100), 0])
            torch.jit.script(torch.nn.Sequential(torch.nn.Flatten(), line)).save(f"{error}.pt")
        Path("summary").unlink(missing_ok=True)
        with monkeypatch.context() as patch:
            for name, value in (usual | {"GATE_MODEL": f"{error}.pt"} | variables).items():
                patch.setenv(name, value)
            status = gate.main()
        outputs = dict(line.split("=", 1) for line in Path("output").read_text().splitlines())
        names = {each.name: each.checkpoint_name for each in LocalBaselines().list()}
        return status, outputs["verdict"], names.get("main")

    return run


def test_a_pipeline_starts_promotes_stops_a_drift_and_accepts(pipeline, tmp_path):
    request = {"GITHUB_EVENT_NAME": "pull_request_target"}
    assert pipeline(0, **request) == (0, "first", None)
    assert pipeline(0) == (0, "first", "0.pt")
    assert "There is no baseline" in Path("summary").read_text()
    assert pipeline(5, **request) == (0, "passed", "0.pt")
    assert pipeline(5, GATE_PROMOTE="first") == (0, "passed", "0.pt")
    assert pipeline(5) == (0, "passed", "5.pt")
    assert pipeline(10) == (0, "passed", "5.pt")  # undecided against the anchor
    assert pipeline(30) == (1, "regressed", "5.pt")
    LocalBaselines().set("main", [(Path("30.pt"), "30.pt")], labels={"promoted": "passed"})
    assert pipeline(30) == (1, "regressed", "30.pt")
    assert "main-anchor" in Path("summary").read_text()
    assert "<failure" in Path("flatness.xml").read_text()
    assert pipeline(10, GATE_ACCEPT="true", **request) == (0, "accepted", "30.pt")
    assert pipeline(30, GATE_ACCEPT="true") == (0, "accepted", "30.pt")
    assert pipeline(30) == (0, "passed", "30.pt")
    assert len([*tmp_path.glob("baseline/checkpoints/*")]) == 1
    LocalBaselines().set("main", [(Path(name), name) for name in ("10.pt", "5.pt")])
    assert pipeline(0) == (0, "passed", "10.pt")


def test_a_first_run_does_not_pass_what_is_broken(pipeline):
    assert pipeline(50) == (2, "error", None)
    assert "chance_accuracy" in Path("summary").read_text()
    assert pipeline(0, GATE_REQUIRE_BASELINE="true") == (2, "error", None)
    assert pipeline(0, GATE_PROMOTE="always") == (2, "error", None)
    assert pipeline(0, GATE_OPTIONS="--absent") == (2, "error", None)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = {"FLATNESS_SERVER": f"127.0.0.1:{closed.getsockname()[1]}", "FLATNESS_RETRY_SECONDS": "0"}
        assert pipeline(0, **down) == (2, "error", None)
    assert "server_unreachable" in Path("flatness.xml").read_text()
    Path("pyproject.toml").write_text("[tool.flatness]\nlooks = 1\nlimits = {clean_error = 0.1}\n")
    assert pipeline(30) == pipeline(30, GATE_ACCEPT="true") == (1, "regressed", None)
    Path("pyproject.toml").unlink()
    assert pipeline(0, GATE_OPTIONS="--epsilon auto --measures robust_loss") == (0, "first", "0.pt")
    assert "<skipped" in Path("flatness.xml").read_text()
    assert LocalBaselines().get("main").epsilon > 0


@pytest.mark.parametrize(
    ("variables", "promotes"),
    [
        ("GITHUB_EVENT_NAME=push GITHUB_REF=refs/tags/main GATE_DEFAULT_BRANCH=main", False),
        ("GITHUB_EVENT_NAME=workflow_run GITHUB_REF=refs/heads/main GATE_DEFAULT_BRANCH=main", False),
        ("GITHUB_EVENT_NAME=schedule", True),
        ("CI_COMMIT_BRANCH=main CI_DEFAULT_BRANCH=main", True),
        ("CI_COMMIT_BRANCH=main CI_DEFAULT_BRANCH=main CI_PIPELINE_SOURCE=external_pull_request_event", False),
        ("CI_COMMIT_BRANCH=other CI_DEFAULT_BRANCH=main", False),
        ("", False),
    ],
)
def test_only_the_default_branch_promotes(variables, promotes):
    with mock.patch.dict(os.environ, dict(each.split("=") for each in variables.split()), clear=True):
        assert gate.is_on_default_branch() == promotes


def test_the_light_install_has_all_that_a_client_imports():
    def plain(requirement):
        return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")

    listed = {line for line in (ROOT / "examples/ci/client.txt").read_text().splitlines() if line[0] != "#"}
    assert listed <= {*map(plain, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])}
    assert listed <= {*map(plain, (ROOT / "requirements.lock").read_text().split())}
    imported = {
        name
        for file in (ROOT / "flatness").rglob("*.py")
        if file.relative_to(ROOT).parts[1] not in ("engine", "service", "training", "lightning.py")
        for name in re.findall(r"^ *(?:from|import) (\w+)(?:[\w.]*$|[\w.]* (?:import|as) )", file.read_text(), re.M)
    } - {*sys.stdlib_module_names, "flatness", "pydantic_core", "pandas", "torch"}  # for `to_pandas`, and for types
    assert {plain({"PIL": "pillow"}.get(name, name)) for name in imported} == listed


def test_torch_is_installed_for_a_client_only_to_build_a_model(tmp_path, early):
    torch.save({"a.weight": torch.ones(1)}, weights := tmp_path / "weights.pt")
    assert install.extras_to_build([str(early), "main", "absent.pt"], "--architecture timm:x") is None
    assert install.extras_to_build([str(weights)], "--architecture net.py:make") == set()
    assert install.extras_to_build([str(weights), "hf:a/b"], "--architecture=timm:x") == {"timm", "hf"}


@pytest.mark.slow
def test_the_compose_files_commands_settings_and_health_checks_work_as_processes(tmp_path, late):
    text = (ROOT / "docker-compose.yml").read_text()
    services = yaml.safe_load(text)["services"]
    assert [name for name, each in services.items() if "ports" in each] == ["server"]
    assert all("healthcheck" in each and ("user" in each or "build" in each) for each in services.values())
    assert not re.search(r"\$\{\w*(PASSWORD|TOKEN)(?!:\?)", text)  # none has a default
    with cluster_of("networked") as cluster:

        def here(value):
            """The value with secrets filled in, and with this machine's addresses for the containers'."""
            value = Template(re.sub(r":\?[^}]*", "", value)).safe_substitute(
                FLATNESS_TOKEN="the-admin-token", FLATNESS_WORKER_TOKEN="w"
            )
            places = {"^redis://.*": cluster.broker, "^postgresql://.*": cluster.database, r"0\.0\.0\.0": "127.0.0.1"}
            for pattern, place in (places | {r"http://[\w.]+:8000": cluster.url, "/tmp/": f"{tmp_path}/"}).items():
                value = re.sub(pattern, place, value)
            return value

        for name in ("server", "worker"):
            service = services[name]
            environment = cluster.environment(token=None, database=None, port=cluster.port, data_dir=cluster.data_dir)
            environment |= {key: here(value) for key, value in service["environment"].items()} | {
                "PATH": f"{BIN}:/usr/bin"
            }
            cluster.start(name, ["flatness", *map(here, service["command"])], env=environment)
            kind, *test = map(here, service["healthcheck"]["test"])
            probe = {"args": test[0] if kind == "CMD-SHELL" else test, "shell": kind == "CMD-SHELL", "env": environment}
            eventually(lambda probe=probe: subprocess.run(**probe, capture_output=True).returncode == 0)
        assert cluster.client.measure(late, TEST_DATA, examples=8, epsilon=0.1).worst_flatness.value > 0
