"""URLs that hold a password."""

from urllib.parse import quote, unquote_to_bytes


def with_quoted_password(url: str) -> str:
    """`url` with its user and password percent-encoded, whether or not they were. They end at its last `@`.

    Parsers take an unquoted `/`, `#` or `?` for the password's end, and then show the rest in their errors.
    """
    scheme, separator, rest = url.partition("://")
    credentials, at, address = rest.rpartition("@")
    if not at or rest.startswith("/"):  # a file's path
        return url
    quoted = ":".join(quote(unquote_to_bytes(part), safe="") for part in credentials.split(":", 1))
    return f"{scheme}{separator}{quoted}@{address}"
