"""Streaming parsers that data sets, runtimes and importers share."""
