"""From batches of frames to a stored experiment, for `run`, `import` and the recorder."""
