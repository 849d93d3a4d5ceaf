"""The server: it owns the database and the files, and never loads a model."""
