"""The Python client of a flatness server."""
