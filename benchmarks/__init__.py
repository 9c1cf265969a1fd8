"""Measurements of hvp beside its peers. `python -m benchmarks` runs them and prints the tables."""
