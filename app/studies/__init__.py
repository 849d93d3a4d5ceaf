"""Many checkpoints, measured alike."""
