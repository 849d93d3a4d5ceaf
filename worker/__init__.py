"""The Celery worker: it claims a job and runs it in a confined child process."""
