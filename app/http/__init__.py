"""What every endpoint shares: the guard, errors, uploads and long polling."""
