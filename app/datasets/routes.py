from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request

from app.access.roles import Reader, Writer
from app.http.parameters import PageQuery
from app.http.uploads import UPLOAD_BODY, receive
from app.services import Served
from flatness.schema.datasets import Decoding
from flatness.schema.service import Dataset, DatasetUpload, Page
from flatness.schema.settings import SplitName

router = APIRouter(prefix="/v1/datasets", tags=["datasets"])


@router.post("", status_code=201, openapi_extra=UPLOAD_BODY)
async def upload_dataset(
    request: Request, caller: Writer, query: Annotated[DatasetUpload, Query()], services: Served
) -> Dataset:
    """An `.npz` file, a Parquet file, or a ZIP or tar of class folders, as the form field `file` or the raw body."""
    with services.files.workspace() as folder:
        upload = await receive(request, folder / "upload", services.files, services.settings.max_upload_bytes)
        add = partial(services.datasets.add, caller.project, query.name, upload.path, Decoding.of(query))
        return await services.datasets.lane.run(request, partial(add, replace=query.replace))


@router.get("")
def list_datasets(caller: Reader, paging: PageQuery, services: Served) -> Page[Dataset]:
    return services.datasets.list(caller.project, paging)


@router.get("/{name}")
def get_dataset(name: str, caller: Reader, services: Served, split: SplitName = "test") -> Dataset:
    return services.datasets.get(caller.project, name, split)


@router.delete("/{name}", status_code=204)
def delete_dataset(name: str, caller: Writer, services: Served, split: SplitName = "test") -> None:
    """Work that has been accepted still runs on it, and results stay."""
    services.datasets.delete(caller.project, name, split)
