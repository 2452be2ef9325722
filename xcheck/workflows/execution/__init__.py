"""Running a model on frames: now, or again from its record."""
