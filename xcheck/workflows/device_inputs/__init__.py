"""The parts of `inputs`."""
