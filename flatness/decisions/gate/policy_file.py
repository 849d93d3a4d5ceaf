"""The policy in a project's pyproject.toml."""

import tomllib
from pathlib import Path

from flatness.errors import FlatnessError
from flatness.schema.checks import Policy


def read_policy(path: Path | None = None) -> Policy:
    """`[tool.flatness]` of `path`, or of the nearest pyproject.toml that has one, up to the repository's root."""
    if path is not None:
        policy = _policy_in(path)
        if policy is None:
            raise FlatnessError("invalid_policy", f"{path} has no [tool.flatness] table. Put the policy under one.")
        return policy
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (folder / "pyproject.toml").is_file() and (policy := _policy_in(folder / "pyproject.toml")):
            return policy
        if (folder / ".git").exists():
            break
    return Policy()


def _policy_in(path: Path) -> Policy | None:
    try:
        table = tomllib.loads(path.read_text("utf-8-sig")).get("tool", {}).get("flatness")
        return None if table is None else Policy.parse(table)
    except (ValueError, AttributeError, RecursionError, FlatnessError) as error:
        reason = error.detail if isinstance(error, FlatnessError) else f"{error}. It must be TOML, in UTF-8."
        raise FlatnessError("invalid_policy", f"The policy in {path} cannot be read. {reason}") from None
