"""One importer per tool that writes per-op timings."""
