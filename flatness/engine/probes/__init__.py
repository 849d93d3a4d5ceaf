"""Quick tests of a loaded model, each against a way in which a figure could look right and be wrong."""
