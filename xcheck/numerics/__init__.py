"""Arithmetic on arrays that knows nothing of experiments: distances, precision and statistics."""
