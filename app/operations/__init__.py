"""Health, metrics, cleaning up and backups."""
