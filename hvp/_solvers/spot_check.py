"""The stages of `eigsh` with vectors: the search, a spot check, and the spread over the data.

The error of cheap products can be far above the operator's eps, as when a model removes a large
mean from its inputs, or when batches nearly cancel. So no pair rests on that bound alone. Where
true products are dear, a single one checks all such pairs together. Elsewhere each is audited.

Neither shows an eigenvalue that rounding has erased, so the rounding is also measured by itself.
That comes last, because true products compile while the cheap ones run.
"""

import math
from collections.abc import Callable

import jax
import numpy as np

from hvp._operators import by_batch, interface
from hvp._operators.base import Operator
from hvp._params import vectors
from hvp._params.space import Space, Vector
from hvp._results.status import Status
from hvp._runtime import notice, processes
from hvp._runtime.caches import light_jit
from hvp._runtime.xla import is_top_level
from hvp._solvers import data_spread
from hvp._solvers.block_passes.solver import BlockPasses
from hvp._solvers.core import arguments
from hvp._solvers.core.driver import require_same_in_all_processes
from hvp._solvers.core.watch import Watch
from hvp._solvers.thick_restart import Eigenpairs, Inputs

Lanczos = Callable[[Operator, Inputs, Vector | None, Watch], Eigenpairs]

_SLACK = 1.5  # The residuals of one chain are parallel, and so can add up to more than at random.


def solve(
    A: Operator,
    inputs: Inputs,
    start: Vector | None,
    watch: Watch,
    lanczos: Lanczos,
    passes: BlockPasses | None,
) -> Eigenpairs:
    """By `passes` if there are any, and by `lanczos` for whatever they leave."""
    exact = interface.exact(A)
    distrusting = inputs._replace(error=np.ones((), A.dtype)) if exact else inputs
    is_dear = interface.traits_of(A).is_own_program or interface.passes_of(A)
    # An error that is not known is NaN.
    with jax.debug_nans(False), jax.debug_infs(False), notice.wanted(watch.bar is not None):
        if not (exact and is_dear and is_top_level()):
            found, holds = _first_look(A, distrusting, start, watch, lanczos, passes), True
        else:
            found = _first_look(A, inputs, start, watch, lanczos, passes)
            with Watch(watch.bar).entered():
                found, holds = _checked(exact, inputs, found)
        width = passes.width if passes else None
        if exact and is_top_level() and _may_have_missed(A, inputs, found, width):
            truly = inputs._replace(noise=inputs.eps, error=np.zeros((), A.dtype))
            found = _second_look(exact, truly, found, Watch(watch.bar), lanczos)
        elif not holds:
            found = _second_look(A, distrusting, found, Watch(watch.bar), lanczos)
        if by_batch.batch_count(A) is None:
            return found
        with Watch(watch.bar).entered():
            return data_spread.completed(A, found, inputs.max_products)


def _first_look(
    A: Operator,
    inputs: Inputs,
    start: Vector | None,
    watch: Watch,
    lanczos: Lanczos,
    passes: BlockPasses | None,
) -> Eigenpairs:
    if passes is None:
        return lanczos(A, inputs, start, watch)
    require_same_in_all_processes(A, inputs, start)
    found = passes.run(start)
    if isinstance(found, Eigenpairs):
        return found
    watch = Watch(watch.bar, watch.checkpoint and watch.checkpoint.next_phase({}))
    return _go_on(lanczos, A, inputs, found.start, watch, found.products)


def _checked(exact: Operator, inputs: Inputs, found: Eigenpairs) -> tuple[Eigenpairs, bool]:
    """Whether the pairs that may have had no true product have the residuals that they claim."""
    tol, error, spent, values, residuals = processes.to_host(
        (inputs.tol, inputs.error, found.products, found.values, found.residuals)
    )
    # Any other residual of a converged pair is from a true product.
    sizes, space = np.abs(values), interface.space_of(exact)
    is_trusted = (residuals >= error * sizes.max()) & (residuals <= tol * sizes) & (residuals > 0)
    if not is_trusted.any():
        return found, True
    if spent >= inputs.max_products:
        return found, False
    unit = residuals[is_trusted].min()
    shares = np.divide(unit, residuals, out=np.zeros_like(residuals), where=is_trusted)
    shares, images, products = arguments.on_device(
        (shares, shares * values, np.int32(spent + 1)), space
    )
    product = interface.apply(exact, _mixture(space, shares, found.block))
    miss = processes.to_host(_distance(product, images, found.block))
    holds = miss <= _SLACK * math.sqrt(is_trusted.sum()) * unit
    return found._replace(products=products), bool(holds)


def _may_have_missed(A: Operator, inputs: Inputs, found: Eigenpairs, width: int | None) -> bool:
    """Whether the search that vouches for the pairs took products that round too badly."""
    vouches = all(processes.to_host((inputs.verify, found.ok)))
    return vouches and arguments.reliable(A, width, may_read_all=True) is not A


def _second_look(
    A: Operator, inputs: Inputs, found: Eigenpairs, watch: Watch, lanczos: Lanczos
) -> Eigenpairs:
    spent = int(processes.to_host(found.products))
    if spent + len(found.values) <= inputs.max_products:
        return _go_on(lanczos, A, inputs, found.block, watch, spent)
    ending = np.zeros(len(found.values), bool), np.int32(Status.MAX_PRODUCTS), np.False_
    converged, status, ok = arguments.on_device(ending, interface.space_of(A))
    return found._replace(converged=converged, status=status, ok=ok)


def _go_on(
    lanczos: Lanczos, A: Operator, inputs: Inputs, start: Vector | None, watch: Watch, spent: int
) -> Eigenpairs:
    rest = inputs._replace(max_products=np.array(inputs.max_products - spent, np.int32))
    outcome = lanczos(A, rest, start, watch)
    products = np.int32(processes.to_host(outcome.products) + spent)
    return outcome._replace(products=arguments.on_device(products, interface.space_of(A)))


def _combined(space: Space, weights: jax.Array, block: Vector) -> Vector:
    return space.constrain(vectors.combine(weights, block))


@light_jit
def _distance(vector: Vector, weights: jax.Array, block: Vector) -> jax.Array:
    return vectors.norm(vectors.add(vector, -1, vectors.combine(weights, block)))


_mixture = light_jit(_combined, static_argnums=0)
