"""Files as people bring them: datasets, checkpoint formats and archives. Nothing here runs a model."""
