"""Benchmarks. Each module but `harness` and `synthetic` has a function `measure(folder)` that yields Figures."""
