"""The parts of `layers`."""
