"""Hessian-vector products of neural networks, and the solvers that run on them."""

from hvp._caches import clear_caches
from hvp._operators.base import Operator
from hvp._operators.wrapped import as_operator

__all__ = [
    "Operator",
    "as_operator",
    "clear_caches",
]
