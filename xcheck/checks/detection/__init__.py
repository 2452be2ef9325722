"""Detectors: reading, matching and decoding boxes."""
