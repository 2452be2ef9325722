"""The parts of `build`."""
