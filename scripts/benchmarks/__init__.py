"""Benchmarks. Each module but `harness` has a function `measure(folder)` that yields Figures."""
