"""The queue: submitting jobs, leasing them to workers, and their results."""
