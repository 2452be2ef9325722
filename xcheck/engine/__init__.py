"""Runs a model, now or again from its record."""
