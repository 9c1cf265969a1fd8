"""Reference networks in Flax, one a file, for the demo, the tests and the benchmark.

Each has a `problem()` that returns `(loss, params, *args)`, so `Hessian(*problem())` is its
Hessian and `hvp spectrum models/NAME.py` its spectrum. The weights are random and seeded.
"""
