"""`compare` and `calibrate`."""
