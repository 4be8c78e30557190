"""Hubs, nodes and load generators for tests and benchmarks."""
