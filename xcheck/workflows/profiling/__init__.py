"""Recording per-op timings, for `run --profile`."""
