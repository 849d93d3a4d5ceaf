import re
import subprocess
import sys
import zipfile
from functools import partial

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from app.operations.backup import back_up, restore
from app.storage.database import Database
from app.storage.tables import Row
from benchmarks.cluster import TOKEN, Cluster, free_port
from flatness.service.settings import ServerSettings
from tests.material import TEST_DATA, TRAIN_DATA, refused
from tests.service.conftest import cluster_of, member, run_flatness, stocked, submit


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ('{"checkpoint": "ID", "dataset": "Fashion_MNIST", "epsilon": 8}', 422, "did you mean 8/255"),
        ('{"checkpoint": "ID", "dataset": "fashion-mnist", "exampels": 8}', 422, "Did you mean 'examples'"),
        ('{"checkpoint": "ID", "dataset": "fashion-mnist", "examples": 2001}', 422, "2000"),
        ('{"checkpoint": "ID", "dataset": "fasion-mnist"}', 404, "Did you mean 'fashion-mnist'"),
        ('{"checkpoint": "ID", "dataset": "fashion-mnist", "epsilon": NaN}', 422, "epsilon"),
        ('{"dataset": "fashion-mnist"}', 422, "checkpoint: It is required"),
        ("{'checkpoint': 1}", 422, "not JSON"),
        ("[" * 100_000, 413, "nested"),
        ('{"dataset": "' + "[" * 100 + '\\"\\ud800"}', 422, "dataset"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_request_gets_a_problem_that_names_its_cause(server, late, body, status, words):
    response = server.http.post("/v1/jobs", content=body.replace("ID", server.client.checkpoints.upload(late).id))
    assert (response.status_code, response.json()["status"]) == (status, status)
    assert response.headers["content-type"] == "application/problem+json"
    assert words in response.json()["detail"]


def test_listings_page_from_the_newest_and_deleting_frees_the_files(server, early, late):
    client = member(server)
    client.datasets.upload("only-here", TRAIN_DATA)
    jobs = [submit(client, early, dataset="only-here", seed=seed).id for seed in range(5)]
    assert [job.id for job in client.jobs.list(limit="2")] == jobs[::-1]
    stored = server.data_dir / "files" / client.datasets.get("only-here").sha256
    checkpoint = client.checkpoints.upload(early).id
    for delete in (partial(client.jobs.delete, jobs[0]), partial(client.checkpoints.delete, checkpoint)):
        with refused("in_use"):
            delete()
    client.datasets.delete("only-here")
    assert stored.exists()  # for the jobs that were accepted on it
    for job in jobs:
        client.jobs.delete(client.jobs.cancel(job).id)
    client.checkpoints.delete(checkpoint)
    assert (list(client.jobs.list()), stored.exists()) == ([], False)


def test_a_datasets_name_keeps_its_images_unless_they_are_replaced_on_purpose(server):
    datasets = member(server).datasets
    assert datasets.upload("Mine", TEST_DATA) == datasets.upload("mine", TEST_DATA)
    with refused("dataset_exists", "replace"):
        datasets.upload("mine", TRAIN_DATA)
    assert datasets.upload("mine", TRAIN_DATA, replace=True).examples == 1000


def test_cleaning_up_spares_baselines_and_what_is_recent(server, early, late):
    client = member(server)
    client.baselines.set("main", early)
    client.baselines.set("main", early, {"moved": True})
    unused = client.checkpoints.upload(late).id
    assert server.client.clean_up(1).checkpoints == 0
    assert server.client.clean_up(0, dry_run=True).checkpoints == server.client.clean_up(0).checkpoints > 0
    (kept,) = client.checkpoints.list()
    assert kept.id != unused
    assert (server.data_dir / "files" / kept.id).exists()


def test_an_upload_without_a_length_stops_at_the_limit_and_leaves_nothing(server):
    response = server.http.post("/v1/checkpoints", content=(b"x" * 100_000 for _ in range(45)))
    assert response.json()["code"] == "upload_too_large"
    assert "`file`" in server.http.post("/v1/checkpoints", files={"model": b"x"}).json()["detail"]
    assert list((server.data_dir / "incoming").iterdir()) == []


def test_an_archive_that_claims_to_be_huge_is_refused_unopened(server, tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb", "w") as archive:
        archive.writestr("x.npy", b"0")
        archive.infolist()[0].file_size = 2**40
    for path in ("checkpoints", "datasets?name=bomb"):
        assert (
            server.http.post(f"/v1/{path}", content=(tmp_path / "bomb").read_bytes()).json()["code"]
            == "archive_too_large"
        )


def test_the_migrations_make_the_tables_that_the_code_expects(server):
    database = Database(server.database or f"sqlite:///{server.data_dir}/flatness.sqlite")
    with database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Row.metadata) == []
    database.engine.dispose()


def test_the_openapi_page_needs_no_other_host(server):
    sources = re.findall(r'(?:src|href)="([^"]+)"', server.http.get("/docs").text)
    assert len(sources) > 1
    assert all(source.startswith("/") and server.http.get(source).is_success for source in sources)


@pytest.mark.slow
def test_schemathesis_finds_no_failure_and_no_departure_from_the_schema(tmp_path, late):
    with Cluster().serve(workers=0, environment={"HF_HUB_OFFLINE": "1"}) as cluster:
        cluster.client.jobs.cancel(submit(stocked(cluster).client, late).id)
        (tmp_path / "schemathesis.toml").write_text('[parameters]\n"query.wait" = 0\n')
        checks = "not_a_server_error,ignored_auth,status_code_conformance,content_type_conformance"
        checks += ",response_schema_conformance"
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{cluster.url}/openapi.json", f"--checks={checks}"]
        options = [
            f"--header=Authorization: Bearer {TOKEN}",
            "--seed=0",
            "--max-examples=5",
            "--phases=examples,fuzzing",
        ]
        done = subprocess.run([*command, *options], capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stdout[-6000:]
        assert int(re.search(r"(\d+) generated", done.stdout)[1]) > 100


@pytest.mark.slow
def test_a_built_in_dataset_is_fetched_once_and_an_absent_hub_is_named(service, hub, late):
    absent = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    client = member(service)
    submit(client, late, dataset="FashionMNIST", measures="robust_loss", epsilon=0)
    assert client.datasets.get("fashion-mnist").examples == 30
    with refused("hub_unreachable", "flatness datasets upload cifar10"):
        submit(client, late, dataset="CIFAR-10")
    with Cluster() as cluster:
        local = partial(run_flatness, "measure", late, "--measures=robust_loss", "--examples=8", "--dataset")
        assert "ε = 0.1" in local("fashion-mnist", env=cluster.environment() | hub).stdout
        assert "flatness datasets fill mnist FILE" in local("mnist", env=cluster.environment() | absent).stderr
        run_flatness("datasets", "fill", "mnist", TEST_DATA, env=cluster.environment())
        assert "ε = 0.3" in local("mnist", env=cluster.environment() | absent).stdout


def test_a_backup_of_a_running_server_restores_whole_into_postgresql(service, tmp_path, late):
    job = service.client.jobs.wait(submit(service.client, late, seed=21, epsilon=0.02).id)
    service.client.baselines.set("kept", late)
    user, second = member(service, project="default"), tmp_path / "second"
    assert run_flatness("backup", tmp_path / "backup", "--data-dir", service.data_dir).returncode == 0
    with cluster_of("networked") as cluster:
        environment = cluster.environment(data_dir=cluster.data_dir)
        assert run_flatness("restore", tmp_path / "backup", env=environment).returncode == 0
        settings = ServerSettings(data_dir=cluster.data_dir, database=cluster.database)
        with refused("target_not_empty"):
            restore(settings, tmp_path / "backup")
        client = cluster.serve(workers=0).client
        assert client.jobs.get(job.id) == job.model_copy(update={"url": f"{cluster.url}/jobs/{job.id}"})
        assert client.jobs.measurement(job.id) == service.client.jobs.measurement(job.id)
        assert client.baselines.get("kept").checkpoint == job.checkpoint
        assert cluster.http.get("/v1/jobs", headers=user.headers).is_success
        back_up(settings, second)
    assert (second / "files" / job.checkpoint).read_bytes() == late.read_bytes()
    (second / "files" / job.checkpoint).write_bytes(b"rot")
    with refused("damaged_backup"):
        restore(ServerSettings(data_dir=tmp_path / "third"), second)
