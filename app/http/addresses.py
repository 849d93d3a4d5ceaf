"""What an answer is called: its path, under the prefix that a proxy names in X-Forwarded-Prefix, and as a file."""

import re
from urllib.parse import quote

from starlette.requests import Request


def mount_under_prefix(request: Request) -> None:
    prefix, scope = request.headers.get("x-forwarded-prefix", "").rstrip("/"), request.scope
    if re.fullmatch(r"(/[A-Za-z0-9_~-][A-Za-z0-9_.~-]*)+", prefix):
        scope["root_path"], scope["path"] = prefix, prefix + scope["path"]


def prefix_of(request: Request) -> str:
    prefix: str = request.scope.get("root_path", "")
    return prefix


def path_of(request: Request) -> str:
    """Without the prefix."""
    path: str = request.scope["path"]
    return path.removeprefix(prefix_of(request))


def saved_as(title: str, suffix: str) -> dict[str, str]:
    stem = re.sub(r"\W+", "-", title).strip("-")[:80] or "flatness"
    return {"Content-Disposition": f"inline; filename*=UTF-8''{quote(stem)}.{suffix}"}
