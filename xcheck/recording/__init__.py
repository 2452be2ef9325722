"""Turns batches of frames into a stored experiment."""
