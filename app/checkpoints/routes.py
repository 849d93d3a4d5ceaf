from typing import Annotated

from fastapi import APIRouter, Query, Request

from app.access.roles import Reader, Writer
from app.http.parameters import PageQuery
from app.http.uploads import UPLOAD_BODY, receive
from app.services import Served
from flatness.schema.service import Checkpoint, Page

router = APIRouter(prefix="/v1/checkpoints", tags=["checkpoints"])


@router.post("", status_code=201, openapi_extra=UPLOAD_BODY)
async def upload_checkpoint(
    request: Request, caller: Writer, services: Served, name: Annotated[str | None, Query(max_length=200)] = None
) -> Checkpoint:
    """A TorchScript or `torch.export` file, as the form field `file` or as the raw body."""
    with services.files.workspace() as folder:
        upload = await receive(request, folder / "upload", services.files, services.settings.max_upload_bytes)
        return await services.checkpoints.lane.run(request, lambda _: services.checkpoints.add(upload, name, caller))


@router.get("")
def list_checkpoints(caller: Reader, paging: PageQuery, services: Served) -> Page[Checkpoint]:
    return services.checkpoints.list(caller.project, paging)


@router.get("/{checkpoint_id}")
def get_checkpoint(checkpoint_id: str, caller: Reader, services: Served) -> Checkpoint:
    """The id is the file's SHA-256, so a client can ask before it uploads."""
    return services.checkpoints.get(caller, checkpoint_id)


@router.delete("/{checkpoint_id}", status_code=204)
def delete_checkpoint(checkpoint_id: str, caller: Writer, services: Served) -> None:
    """Its results stay."""
    services.checkpoints.delete(caller.project, checkpoint_id)
