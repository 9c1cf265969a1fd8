"""How much eigenvalues would vary with another sample of the data.

To first order an eigenvalue is the weighted mean of vᵀ·A_b·v over the batches b.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators import by_batch, interface
from hvp._operators.base import Operator
from hvp._operators.blocks import quadratics, row_of
from hvp._operators.terms import Term
from hvp._params import vectors
from hvp._results.status import Status
from hvp._runtime import processes
from hvp._runtime.caches import jit, light_jit
from hvp._runtime.types import Array
from hvp._solvers.core import arguments
from hvp._solvers.thick_restart import Eigenpairs


def stderr(values: Any, weights: Any) -> Any:
    """Of each column's weighted mean, if a row's variance goes as 1/weight. NaN for one row."""
    xp, weights = np if isinstance(values, np.ndarray) else jnp, weights[:, None]
    count, values = xp.sum(weights > 0, dtype=weights.dtype), xp.where(weights > 0, values, 0)
    deviations = values - xp.sum(weights * values, axis=0, keepdims=True)
    scale = xp.max(xp.abs(deviations))
    squares = xp.sum(weights * (deviations / xp.where(scale > 0, scale, 1)) ** 2, axis=0)
    return xp.where(count > 1, scale * xp.sqrt(squares / xp.maximum(count - 1, 1)), np.nan)


def completed(A: Operator, outcome: Eigenpairs, budget: Array) -> Eigenpairs:
    """With one more pass for the errors that are not known yet. They are NaN if it is too dear."""
    space = interface.space_of(A)
    if not by_batch.is_quick_on_the_host(A):
        budget = arguments.on_device(budget, space)
        found = _on_device(interface.for_compiling(A), outcome, budget)
        return outcome._replace(data_stderr=found[0], products=found[1])
    status, products, known = processes.to_host(
        (outcome.status, outcome.products, outcome.data_stderr)
    )
    errors = np.full(len(outcome.values), np.nan, space.dtype) if known is None else known.copy()
    missing = np.flatnonzero(np.isnan(errors))
    if missing.size and _can_measure(A, status, products + len(missing), budget):
        indices = arguments.on_device(list(missing.astype(np.int32)), space)

        def measure(_: None, term: Term) -> tuple[None, Any]:
            rows = (row_of(outcome.block, i) for i in indices)
            return None, (term.weight, [_dot(x, term.multiply(x, False)) for x in rows])

        weights, columns = processes.to_host(by_batch.fold(A, measure, None)[1])
        errors[missing] = stderr(np.stack(columns, axis=1, dtype=float), weights)
        products = products + len(missing)
    found = arguments.on_device((errors, np.int32(products)), space)
    return outcome._replace(data_stderr=found[0], products=found[1])


def _can_measure(A: Operator, status: Any, products: Any, budget: Any) -> Any:
    return (by_batch.batch_count(A) != 1) & (status != Status.NON_FINITE) & (products <= budget)


def _measured(A: Operator, outcome: Eigenpairs, budget: jax.Array) -> tuple[jax.Array, jax.Array]:
    def measure(_: None, term: Term) -> tuple[None, Any]:
        return None, (quadratics(outcome.block, term.multiply(outcome.block, True)), term.weight)

    products = outcome.products + len(outcome.values)
    unknown = jnp.full_like(outcome.values, jnp.nan), outcome.products
    if by_batch.batch_count(A) == 1:
        return unknown
    return jax.lax.cond(
        _can_measure(A, outcome.status, products, budget),
        lambda: (stderr(*by_batch.fold(A, measure, None)[1]), products),
        lambda: unknown,
    )


_on_device = jit(_measured)
_dot = light_jit(vectors.dot)
