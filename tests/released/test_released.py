"""What each release stored still opens. record.py writes a release's archive."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

import flatness
from app.operations.backup import restore
from app.services import Services
from benchmarks.cluster import Cluster
from flatness.inputs.datasets.split import Split
from flatness.revision import engine_revision
from flatness.service.settings import ServerSettings
from tests.material import SHARED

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


def test_a_local_baseline_serves_a_check(release, monkeypatch):
    monkeypatch.setenv("FLATNESS_BASELINE_DIR", str(release / "local-baselines"))
    (model,) = (release / "local-baselines" / "checkpoints").iterdir()
    split = Split.load(release / "server" / "files" / answers_of(release)["/v1/datasets"]["items"][0]["sha256"])
    options = {"examples": 8, "epsilon": 0.01, "measures": "robust_loss"}
    found = flatness.check(model, (split.images[:], split.labels), baseline="main", **options)
    assert (found.verdict, found.baseline.provenance.model_sha256) == ("passed", model.name)
