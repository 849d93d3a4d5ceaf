import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from benchmarks.cluster import free_port
from tests.material import TEST_DATA, TRAIN_DATA
from tests.service.conftest import run_flatness

DATA = ("--dataset", TEST_DATA, "--epsilon", "0.1")


def test_json_is_the_result_alone_and_the_same_with_and_without_a_server(service, late):
    command = ("measure", late, *DATA, "--json")
    here = run_flatness(*command, "--examples", 8)
    there = run_flatness(*command, env=service.environment(server=service.url, examples=8))
    results = [json.loads(done.stdout) for done in (here, there)]
    assert [result.pop("cost")["gradient_passes_per_example"] > 0 for result in results] == [True, True]
    assert results[0] == results[1]
    assert "robust loss" in here.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("measure", "absent.pt", *DATA), "unreadable_file"),
        (("measure", "MODEL", "--dataset", "cifar10", "--epsilon", "8"), "did you mean 8/255"),
        (("measure", "MODEL", *DATA, "--exampels", "8"), "--examples"),
        (("measure", "MODEL"), "--dataset"),
        (("measure", TEST_DATA, *DATA), "perhaps the dataset"),
        (("landscape", "MODEL", *DATA, "--plot", "plot.jpg"), ".png"),
        (("jobs", "list", "--server", f"127.0.0.1:{free_port()}"), "server_unreachable"),
        (("serve", "--broker", "amqp://x", "--port", free_port(), "--workers", 0), "redis://"),
        (("worker", "--server", "127.0.0.1:1", "--broker", "redis://127.0.0.1:1"), "FLATNESS_TOKEN"),
    ],
)
def test_bad_input_gets_one_line_and_exit_status_2(monkeypatch, late, arguments, words):
    monkeypatch.setenv("FLATNESS_RETRY_SECONDS", "0")
    done = run_flatness(*(late if each == "MODEL" else each for each in arguments))
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert words in done.stderr


def test_a_checks_exit_status_is_its_verdict_and_it_always_writes_its_reports(service, tmp_path, early, late):
    def check(model, *more):
        reports = ("--junit", "out/junit.xml", "--markdown", "out/summary.md")
        done = run_flatness(
            "check",
            model,
            *DATA,
            "--examples=96",
            "--measures=robust_loss",
            *reports,
            *more,
            env=environment,
            cwd=tmp_path,
        )
        return done.returncode, (tmp_path / "out/summary.md").read_text().split()[2]

    environment = service.environment(server=service.url)
    assert check(late, "--baseline", "cli") == (2, "error")
    assert run_flatness("baselines", "set", "cli", early, env=environment).returncode == 0
    assert check(early, "--baseline", "cli") == (0, "passed")
    (tmp_path / "pyproject.toml").write_text("[tool.flatness]\nlimits = {robust_error = 0.05}\n")
    assert check(late, "--baseline", early, "--label", "commit=1e10") == (1, "regressed")
    assert ElementTree.parse(tmp_path / "out/junit.xml").find(".//property").get("value") == "1e10"
    (tmp_path / "pyproject.toml").write_text("[tool.flatness]\nlooks = 1\nlimits = {robust_error = 0.37}\n")
    assert check(late) == (3, "undecided")


def test_a_named_baseline_works_without_a_server(early):
    assert run_flatness("baselines", "set", "main", early, "--label", "commit=[red]a").returncode == 0
    assert "commit=[red]a" in run_flatness("baselines", "history", "main").stdout
    assert "Passed" in run_flatness("check", early, "--baseline", "main", *DATA, "--examples=8").stdout


def test_a_study_and_a_landscape_write_their_files(service, tmp_path, early, late):
    (broken := early.with_name("epoch-200.pt")).write_text("version https://git-lfs")
    (tmp_path / "labels.json").write_text('{"epoch-030": {"lr": 0.1}, "epoch-100": {"lr": "0.1"}}', "utf-8-sig")
    environment = service.environment(server=service.url, examples=8, measures="robust_loss")
    files = ("--csv", "study.csv", "--plot", "study.svg", "--labels", "labels.json", "--train-dataset", TRAIN_DATA)
    study = run_flatness("study", early, late, broken, *DATA, *files, env=environment, cwd=tmp_path)
    assert "Stop early at epoch-030" in study.stdout
    assert "git_lfs_pointer" in study.stdout
    assert f"{service.url}/studies/" in study.stdout
    assert "label_lr" in (tmp_path / "study.csv").read_text()
    lines = run_flatness(
        "landscape",
        early,
        late,
        *DATA,
        "--points=3",
        "--directions=1",
        "--plot=lines.png",
        "--json",
        env=environment,
        cwd=tmp_path,
    )
    assert list(json.loads(lines.stdout)) == ["epoch-030", "epoch-100"]
    assert {"study.svg", "lines.png"} <= {path.name for path in tmp_path.iterdir()}


def test_the_doctor_examines_the_machine_and_the_server(service):
    service.http.post("/v1/workers/heartbeat", json={"name": "outdated", "device": "cpu", "confined": True})
    healthy = run_flatness("doctor", "--server", service.url, "--broker", service.broker, env=service.environment())
    assert (healthy.returncode, "Its workers are on" in healthy.stdout) == (0, True)
    assert "Jobs run on" in healthy.stdout
    assert "outdated" in healthy.stdout
    ailing = run_flatness("doctor", "--server", service.url, "--device", "cuda:99")
    assert (ailing.returncode, "unauthorized" in ailing.stdout, "unknown_device" in ailing.stdout) == (2, True, True)


def test_the_client_the_server_and_the_worker_do_not_load_torch():
    code = (
        "import sys, flatness.cli.main; flatness.Client; assert 'numpy' not in sys.modules; import app.api, worker.jobs"
    )
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)
