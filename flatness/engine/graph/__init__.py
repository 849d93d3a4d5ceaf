"""A model as a graph of ATen operators, rewritten to run fast. Nothing here knows about attacks or flatness."""
