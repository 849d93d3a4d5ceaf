"""A whole job: load and probe the model, take the measures that were asked for, and account for the work."""
