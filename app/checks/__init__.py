"""The CI gate and its named baselines."""
