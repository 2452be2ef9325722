"""Finds the first op that is wrong, by running the reference's ops on the port's tensors. Start at search.py."""
