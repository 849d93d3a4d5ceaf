"""Plots of every kind of result, on matplotlib."""
