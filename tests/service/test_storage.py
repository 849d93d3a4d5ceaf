"""No slip loses a file, and nothing keeps space that it does not need. The server runs in this process."""

import os
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import numpy as np
import pytest
from starlette.testclient import TestClient

from app.api import create_api
from app.operations import backup
from app.services import Services
from app.storage import tables
from flatness.decisions.gate import local
from flatness.service.settings import ServerSettings
from tests.material import refused


@contextmanager
def served(folder, **settings):
    services = Services(ServerSettings(data_dir=folder, token="token", **{"disk_reserve_bytes": 0} | settings))
    with TestClient(create_api(services), headers={"Authorization": "Bearer token"}) as http:
        http.services, http.files = services, lambda: {file.name for file in folder.glob("files/*")}
        http.upload = lambda model: http.post("/v1/checkpoints", content=model.read_bytes()).json()["id"]
        yield http


@pytest.fixture
def http(tmp_path):
    with served(tmp_path / "data") as http:
        yield http


def test_a_baseline_moves_after_the_clock_has_stepped_back(http, monkeypatch, early, late):
    here = local.LocalBaselines()
    for model in (early, late):
        moved = http.put("/v1/baselines/main", json={"checkpoint": http.upload(model)}).json()["checkpoint"]
        here.set("main", [(model, model.name)])
        monkeypatch.setattr(tables, "time", SimpleNamespace(time_ns=lambda: time.time_ns() - 3600 * 10**9))
        monkeypatch.setattr(local, "datetime", SimpleNamespace(now=lambda zone: tables.now().replace(year=2020)))
    assert http.get("/v1/baselines/main").json()["checkpoint"] == here.get("main").checkpoint == moved


def test_a_database_removes_only_its_own_files_be_it_an_older_copy_or_adopted(tmp_path, early, late):
    folder = tmp_path / "data"
    with served(folder) as http:
        old = http.upload(early)
    copy = shutil.copy(folder / "flatness.sqlite", tmp_path)
    with served(folder) as http:
        new = http.upload(late)
    with served(folder, database=f"sqlite:///{copy}") as http:
        http.delete(f"/v1/checkpoints/{old}")
        assert http.files() == {new}
    with served(folder, database=f"sqlite:///{tmp_path}/new.sqlite", adopt=True) as http:
        http.post("/v1/cleanup", json={"older_than_days": 0})
        assert http.files() == {new}
    with refused("folder_mismatch", "--adopt"):
        Services(ServerSettings(data_dir=folder))


def test_unmarked_ones_pair_only_if_the_database_knows_most_of_the_folder(http, tmp_path, late):
    http.upload(late)
    backup.back_up(http.services.settings, copy := tmp_path / "copy")
    with refused("folder_mismatch", "--data-dir"):
        Services(ServerSettings(data_dir=tmp_path / "typo", database=f"sqlite:///{copy}/flatness.sqlite"))
    shutil.copy(late, copy / "files" / ("a" * 64))
    with refused("folder_mismatch", "--database"):
        Services(ServerSettings(data_dir=copy))


def test_a_delete_during_a_backup_harms_neither_and_the_backup_says_what_it_holds(http, monkeypatch, tmp_path, late):
    checkpoint, copy = http.upload(late), backup._copy_file
    monkeypatch.setattr(
        backup, "_copy_file", lambda *paths: http.delete(f"/v1/checkpoints/{checkpoint}").is_success and copy(*paths)
    )
    said = backup.back_up(http.services.settings, tmp_path / "backup")
    assert (said[:14], "1 files of" in said) == ("1 checkpoints,", True)
    assert (tmp_path / "backup" / "files" / checkpoint).read_bytes() == late.read_bytes()
    http.post("/v1/cleanup", json={"older_than_days": 9})
    assert http.files() == set()


def test_a_lost_file_is_named_and_the_rest_is_backed_up(http, tmp_path, early, late):
    kept, lost = http.upload(early), http.upload(late)
    http.services.files.path(lost).write_text("rot")
    with refused("file_missing", "The backup is written"):
        backup.back_up(http.services.settings, tmp_path / "backup")
    assert http.get(f"/v1/checkpoints/{lost}").json()["needs_upload"]
    backup.restore(ServerSettings(data_dir=tmp_path / "again"), tmp_path / "backup")
    assert [file.name for file in tmp_path.glob("again/files/*")] == [kept]


def test_replaced_datasets_killed_uploads_and_interrupted_backups_give_their_space_back(http, tmp_path):
    left = [tmp_path / "data" / "incoming" / "killed", tmp_path / f"{backup.DRAFTS}killed"]
    for folder in left:
        (folder / "part").mkdir(parents=True)
        os.utime(folder, (0, 0))
    with http.services.files.workspace() as busy:
        os.utime(busy, (0, 0))
        for shade in (100, 200):
            np.savez(tmp_path / "data.npz", x=np.full((4, 1, 2, 2), shade, np.uint8), y=[0, 1, 0, 1])
            stored = http.post("/v1/datasets?name=a&replace=true", content=(tmp_path / "data.npz").read_bytes())
        backup.back_up(http.services.settings, tmp_path / "backup")
        assert (http.files(), busy.exists(), any(map(os.path.exists, left))) == ({stored.json()["sha256"]}, True, False)


def test_uploads_leave_the_reserve_alone(tmp_path):
    with served(tmp_path / "data", disk_reserve_bytes=2**60) as http:
        assert http.post("/v1/checkpoints", content=b"PK").json()["code"] == "disk_full"
        assert http.get("/readyz").json()["code"] == "disk_full"
        assert http.get("/v1/jobs").is_success


@contextmanager
def mounted(folder, options):
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("this user cannot mount a small disk")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("way", ["delete", "cleanup"])
def test_a_full_disk_can_be_freed(tmp_path, early, late, way):
    with mounted(tmp_path / "disk", "size=24m") as disk, served(disk) as http:
        checkpoint = http.upload(late)
        http.services.files.sweep(http.services.database)
        with suppress(OSError), (disk / "another program's").open("wb") as file:
            file.write(bytes(24 * 2**20))
        assert http.post("/v1/checkpoints", content=early.read_bytes()).status_code == 507
        if way == "delete":
            assert http.delete(f"/v1/checkpoints/{checkpoint}").status_code == 204
        else:
            assert http.post("/v1/cleanup", json={"older_than_days": 0}).json()["checkpoints"] == 1
        assert http.files() == set()


def test_a_read_only_folder_is_named_as_the_fault(tmp_path):
    with mounted(tmp_path / "disk", "ro") as disk, refused("unusable_path", "data folder"):
        Services(ServerSettings(data_dir=disk))
