"""What each release stored still opens. record.py writes a release's archive."""

import json
import shutil
import sqlite3
import tarfile
from contextlib import closing
from hashlib import sha256
from pathlib import Path
from unittest.mock import Mock

import pytest

import flatness
from app.operations.backup import _copy, _database_in, back_up, restore
from app.services import Services
from app.storage.database import Database
from app.storage.files import Files
from app.storage.queries import repeated
from app.storage.tables import CheckRow, TokenRow
from app.studies.reports import Reading
from benchmarks.cluster import Cluster
from flatness.inputs.datasets import stored
from flatness.revision import engine_revision
from flatness.schema.service import CheckRequest
from flatness.service.settings import ServerSettings
from tests.material import SHARED, refused
from tests.service.conftest import cluster_of

OWN = [pytest.param(path, id=path.name) for path in sorted(Path(__file__).parent.glob("*.tar.gz"))]
REAL = pytest.param(SHARED / "released" / "f875df7.tar.gz", id="shared", marks=pytest.mark.shared)


@pytest.fixture(scope="module", params=[*OWN, REAL])
def release(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(request.param) as archive:
        archive.extractall(folder, filter="data")
    return folder


def answers_of(release):
    return json.loads((release / "answers.json").read_text())


def without_additions(new, old):
    """`new`, with only the fields that `old` has."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {name: without_additions(value, old[name]) for name, value in new.items() if name in old}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return [*map(without_additions, new, old)]
    return new


def engines_in(answer):
    if isinstance(answer, dict) and "provenance" in answer:
        return {answer["provenance"]["engine"]}
    parts = answer.values() if isinstance(answer, dict) else answer if isinstance(answer, list) else ()
    return set().union(*map(engines_in, parts))


def test_a_server_gives_the_old_answers_and_finishes_the_old_work_with_the_new_engine(release):
    answers, listed = answers_of(release), release / "unfinished.json"
    with Cluster(lease_seconds=2) as cluster:
        shutil.copytree(release / "server", cluster.data_dir)
        http = cluster.serve().http
        for path, old in answers.items():
            assert without_additions(http.get(path).json(), old) == old, path
            if old.get("status") == "succeeded":
                assert http.get(path.removeprefix("/v1")).is_success, f"the page of {path}"

        job = next(old for old in answers.values() if old.get("kind") == "measure" and old["result"])
        request = job["settings"] | {"checkpoint": job["checkpoint"], "dataset": job["dataset"]}
        again = http.post("/v1/jobs", json=request).headers["Location"]
        for path in (*(json.loads(listed.read_text()) if listed.exists() else ()), again):
            work = http.get(path, params={"wait": 60}).json()
            assert (work["status"], engines_in(work)) == ("succeeded", {engine_revision()}), path
        assert work["result"]["clean_loss"]["value"] == pytest.approx(job["result"]["clean_loss"]["value"], rel=1e-3)


def test_a_data_folder_restores_as_a_backup(release):
    restore(ServerSettings(), release / "server")
    services = Services(ServerSettings())
    path, old = next(each for each in answers_of(release).items() if each[0].startswith("/v1/jobs/"))
    restored = services.jobs.get("default", old["id"]).model_dump(mode="json")
    services.close()
    assert without_additions(restored, old) == old, path


def test_a_backup_before_the_upgrade_leaves_the_database_and_the_copy_as_the_release_wrote_them(release, tmp_path):
    def contents(folder):
        with closing(sqlite3.connect(folder / "flatness.sqlite")) as database:
            return sorted(database.iterdump())

    folder = shutil.copytree(release / "server", tmp_path / "server")
    before = contents(folder)
    back_up(ServerSettings(data_dir=folder), tmp_path / "backup")
    assert contents(folder) == contents(tmp_path / "backup") == before


def test_a_later_releases_database_is_refused_with_the_reason(release, tmp_path):
    folder = shutil.copytree(release / "server", tmp_path / "server")
    with closing(sqlite3.connect(folder / "flatness.sqlite")) as database, database:
        database.execute("UPDATE alembic_version SET version_num = '9999'")
    with refused("invalid_setting", "later release"):
        Database(ServerSettings(data_dir=folder).database_url).migrate()


def test_an_unfinished_study_keeps_the_results_whose_dataset_is_gone(release, tmp_path):
    if not (listed := release / "unfinished.json").exists():
        pytest.skip("this archive has no unfinished work")
    folder = shutil.copytree(release / "server", tmp_path / "server")
    with closing(sqlite3.connect(folder / "flatness.sqlite")) as database, database:
        database.execute("UPDATE jobs SET dataset_sha256 = 'replaced' WHERE status = 'succeeded'")
    study = next(path for path in json.loads(listed.read_text()) if "studies" in path).rpartition("/")[2]
    with closing(Services(ServerSettings(data_dir=folder))) as services:
        result = Reading.of("default", services.studies.standing("default", study))(services.database)
        assert any(each.test for each in result.checkpoints)


def test_an_option_that_a_release_adds_does_not_change_an_idempotency_key():
    class Later(CheckRequest):
        added: int = 0

    asked, session = {"checkpoint": "0" * 64, "dataset": "noise", "baseline": "main"}, Mock()
    requests = CheckRequest.parse(asked), Later.parse(asked), Later.parse(asked | {"added": 1})
    first, retried, other = (repeated(session, CheckRow, "default", "run 7", request)[1] for request in requests)
    assert first == retried != other


def test_a_local_baseline_serves_a_check(release, monkeypatch):
    monkeypatch.setenv("FLATNESS_BASELINE_DIR", str(release / "local-baselines"))
    (model,) = (release / "local-baselines" / "checkpoints").iterdir()
    split = stored.load(release / "server" / "files" / answers_of(release)["/v1/datasets"]["items"][0]["sha256"])
    options = {"examples": 8, "epsilon": 0.01, "measures": "robust_loss"}
    found = flatness.check(model, (split.read().images, split.labels), baseline="main", **options)
    assert (found.verdict, found.baseline.provenance.model_sha256) == ("passed", model.name)


@pytest.mark.parametrize("release", OWN, indirect=True)
@pytest.mark.parametrize("kind", ["embedded", "networked"])
def test_a_releases_database_migrates_with_its_tokens(release, kind):
    folder = release / "server"
    with cluster_of(kind) as cluster:
        url = ServerSettings(data_dir=cluster.data_dir, database=cluster.database).database_url
        (files := Files(cluster.data_dir)).prepare()
        with closing(_database_in(folder)) as old, closing(Database(url)) as new:
            _copy(old, Files(folder), new, files)
            with new.write() as session:
                token = {"name": "old", "role": "read_only", "project": "default", "sha256": sha256(b"old").hexdigest()}
                session.add(TokenRow(**token))
            assert new.revision() == "0001"
        with refused("folder_mismatch"):
            Services(ServerSettings(data_dir=cluster.data_dir, database=f"sqlite:///{cluster.folder}/other"))
        http = cluster.serve(workers=0).http
        for path, old in answers_of(release).items():
            if path != "/v1/tokens":
                assert without_additions(http.get(path, headers={"Authorization": "Bearer old"}).json(), old) == old, (
                    path
                )
