"""Embeddings: directions, lengths and neighbors."""
