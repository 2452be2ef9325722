"""`run` and `record`."""
