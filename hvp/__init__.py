"""Hessian-vector products of neural networks, and the solvers that run on them."""

from hvp._caches import clear_caches
from hvp._operators.base import Operator
from hvp._operators.curvature import EmpiricalFisher, GaussNewton, Hessian
from hvp._operators.product import hvp
from hvp._operators.wrapped import as_operator
from hvp._results.status import ConvergenceWarning, Status
from hvp._solvers.cg import cg
from hvp._solvers.eigsh import eigsh
from hvp._solvers.lanczos import lanczos

__all__ = [
    "ConvergenceWarning",
    "EmpiricalFisher",
    "GaussNewton",
    "Hessian",
    "Operator",
    "Status",
    "as_operator",
    "cg",
    "clear_caches",
    "eigsh",
    "hvp",
    "lanczos",
]
