"""Studies of many checkpoints: what to measure, and what follows from it. Nothing here imports torch."""
