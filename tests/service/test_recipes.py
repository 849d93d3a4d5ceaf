"""The README's lines, the CI recipes and the Compose file's commands, run as they are written."""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from string import Template

import pytest
import yaml

from benchmarks.cluster import eventually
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
    runs = ((early, "main"), (late, "main"), (late, "absent"))
    done = [
        bash(f"{ROOT}/examples/ci/check.sh {model} {name} fashion-mnist", project[1], tmp_path) for model, name in runs
    ]
    assert [each.returncode for each in done] == [0, 1, 2]
    assert "flatness baselines set absent" in done[2].stderr


def test_the_gitlab_job_fails_on_a_regression(project, tmp_path, late):
    job = yaml.safe_load((ROOT / "examples/ci/gitlab.yml").read_text())["robustness"]
    shutil.copy(late, tmp_path / "model.pt")
    assert (
        bash(job["script"][0], project[1] | {"CI_COMMIT_SHA": "4e1f", "CI_COMMIT_REF_NAME": "x"}, tmp_path).returncode
        == 1
    )
    assert "<failure" in (tmp_path / job["artifacts"]["reports"]["junit"]).read_text()


@pytest.mark.parametrize(
    ("baseline", "status", "verdict"), [("main", 1, "regressed"), ("absent", 2, "error"), ("", 0, "undecided")]
)
def test_the_github_actions_script_reports_the_verdict(project, tmp_path, late, baseline, status, verdict):
    client, environment, _ = project
    action = yaml.safe_load((ROOT / "action.yml").read_text())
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
    step = action["runs"]["steps"][1]
    given = {name: inputs[re.fullmatch(r"\$\{\{ inputs\.(.*) }}", value)[1]] for name, value in step["env"].items()}
    runner = {
        "RUNNER_TEMP": str(tmp_path),
        "GITHUB_STEP_SUMMARY": "summary",
        "GITHUB_OUTPUT": "output",
        "GITHUB_SHA": "4e1f",
    }
    (tmp_path / "flatness").symlink_to(BIN.parent)
    shutil.copy(late, tmp_path / "my model.pt")
    if not baseline:
        (tmp_path / "pyproject.toml").write_text("[tool.flatness]\nlooks = 1\nlimits = {robust_error = 0.37}\n")
    done = bash(step["run"], environment | given | runner | {"GITHUB_HEAD_REF": "a; exit 9"}, tmp_path)
    assert (done.returncode, (tmp_path / "output").read_text()) == (status, f"verdict={verdict}\n")
    assert (tmp_path / "summary").read_text().startswith(f"## flatness: {verdict}")
    if verdict != "error":
        assert next(client.checks.list()).labels == {"commit": "4e1f", "branch": "a; exit 9"}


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
