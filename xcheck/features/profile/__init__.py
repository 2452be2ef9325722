"""`profile`, and the timings of `run --profile`."""
