"""`diagonal`: the entries Aᵢᵢ, each with an error bar."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from hvp._caches import jit
from hvp._estimators import probing
from hvp._params.forms import ArrayForm
from hvp._results.base import Result
from hvp._results.status import Status, warn
from hvp._solvers import arguments, derivatives
from hvp._solvers.driver import progress_bar, run


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class DiagonalResult(Result):
    """`value` and `stderr`, both of shape `(n,)`. `A.unflatten` turns either into a tree."""

    _kind = "diagonal"

    value: jax.Array
    stderr: jax.Array


def diagonal(
    A: Any, *, max_products: int | None = None, key: Any = None, progress: bool | None = None
) -> DiagonalResult:
    """Estimate diag(A) without bias, as diag(A − R) + the mean of z ∘ Rz over random signs z.

    R = (I − P)A(I − P) is what remains of A outside a Krylov space that holds its large
    eigenvalues. Up to n = 64 it reads the diagonal exactly.

    Args:
        A: An `Operator` or a symmetric matrix.
        max_products: How many products to spend, in whole blocks. By default 256.
        key: The source of the probes. The default is fixed.
        progress: Whether to show a bar. By default, at a terminal or in a notebook.
    """
    A = arguments.operator(A)
    budget, zero = arguments.budget(max_products, 256, least=2), np.zeros((), A.dtype)
    solver, inputs = probing.prepare(A, "diagonal", "entry", budget, zero, zero, key)
    estimate = functools.partial(run, solver, bar=progress_bar(progress, "diagonal", budget))
    outcome = derivatives.without_derivative("diagonal", estimate, A, inputs)
    ok = _is_finite(outcome.status)
    value, stderr = (A._space.from_vector(vector, ArrayForm.FLAT) for vector in outcome[:2])
    if (fetched := arguments.fetch(ok)) and not fetched[0]:
        warn(
            "diagonal met NaN or infinity in a product, so it is NaN.", arguments.non_finite_hint(A)
        )
    return DiagonalResult(ok, outcome.products, value, stderr)


_is_finite = jit(lambda status: status != Status.NON_FINITE)
