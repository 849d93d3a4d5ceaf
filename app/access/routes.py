from fastapi import APIRouter

from app.access.roles import Admin
from app.http.parameters import PageQuery
from app.services import Served
from flatness.schema.service import NewToken, Page, Token, TokenRequest

router = APIRouter(prefix="/v1/tokens", tags=["tokens"])


@router.post("", status_code=201)
def create_token(request: TokenRequest, caller: Admin, services: Served) -> NewToken:
    return services.tokens.create(request, caller)


@router.get("")
def list_tokens(_: Admin, paging: PageQuery, services: Served) -> Page[Token]:
    return services.tokens.list(paging)


@router.delete("/{token_id}", status_code=204)
def revoke_token(token_id: str, _: Admin, services: Served) -> None:
    services.tokens.revoke(token_id)
