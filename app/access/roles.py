"""The caller of a route, as a dependency that refuses the wrong role."""

from collections.abc import Awaitable, Callable
from typing import Annotated

from fastapi import Depends, Request, Security
from fastapi.security import HTTPBearer

from app.access.tokens import Caller
from flatness.errors import FlatnessError
from flatness.schema.service import Role

# The guard has checked the token by now. This only tells the OpenAPI page to ask for one.
_bearer = HTTPBearer(auto_error=False)


def _one_of(*roles: Role) -> Callable[..., Awaitable[Caller]]:
    async def caller(request: Request, _: Annotated[object, Security(_bearer)]) -> Caller:
        found: Caller = request.state.caller
        if found.role not in ("admin", *roles):
            needed = " or ".join(("admin", *roles))
            raise FlatnessError("forbidden", f"This needs the role {needed}, and the token's is {found.role}.", 403)
        return found

    return caller


Admin = Annotated[Caller, Depends(_one_of())]
Writer = Annotated[Caller, Depends(_one_of("user"))]
Reader = Annotated[Caller, Depends(_one_of("user", "read_only"))]
WorkerCaller = Annotated[Caller, Depends(_one_of("worker"))]
