"""Segmentations: class maps and their areas."""
