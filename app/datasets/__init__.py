"""Uploaded and built-in datasets."""
