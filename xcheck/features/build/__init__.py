"""`build` and `discover`."""
