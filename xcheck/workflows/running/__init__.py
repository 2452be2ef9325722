"""The parts of `run` alone."""
