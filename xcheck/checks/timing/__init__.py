"""Per-op timings: statistics, pairing, noise and gates."""
