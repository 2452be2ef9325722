"""Runs a user's script and captures the PyTorch models that it calls, for `discover`, the stages and the runtime.

A worker loads these, so they import only the standard library, numpy and torch, and work on Python 3.9.
"""
