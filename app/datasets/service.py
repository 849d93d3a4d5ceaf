"""A project's datasets, each split under a name. A built-in one is fetched when a job first asks for it."""

import threading
from collections.abc import Sequence
from pathlib import Path

from sqlalchemy import select
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from app.http.lanes import Lane
from app.storage.database import Database
from app.storage.files import Files, synced
from app.storage.queries import Paging, of_project, page_of
from app.storage.tables import DatasetRow, now
from flatness.errors import FlatnessError, disk_full, nearest
from flatness.inputs.archives import file_sha256
from flatness.inputs.datasets.stored import come_from_one_file
from flatness.schema.datasets import BUILT_IN, Decoding, dataset_name
from flatness.schema.service import Dataset, Page
from flatness.service.decoder import decode


class Datasets:
    def __init__(self, database: Database, files: Files) -> None:
        self._database, self._files = database, files
        self.lane = Lane(2)

    def add(
        self,
        project: str,
        typed: str,
        file: Path,
        decoding: Decoding,
        unwanted: threading.Event,
        *,
        replace: bool = False,
    ) -> Dataset:
        key = dataset_name(typed)
        name = key if key in BUILT_IN else typed.strip()
        with self._files.workspace() as folder:
            decoded, contents = decode(file, decoding, folder, unwanted)
            if not self._files.has_room():
                raise disk_full()
            sha256 = file_sha256(synced(decoded))
            # An earlier version stored other bytes for the same file, and uploading that again is no conflict.
            replace = replace or any(
                (old := self._files.path(each.sha256)).exists() and come_from_one_file(old, decoded)
                for each in self.splits(project, key)
                if each.split == decoding.split and each.sha256 != sha256
            )
            with self._database.write() as session:
                row = session.scalar(of_project(DatasetRow, project, key=key, split=decoding.split))
                if row is None:
                    session.add(row := DatasetRow(project=project, key=key, name=name, split=decoding.split))
                elif row.sha256 != sha256 and not replace and self._files.has(row.sha256):
                    raise FlatnessError(
                        "dataset_exists",
                        f"The split '{decoding.split}' of '{name}' already holds other images. Choose another name, or "
                        "replace it with `replace=true` (--replace).",
                        409,
                    )
                if row.sha256 != sha256:
                    row.sha256, row.contents, row.created = sha256, contents.model_dump(), now()
                self._files.keep(session, decoded, sha256)
        if replace:
            self._files.sweep(self._database)
        return self._shown(row)

    def splits(self, project: str, typed: str) -> Sequence[Dataset]:
        with self._database.read() as session:
            return [
                self._shown(row) for row in session.scalars(of_project(DatasetRow, project, key=dataset_name(typed)))
            ]

    def get(self, project: str, typed: str, split: str) -> Dataset:
        splits = {dataset.split: dataset for dataset in self.splits(project, typed)}
        if split in splits:
            return splits[split]
        if splits:
            raise FlatnessError("unknown_split", f"'{typed}' has no split '{split}'. {nearest(split, splits)}", 404)
        with self._database.read() as session:
            known = {*session.scalars(select(DatasetRow.name).filter_by(project=project)), *BUILT_IN}
        hint = "" if dataset_name(typed) in BUILT_IN else nearest(typed, known) + " "
        raise FlatnessError(
            "unknown_dataset", f"No dataset {typed[:100]!r} is stored. {hint}Upload one with POST /v1/datasets.", 404
        )

    async def fetch(self, request: Request, typed: str | None, split: str) -> None:
        """Download a built-in split that the caller's project lacks."""
        project, name = request.state.caller.project, dataset_name(typed or "")

        def is_missing() -> bool:
            return all(each.split != split for each in self.splits(project, name))

        def work(_: threading.Event) -> None:
            from flatness.inputs.datasets.hub import download  # huggingface_hub is slow to import

            with self._files.workspace() as folder:
                if is_missing():  # it is stored even if the caller goes, who may only have timed out
                    self.add(
                        project, name, download(name, split, folder).resolve(), Decoding(split=split), threading.Event()
                    )

        if name in BUILT_IN and await run_in_threadpool(is_missing):
            await self.lane.run(request, work)

    def list(self, project: str, paging: Paging) -> Page[Dataset]:
        with self._database.read() as session:
            return page_of(session, of_project(DatasetRow, project), paging, self._shown)

    def delete(self, project: str, typed: str, split: str) -> None:
        dataset = self.get(project, typed, split)
        with self._database.write() as session:
            for row in session.scalars(of_project(DatasetRow, project, name=dataset.name, split=split)):
                session.delete(row)
        self._files.sweep(self._database)

    def _shown(self, row: DatasetRow) -> Dataset:
        fields = {name: getattr(row, name) for name in ("name", "split", "sha256", "created")}
        return Dataset(**fields, **row.contents, needs_upload=not self._files.has(row.sha256))
