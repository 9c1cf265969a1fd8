"""Measurements of hvp beside PyTorch and stock JAX. `python -m benchmarks` makes them."""
