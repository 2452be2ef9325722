"""The parts of `compare` and `calibrate`."""
