"""Robustness and flatness of image classifiers."""

__version__ = "0.1.0"
