import hashlib
import json
import signal
import sys

import psutil
import pytest

import flatness
from benchmarks.cluster import eventually
from tests.inputs.awkward import AS_CLEAN, REFUSED_AT_UPLOAD, REFUSED_BY_PROBES, written
from tests.inputs.forms import FORMS
from tests.material import BRIEF, TEST_DATA, TRAIN_DATA, figures, refused
from tests.service.conftest import cluster_of, run_flatness, submit


@pytest.mark.parametrize("kind", ["embedded", "networked"])
def test_an_upload_is_measured_by_a_celery_worker_as_the_library_measures_it(request, tmp_path, kind, late):
    if kind == "embedded":
        request.getfixturevalue("fallbacks_allowed")  # for the model that branches, which the shared service refuses
    with cluster_of(kind, log_format="json").serve(workers=int(kind == "embedded")) as cluster:
        if kind == "networked":
            cluster.add_worker()
        http = cluster.http
        checkpoint = http.post("/v1/checkpoints", files={"file": ("model.pt", late.read_bytes())})
        dataset = http.post("/v1/datasets?name=Mine&split=test", content=TEST_DATA.read_bytes())
        assert (checkpoint.status_code, dataset.status_code) == (201, 201)
        assert checkpoint.json()["id"] == hashlib.sha256(late.read_bytes()).hexdigest()
        eventually(cluster.client.workers)
        order = {"checkpoint": checkpoint.json()["id"], "dataset": "mine", **BRIEF}
        accepted = http.post("/v1/jobs", json=order)
        assert accepted.status_code == 202
        job = http.get(accepted.headers["Location"], params={"wait": 60}).json()
        assert (job["status"], job["attempt"], job["progress"]["fraction"]) == ("succeeded", 1, 1)
        served = cluster.client.jobs.measurement(job["id"])
        assert figures(served) == figures(flatness.measure(late, TEST_DATA, **BRIEF))
        assert served.provenance.fallbacks == []
        assert http.post("/v1/jobs", json=order | {"epsilon": "1/50", "seed": 0}).json() == job | {"repeated": True}
        assert http.get("/readyz").status_code == 200
        assert 'flatness_jobs{status="succeeded"} 1.0' in http.get("/metrics").text
        logs = "".join(part.log.read_text() for name, part in cluster.parts.items() if name in ("server", "worker"))
        assert [line["message"] for line in map(json.loads, logs.splitlines()) if line.get("job") == job["id"]] == [
            "Job queued",
            "Job started",
            "Job succeeded",
        ]
        assert "the-admin-token" not in logs
        if kind == "embedded":
            found = cluster.client.measure(written(AS_CLEAN["branches"], tmp_path), "mine", **BRIEF)
            assert found.robust_loss.value == pytest.approx(served.robust_loss.value, rel=0.003)
            assert not found.provenance.lowered


@pytest.mark.slow
def test_ctrl_c_leaves_no_process_and_loses_no_job(late):
    with cluster_of("embedded", token=None) as cluster:
        environment = cluster.environment()
        serve = cluster.start(
            "server",
            [sys.executable, "-m", "flatness", "serve", "--port", cluster.port, "--data-dir", cluster.data_dir],
            env=environment,
        )
        cluster.await_server()
        # No token was given, so the server made one, and a client on this machine finds it.
        assert (cluster.data_dir / "token").stat().st_mode & 0o077 == 0
        assert (
            run_flatness(
                "datasets", "upload", "fashion-mnist", TEST_DATA, "--server", cluster.url, env=environment
            ).returncode
            == 0
        )
        with flatness.Client(cluster.url, (cluster.data_dir / "token").read_text()) as client:
            job = submit(client, late, examples=128).id
            eventually(lambda: client.jobs.get(job).status == "running")
            processes = serve.descendants()
            serve.process.send_signal(signal.SIGINT)
            assert serve.process.wait(15) == 0
            assert len(processes) == 4  # the server, the worker, its template and its child
            assert psutil.wait_procs(processes, timeout=2)[1] == []
            serve.start()
            ended = client.jobs.wait(job)  # it rides out the restart
        assert (ended.status, ended.attempt) == ("succeeded", 2)
        assert "Traceback" not in serve.log.read_text()


def test_progress_shows_and_cancelling_ends_the_jobs_process(service, late):
    client = service.client
    job = submit(client, late, examples=2000, preset="paper").id
    eventually(lambda: (progress := client.jobs.get(job).progress) and progress.seconds_left)
    child = [each for each in service.parts["server"].descendants() if "worker.template" in each.cmdline()][-1]
    assert client.jobs.cancel(job).status == "cancelled"
    assert psutil.wait_procs([child], timeout=10)[1] == []
    assert client.jobs.wait(submit(client, late, seed=11).id).status == "succeeded"
    assert client.jobs.get(job).result is None


@pytest.mark.parametrize("kind", REFUSED_AT_UPLOAD)
def test_what_is_no_checkpoint_is_refused_at_upload(service, tmp_path, kind):
    write, code, words = REFUSED_AT_UPLOAD[kind]
    response = service.http.post("/v1/checkpoints", content=written(write, tmp_path).read_bytes())
    assert (response.status_code, response.headers["content-type"]) == (422, "application/problem+json")
    assert response.json()["code"] == code
    assert words in response.json()["detail"]


def test_awkward_checkpoints_work_in_the_confined_child(service, tmp_path, late):
    clean = service.client.measure(late, "fashion-mnist", **BRIEF)
    for kind in ("exported on a GPU", "traced on a GPU"):
        found = service.client.measure(written(AS_CLEAN[kind], tmp_path), "fashion-mnist", **BRIEF)
        assert found.robust_loss.value == pytest.approx(clean.robust_loss.value, rel=0.003)
    for kind in ("normalised outside", "frozen", "quantised"):
        write, code, words = REFUSED_BY_PROBES[kind]
        with refused(code, words):
            service.client.measure(written(write, tmp_path), "fashion-mnist", **BRIEF)


def test_every_form_of_a_dataset_uploads_to_the_same_sample(service, tmp_path, late, fashion):
    hashes = set()
    for form in ("Keras", "Parquet", "mixed modes"):
        (tmp_path / "data").write_bytes(FORMS[form](fashion[0][:40], fashion[1][:40]))
        hashes.add(service.client.measure(late, tmp_path / "data", measures="robust_loss").provenance.sample_sha256)
    assert len(hashes) == 1


def test_a_check_reuses_its_named_baseline_and_takes_more_looks_where_it_must(service, early, late):
    client, options = service.client, {"examples": 32, "seed": 5, "measures": "robust_loss"}
    strict = {"policy": {"limits": {"robust_error": 0.05}}, **options}
    with refused("unknown_baseline", "flatness baselines set release"):
        client.check(late, "fashion-mnist", baseline="release", **options)
    for model, commit in ((late, "a"), (early, "b"), (early, "b")):
        client.baselines.set("release", model, {"commit": commit})
    assert [move.labels["commit"] for move in client.baselines.history("release")] == ["b", "a"]
    served = client.check(late, "fashion-mnist", baseline="release", labels={"branch": "x"}, **strict)
    assert served.findings == flatness.check(late, TEST_DATA, baseline=early, epsilon=0.1, **strict).findings
    jobs = len(list(client.jobs.list()))
    assert client.check(early, "fashion-mnist", baseline="release", policy={"looks": 1}, **options).verdict == "passed"
    assert len(list(client.jobs.list())) == jobs
    check = list(client.checks.list(baseline="release"))[-1]
    assert (served.verdict, check.labels) == ("regressed", {"branch": "x"})
    assert "**regressed**" in service.http.get(f"/v1/checks/{check.id}/report.md").text
    limited = client.check(
        late, "fashion-mnist", policy={"limits": {"robust_error": 0.37}}, measures="robust_loss", examples=16
    )
    assert (limited.verdict, limited.looks, limited.examples) == ("undecided", 3, 64)
    with refused("in_use", "baseline"):
        client.checkpoints.delete(client.checkpoints.upload(late).id)


def test_a_check_whose_baseline_fails_is_an_error(service, tmp_path, late):
    with refused("non_finite_weights", "The baseline"):
        service.client.check(
            late, "fashion-mnist", baseline=written(REFUSED_BY_PROBES["NaN weight"][0], tmp_path), examples=8
        )


def test_a_training_script_adds_to_an_open_study_and_a_bad_checkpoint_fails_alone(
    service, tmp_path, early, late, fashion
):
    client = service.client
    (tmp_path / "few.npz").write_bytes(FORMS["float64"](fashion[0][:100], fashion[1][:100]))
    client.datasets.upload("few", tmp_path / "few.npz")
    client.datasets.upload("few", TRAIN_DATA, split="train")
    options = BRIEF | {"measures": "robust_loss"}
    study = service.http.post(
        "/v1/studies", json={"dataset": "few", "train_dataset": "few", "open": True, **options}
    ).json()["id"]
    for model in (late, early, early):
        client.studies.add(study, model)
    client.studies.add(study, written(REFUSED_BY_PROBES["NaN weight"][0], tmp_path), "diverged", {"epoch": 200})
    with refused("name_taken"):
        client.studies.add(study, late, "epoch-030")
    assert client.studies.close(study).checkpoints == 3
    result = client.studies.wait(study).result
    local = flatness.study([early, late], tmp_path / "few.npz", train_data=TRAIN_DATA, **options)
    assert [each.robust_loss_gap for each in result.checkpoints] == [
        *(each.robust_loss_gap for each in local.checkpoints),
        None,
    ]
    assert (result.best, result.checkpoints[2].error.code) == (local.best, "non_finite_weights")
    assert result.best_chosen_on == local.best_chosen_on == "held_out"
    assert [each.held_out.robust_loss for each in result.checkpoints[:2]] == [
        each.held_out.robust_loss for each in local.checkpoints
    ]
    assert service.http.get(f"/v1/studies/{study}/table.csv").text.count("\n") == 4
    assert service.http.get(f"/v1/studies/{study}/plot.png").content.startswith(b"\x89PNG")
    with refused("study_closed"):
        client.studies.add(study, late, "more")


def test_a_landscape_is_a_job_too(service, late):
    options = BRIEF | {"points": 3, "directions": 1}
    assert (
        service.client.landscape(late, "fashion-mnist", **options).losses
        == flatness.landscape(late, TEST_DATA, **options).losses
    )


def test_an_empty_message_in_the_embedded_broker_does_not_end_the_worker(service):
    (message := service.data_dir / "broker" / "messages" / "0_0.flatness-any.msg").touch()
    eventually(lambda: not message.exists())
    assert service.http.get("/readyz").is_success
    assert service.parts["server"].log.read_text().count("The worker is ready") == 1
    assert "Traceback" not in service.parts["server"].log.read_text()
