"""Robust loss and flatness, with their intervals."""
