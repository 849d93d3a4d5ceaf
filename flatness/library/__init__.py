"""The jobs as functions that need no server. docs/library.md has examples."""
