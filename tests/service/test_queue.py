"""The server's side of the queue, with the tests in the workers' place."""

import json
import shutil
import time
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from sqlalchemy import delete
from sqlalchemy.exc import DBAPIError

import flatness
from app.operations.backup import back_up
from app.services import Services
from app.storage.database import Database
from app.storage.tables import WorkerRow
from benchmarks.cluster import Cluster, eventually
from flatness.revision import engine_revision
from flatness.schema.service import CheckRequest, StudyRequest
from flatness.service.settings import ServerSettings
from tests.material import TEST_DATA, refused
from tests.service.conftest import member, submit

CRASH = flatness.FlatnessError("job_crashed", "Its process was ended by signal 9.", 500).problem.model_dump()
ON_GPU = {"device": "cuda:0 (a card)"}


@pytest.fixture(autouse=True)
def empty_queue(server):
    yield
    while job := claim(server, "sweeper", device="cuda:0") or claim(server, "sweeper"):
        report(server, job, error=CRASH)


@pytest.fixture(scope="module")
def measurement(late):
    return flatness.measure(
        late, TEST_DATA, device="cpu", precision="float32", examples=4, measures="robust_loss"
    ).model_dump(mode="json")


def claim(server, name="worker", headers=None, **info):
    body = {"name": name, "device": "cpu", "confined": True, "engine": engine_revision()} | info
    return server.http.post("/v1/workers/claim", json=body, headers=headers).raise_for_status().json()


def report(server, job, what="outcome", headers=None, provenance=(), **fields):
    if found := fields.get("measurement"):
        made = found["provenance"] | dict(provenance)
        fields["measurement"] = found | {"settings": job["task"]["settings"], "provenance": made}
    path = f"/v1/workers/jobs/{job['job']}/{what}"
    return server.http.post(path, json={"attempt": job["attempt"], **fields}, headers=headers).status_code


def variant(model, folder, name):
    """The same model, with another hash."""
    with zipfile.ZipFile(path := shutil.copy(model, folder / "model.pt"), "a") as archive:
        archive.comment = str(name).encode()
    return path


def forget_workers(server):
    url = ServerSettings(data_dir=server.data_dir, database=server.database).database_url
    with closing(Database(url)) as database, database.write() as session:
        session.execute(delete(WorkerRow))


def in_project(server):
    client = member(server)
    client.datasets.upload("fashion-mnist", TEST_DATA)
    return client


def test_a_lapsed_lease_is_requeued_and_its_late_result_refused(server, late, measurement):
    job = submit(server.client, late, seed=1).id
    first = claim(server, "silent")
    second = eventually(lambda: claim(server, "second"))
    assert (first["job"], first["attempt"], second["job"], second["attempt"]) == (job, 1, job, 2)
    assert report(server, first, measurement=measurement) == report(server, first, "lease") == 409
    assert [report(server, second, measurement=measurement) for _ in range(2)] == [204, 409]
    assert server.client.jobs.get(job).status == "succeeded"


@pytest.mark.parametrize("server", ["networked"], indirect=True)
def test_a_job_that_outlasts_its_lease_runs_once_while_it_is_renewed(server, late):
    submit(server.client, late, seed=2)
    held = claim(server)
    for _ in range(8):
        time.sleep(0.5)
        assert report(server, held, "lease", progress={"stage": "robust loss", "fraction": 0.5}) == 204
        assert claim(server, "other") is None
    assert server.client.jobs.cancel(held["job"]).progress.fraction == 0.5
    assert report(server, held, "lease") == 409


def test_a_job_that_keeps_crashing_fails_after_three_tries_and_handing_back_is_no_try(server, late):
    job = submit(server.client, late, seed=3).id
    assert report(server, claim(server)) == 204
    for _ in range(3):
        assert report(server, claim(server), error=CRASH, retry=True) == 204
    failed = server.client.jobs.get(job)
    assert (failed.status, failed.attempt, failed.error.code) == ("failed", 4, "job_crashed")
    assert "3 times" in failed.error.detail
    assert submit(server.client, late, seed=3).id != job


def test_a_long_poll_answers_when_the_job_ends(server, late, measurement):
    job = submit(server.client, late, seed=4).id
    assert server.client.jobs.get(job, wait=0.1).status == "queued"
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.client.jobs.get, job, wait=3000)
        report(server, claim(server), measurement=measurement)
        assert waiting.result(30).status == "succeeded"


def test_racing_requests_make_one_job_and_racing_workers_each_get_another(server, late):
    with ThreadPoolExecutor(8) as pool:
        jobs = {job.id for job in pool.map(lambda n: submit(server.client, late, seed=50 + n % 4), range(16))}
        claims = [each for each in pool.map(lambda n: claim(server, f"racer-{n}"), range(8)) if each]
    assert sorted(each["job"] for each in claims) == sorted(jobs)
    assert len(jobs) == 4
    for each in claims:
        report(server, each, error=CRASH)


def test_projects_take_turns_and_a_check_goes_before_a_study(server, early, late):
    busy, other = in_project(server), in_project(server)
    entries = [{"checkpoint": busy.checkpoints.upload(model).id} for model in (early, late)]
    subject = {"dataset": "fashion-mnist", "examples": 16}
    server.http.post("/v1/studies", json={"checkpoints": entries, **subject}, headers=busy.headers).raise_for_status()
    request = {**entries[0], **subject, "seed": 1, "policy": {"limits": {"robust_loss": 9}}}
    check = server.http.post("/v1/checks", json=request, headers=busy.headers).json()
    theirs = [submit(other, late, seed=seed).id for seed in range(2)]
    order = []
    while job := claim(server):
        order.append(job["job"])
        report(server, job, error=CRASH)
    assert [job for job in order if job not in theirs][0] == check["candidate_job"]  # noqa: RUF015
    assert [job in theirs for job in order] in ([True, False] * 2 + [False], [False, True] * 2 + [False])


def test_a_job_goes_only_to_a_worker_that_may_run_it(server, late):
    on_gpu, by_user = submit(server.client, late, device="gpu").id, submit(user := in_project(server), late).id
    assert claim(server, confined=False) is None
    assert claim(server, headers=member(server, "worker", "elsewhere").headers) is None
    assert claim(server, "a", headers=member(server, "worker", user.project).headers)["job"] == by_user
    assert claim(server, "b") is None
    assert claim(server, "c", device="cuda:1", confined=False)["job"] == on_gpu
    assert {"b": False, "c": True}.items() <= {each.name: each.busy for each in server.client.workers()}.items()
    user.jobs.cancel(by_user)
    server.client.jobs.cancel(on_gpu)


def test_a_workers_token_reaches_only_the_job_that_it_holds(server, late):
    holder, other = (member(server, "worker").headers for _ in range(2))
    submit(server.client, late, seed=6)
    job = claim(server, headers=holder)

    def fetch(what, headers):
        return server.http.get(f"/v1/workers/jobs/{job['job']}/{what}?attempt=1", headers=headers)

    assert fetch("checkpoint", holder).content == late.read_bytes()
    assert 512 * 784 < len(fetch("examples", holder).content) < 512 * 810  # of 2000: only what the probes may look at
    assert [fetch(what, other).status_code for what in ("checkpoint", "examples")] == [409, 409]
    assert report(server, job, headers=other, error=CRASH) == 409
    assert server.http.get(f"/v1/jobs/{job['job']}", headers=holder).status_code == 403
    assert report(server, job, headers=holder, error=CRASH) == 204
    assert fetch("checkpoint", holder).status_code == 409


def test_a_retried_check_is_one_check_and_cancelling_it_spares_jobs_that_others_want(server, early, late):
    client = in_project(server)
    wanted = submit(client, late)
    request = {
        "checkpoint": wanted.checkpoint,
        "baseline": client.checkpoints.upload(early).id,
        "dataset": "fashion-mnist",
        "examples": 16,
    }
    headers = client.headers | {"Idempotency-Key": "run 7"}
    first, second = (
        server.http.post("/v1/checks", content=json.dumps(request), headers=headers).json() for _ in range(2)
    )
    assert (first["id"], first["candidate_job"]) == (second["id"], wanted.id)
    assert client.checks.cancel(first["id"]).status == "cancelled"
    assert [job.status for job in client.jobs.list()] == ["cancelled", "queued"]


def submit_check(client, candidate, baseline, **options):
    sides = {"checkpoint": client.checkpoints.upload(candidate).id, "baseline": client.checkpoints.upload(baseline).id}
    request = {**sides, "dataset": "fashion-mnist", "examples": 16, "measures": "robust_loss", **options}
    return client.checks.submit(CheckRequest.parse(request)).id


def test_every_look_of_a_check_goes_to_the_kind_of_device_that_took_its_first_job(server, early, late, measurement):
    client = in_project(server)
    undecidable = {"looks": 2, "limits": {"robust_loss": measurement["robust_loss"]["value"]}}
    check = submit_check(client, late, early, policy=undecidable)
    for _ in range(4):
        job = claim(server, "gpu", device="cuda:0")
        assert claim(server, "cpu") is None
        report(server, job, measurement=measurement, provenance=ON_GPU)
        assert claim(server, "cpu") is None
    assert client.checks.get(check).result.looks == 2


@pytest.mark.parametrize("server", ["embedded"], indirect=True)
def test_the_early_look_ends_a_check_only_as_regressed_and_the_history_shows_both(server, early, late, measurement):
    client, asked = in_project(server), []
    client.baselines.set("main", early)
    request = {"checkpoint": client.checkpoints.upload(late).id, "baseline": "main", "dataset": "fashion-mnist"}
    request |= {"examples": 512, "measures": "worst_flatness"}
    whole = flatness.measure(late, TEST_DATA, device="cpu", precision="float32", examples=4).model_dump(mode="json")
    passing = client.checks.submit(CheckRequest.parse(request))
    assert (passing.status, passing.look) == ("queued", 0)
    while job := claim(server):
        asked.append(job["task"]["settings"]["examples"])
        report(server, job, measurement=measurement if asked[-1] == 64 else whole)
    found = client.checks.get(passing.id).result
    assert (asked, found.verdict, found.ended_early, found.looks) == ([64, 64, 512, 512], "passed", False, 1)
    errors = {"per_example": measurement["per_example"] | {"robust_error": [True] * 4}}
    failing = client.checks.submit(CheckRequest.parse(request | {"seed": 1, "policy": {"limits": {"robust_error": 0}}}))
    for _ in range(2):
        report(server, claim(server), measurement=measurement | errors)
    found = client.checks.get(failing.id).result
    assert (found.verdict, found.ended_early, claim(server)) == ("regressed", True, None)
    history = server.http.get("/v1/baselines/main/plot.svg", headers=client.headers).text
    assert all(words in history for words in ("passed", "regressed", "Worst-case flatness"))


def test_a_stored_baseline_serves_on_its_own_kind_of_device_until_no_such_worker_is_left(
    server, early, late, measurement
):
    client = in_project(server)
    stored = submit(client, early, measures="robust_loss").id
    report(server, claim(server, "cpu"), measurement=measurement)
    check, wanted = submit_check(client, late, early), submit(client, late, measures="robust_loss").id
    assert client.checks.get(check).baseline_job == stored
    assert claim(server, "gpu", device="cuda:0") is None
    forget_workers(server)
    for _ in range(2):
        job = eventually(lambda: claim(server, "gpu", device="cuda:0"))
        report(server, job, measurement=measurement, provenance=ON_GPU)
    found = client.checks.get(check).result
    assert found.candidate.provenance.device == found.baseline.provenance.device == ON_GPU["device"]
    assert client.checks.get(check).candidate_job == wanted
    assert [job.status for job in client.jobs.list()] == ["succeeded"] * 3


def test_a_job_is_free_for_any_device_once_its_worker_and_its_check_have_let_it_go(server, early, late):
    client = in_project(server)
    job, check = submit(client, late, measures="robust_loss").id, submit_check(client, late, early)
    report(server, claim(server, "gpu", device="cuda:0"))
    assert claim(server, "cpu") is None
    client.checks.cancel(check)
    held = claim(server, "cpu")
    assert held["job"] == job == submit(client, late, measures="robust_loss").id
    report(server, held)
    assert claim(server, "gpu", device="cuda:0")["job"] == job
    client.jobs.cancel(job)


def test_a_look_whose_sides_searched_in_two_precisions_is_taken_again_in_float32(server, early, late, measurement):
    client, asked = in_project(server), []
    check = submit_check(client, late, early)
    for used in ("bfloat16", "float32", "float32", "float32"):
        asked.append((job := claim(server))["task"]["settings"]["precision"])
        report(server, job, measurement=measurement, provenance={"search_precision": used})
    found = client.checks.get(check).result
    assert (asked, found.verdict, found.looks) == (["auto", "auto", "float32", "float32"], "passed", 1)


@pytest.mark.parametrize(
    ("ending", "status", "best", "chosen_on"),
    [
        ("measured", "succeeded", "close", "held_out"),
        ("cancelled", "cancelled", "lowest", "test"),
        ("deleted", "succeeded", "lowest", "test"),
    ],
)
def test_a_study_ends_with_held_out_examples_for_its_contenders(
    server, tmp_path, late, measurement, ending, status, best, chosen_on
):
    def finish(*losses):
        columns, mean = measurement["per_example"] | {"robust_loss": losses}, sum(losses) / 4
        found = {"per_example": columns, "robust_loss": {"value": mean, "low": 0, "high": 9}}
        assert report(server, claim(server), measurement=measurement | found) == 204
        states.append(client.studies.get(study))

    client, states = in_project(server), []
    study = client.studies.submit(StudyRequest(dataset="fashion-mnist", examples=16, open=True)).id
    for name, losses in {"lowest": (1, 2, 1, 2), "far": (5, 6, 5, 6), "close": (2, 1, 2, 2)}.items():
        client.studies.add(study, variant(late, tmp_path, name), name)
        finish(*losses)
    assert (claim(server), states[-1].result.best, states[-1].result.best_chosen_on) == (None, "lowest", "test")
    if ending == "deleted":
        client.checkpoints.delete(client.checkpoints.upload(tmp_path / "model.pt").id)
    states = [states[-1], client.studies.close(study)]
    if ending != "deleted":
        finish(3, 3, 3, 3)
        assert [each.status for each in states] == ["running"] * 3
        finish(2, 2, 2, 2) if ending == "measured" else client.studies.cancel(study)
        assert [each.progress.fraction for each in states] == sorted({each.progress.fraction for each in states})
    ended = client.studies.get(study)
    assert (ended.status, ended.checkpoints, claim(server)) == (status, 3, None)
    assert (ended.result.best, ended.result.best_chosen_on) == (best, chosen_on)


def test_another_engine_gets_no_job_and_its_result_is_not_stored(server, late, measurement):
    job = submit(server.client, late, seed=9).id
    refusal = server.http.post("/v1/workers/claim", json={"name": "older", "device": "cpu", "confined": True}).json()
    assert (refusal["code"], engine_revision() in refusal["detail"]) == ("engine_mismatch", True)
    for provenance in ({"engine": "0ddba11"}, ON_GPU):
        report(server, claim(server), measurement=measurement, provenance=provenance)
        assert server.client.jobs.get(job).status == "queued"
    assert [worker.name for worker in server.client.workers() if not worker.matches_server] == ["older"]
    claim(server, "older", headers=member(server, "worker", "elsewhere").headers)


def test_too_much_work_is_refused(server, late):
    client = in_project(server)
    with refused("job_too_large", "FLATNESS_MAX_WORK"):
        submit(client, late, examples=2000, preset="paper", sweeps=1000, average_radii="0.1,0.2")
    jobs = [submit(client, late, seed=seed) for seed in range(6)]
    with refused("queue_full"):
        submit(client, late, seed=6)
    client.jobs.cancel(jobs[0].id)
    assert submit(client, late, seed=6).status == "queued"


def test_a_study_that_fills_the_queue_keeps_no_check_out(server, tmp_path, early, late):
    client = in_project(server)
    entries = [
        {"checkpoint": client.checkpoints.upload(variant(late, tmp_path, n)).id, "name": str(n)} for n in range(8)
    ]
    study = client.studies.submit(StudyRequest.parse({"dataset": "fashion-mnist", "checkpoints": entries}))
    check = client.checks.get(submit_check(client, late, early))
    job = claim(server)
    assert (study.checkpoints, job["job"]) == (8, check.candidate_job)
    assert client.studies.get(study.id, result=False).result is None
    client.studies.cancel(study.id)
    assert Counter(job.status for job in client.jobs.list()) == {"cancelled": 8, "running": 1, "queued": 1}
    report(server, job, error=CRASH)


def test_cancelling_ones_own_job_spares_the_check_and_the_study_that_share_it(server, late, measurement):
    client, options = in_project(server), {"measures": "robust_loss", "examples": 16}
    job, check = submit(client, late, **options), submit_check(client, late, late)
    study = client.studies.submit(StudyRequest(dataset="fashion-mnist", open=True, **options)).id
    client.studies.add(study, late)
    assert client.jobs.cancel(job.id).status == "cancelled"
    report(server, held := claim(server), measurement=measurement)
    assert (client.checks.get(check).verdict, client.checks.get(check).candidate_job) == ("passed", held["job"])
    assert client.studies.close(study).status == "succeeded"


def test_adding_a_lost_entry_again_measures_it(server, late, measurement):
    client = in_project(server)
    study = client.studies.submit(StudyRequest(dataset="fashion-mnist", examples=16, open=True)).id
    client.studies.add(study, late)
    client.jobs.cancel(next(client.jobs.list()).id)
    assert client.studies.get(study).result.checkpoints[0].error.code == "cancelled"
    assert client.studies.add(study, late).checkpoints == 1
    report(server, claim(server), measurement=measurement)
    assert client.studies.get(study).result.checkpoints[0].test


def test_a_job_says_why_it_waits_and_an_admins_later_upload_frees_it(server, tmp_path, late):
    user, model = in_project(server), variant(late, tmp_path, "unconfined")
    admin, worker = member(server, "admin", user.project), member(server, "worker", user.project).headers
    forget_workers(server)
    job = submit(user, model).id
    assert claim(server, "bare", worker, confined=False) is None
    assert "an admin must upload" in user.jobs.get(job).waiting
    assert "GPU" in submit(user, model, device="gpu").waiting
    admin.checkpoints.upload(model)
    assert user.jobs.get(job).waiting is None
    assert claim(server, "bare", worker, confined=False)["job"] == job
    user.jobs.cancel(job)


def test_a_missing_or_damaged_file_takes_no_work_and_uploading_it_again_repairs_it(server, tmp_path, late):
    client, model = member(server), variant(late, tmp_path, "lost")
    np.savez(
        data := tmp_path / "data.npz",
        x=np.linspace(0, 1, 64, dtype=np.float32).reshape(16, 1, 2, 2),
        y=np.arange(16) % 10,
    )
    upload = partial(client.datasets.upload, "fashion-mnist", data)
    dataset, checkpoint = (
        server.data_dir / "files" / name for name in (upload().sha256, client.checkpoints.upload(model).id)
    )
    dataset.unlink()
    checkpoint.unlink()
    with refused("file_missing", "The dataset"):
        submit(client, model)
    assert (checkpoint.exists(), upload().needs_upload) == (True, False)
    submit(client, model)
    for file in (dataset, checkpoint):
        file.write_bytes(file.read_bytes()[:-1] + b"!")
    job = claim(server)
    assert server.http.get(f"/v1/workers/jobs/{job['job']}/examples?attempt=1").json()["code"] == "file_missing"
    report(server, job, error=CRASH | {"code": "file_missing"})
    assert client.checkpoints.get(checkpoint.name).needs_upload
    assert client.datasets.get("fashion-mnist").needs_upload
    client.checkpoints.delete(checkpoint.name)
    assert server.http.post("/v1/workers/files", json=[checkpoint.name, dataset.name]).json() == [checkpoint.name]


def test_two_servers_share_one_queue(server, late, measurement):
    with Cluster(database=server.database) as second:
        second.data_dir, second.broker = server.data_dir, server.broker
        job = submit(second.serve(workers=0).client, late, seed=8).id
        report(server, claim(server), measurement=measurement)
        assert second.client.jobs.wait(job).status == "succeeded"


@pytest.mark.parametrize("server", ["networked"], indirect=True)
@pytest.mark.slow
def test_a_frozen_writer_or_database_shows_in_readiness_and_the_writer_loses_its_turn(server):
    with closing(Database(server.database)) as database, pytest.raises(DBAPIError), database.write():  # noqa: PT012
        assert server.http.get("/readyz").json()["code"] == "database_unavailable"
        assert member(server).project  # a write, which waits until the silent one has lost its turn
    with server.parts["postgres"].frozen():
        assert server.http.get("/readyz", timeout=10).status_code == 503
    assert server.http.get("/readyz").is_success


@pytest.mark.parametrize("server", ["networked"], indirect=True)
def test_a_folder_is_neither_served_nor_backed_up_without_its_database(server, tmp_path):
    slip, files = ServerSettings(data_dir=server.data_dir), sorted(server.data_dir.glob("files/*"))
    for attempt in (lambda: Services(slip), lambda: back_up(slip, tmp_path / "backup")):
        with refused("folder_mismatch", "--database"):
            attempt()
    with refused("folder_mismatch", "--data-dir"):
        Services(ServerSettings(data_dir=tmp_path / "other", database=server.database))
    assert (sorted(server.data_dir.glob("files/*")), (tmp_path / "backup").exists()) == (files, False)
