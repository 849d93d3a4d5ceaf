"""Requests and results as pydantic models. Nothing here imports torch or numpy."""
