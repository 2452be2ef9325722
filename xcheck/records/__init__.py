"""Typed, immutable data that the other layers exchange."""
