"""Benchmarks. Each is a module with a function `measure(folder)` that yields Figures."""
