"""Run a classifier under any weights, fast. The measures see only `Runner` and `Passes`."""
