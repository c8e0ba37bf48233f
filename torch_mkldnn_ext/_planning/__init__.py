"""Layers and their plans, for `tune`, the tests and the benchmarks. Training does not use this package."""
