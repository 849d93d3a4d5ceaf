"""The CI gate: compare two measurements example by example, and report. Nothing here imports torch."""
