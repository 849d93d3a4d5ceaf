"""Labelled images: read from any supported file, stored in one form, sampled fairly. Nothing here imports torch."""
