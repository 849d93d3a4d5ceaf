"""What the server, the worker and the commands that start them have in common."""
