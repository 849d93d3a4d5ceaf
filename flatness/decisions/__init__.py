"""What follows from results: the verdict of a check, and the summary of a study."""
