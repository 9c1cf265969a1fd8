"""The stages of `eigsh` over batches: the search, the spread over the data, and a second look.

The rounding of cheap products is relative to each batch's own matrix. If the batches nearly cancel,
it is far larger beside their sum than the operator's eps says, and only true products can certify.
"""

from collections.abc import Callable

import jax
import numpy as np

from hvp._operators import interface
from hvp._operators.base import Operator
from hvp._params.space import Vector
from hvp._results.status import Status
from hvp._runtime import notice, processes
from hvp._solvers import data_spread
from hvp._solvers.block_passes.solver import BlockPasses
from hvp._solvers.core import arguments
from hvp._solvers.core.driver import require_same_in_all_processes
from hvp._solvers.core.watch import Watch
from hvp._solvers.thick_restart import Eigenpairs, Inputs

Lanczos = Callable[[Operator, Inputs, Vector | None, Watch], Eigenpairs]


def solve(
    A: Operator,
    inputs: Inputs,
    start: Vector | None,
    watch: Watch,
    lanczos: Lanczos,
    passes: BlockPasses | None,
) -> Eigenpairs:
    """By `passes` if there are any, and by `lanczos` for whatever they leave."""

    def with_spread(found: Eigenpairs) -> Eigenpairs:
        with Watch(watch.bar).entered():
            return data_spread.completed(A, found, inputs.max_products)

    is_cheap, is_traced = interface.exact(A) is not None, arguments.is_traced((A, inputs, start))
    distrusting = inputs._replace(error=np.ones((), A.dtype))
    # An error that is not known is NaN.
    with jax.debug_nans(False), jax.debug_infs(False), notice.wanted(watch.bar is not None):
        if passes:
            found = with_spread(_in_blocks(passes, start, lanczos))
        else:  # Under a trace there is no second look, so the first one takes nothing on trust.
            first = distrusting if is_cheap and is_traced else inputs
            found = with_spread(lanczos(A, first, start, watch))
        if is_traced or not is_cheap or not _is_in_doubt(inputs, found):
            return found
        spent = int(processes.to_host(found.products))
        if spent + len(found.values) > inputs.max_products:
            ending = np.zeros(len(found.values), bool), np.int32(Status.MAX_PRODUCTS), np.False_
            converged, status, ok = arguments.on_device(ending, interface.space_of(A))
            return found._replace(converged=converged, status=status, ok=ok)
        return with_spread(_go_on(lanczos, A, distrusting, found.block, Watch(watch.bar), spent))


def _is_in_doubt(inputs: Inputs, found: Eigenpairs) -> bool:
    """Whether a pair may have passed on cheap products whose rounding exceeds its residual."""
    tol, error, ok, values, residuals, spread = processes.to_host(
        (inputs.tol, inputs.error, found.ok, found.values, found.residuals, found.data_stderr)
    )
    # Any smaller residual is from a true product. The spread shows how large the batches are.
    is_trusted = residuals >= error * np.abs(values).max()
    return bool(ok and (is_trusted & (error * spread > tol * np.abs(values))).any())


def _in_blocks(passes: BlockPasses, start: Vector | None, lanczos: Lanczos) -> Eigenpairs:
    A, inputs, (bar, checkpoint) = passes.A, passes.inputs, passes.watch
    require_same_in_all_processes(A, inputs, start)
    found = passes.run(start)
    if isinstance(found, Eigenpairs):
        return found
    watch = Watch(bar, checkpoint and checkpoint.next_phase({}))
    return _go_on(lanczos, A, inputs, found.start, watch, found.products)


def _go_on(
    lanczos: Lanczos, A: Operator, inputs: Inputs, start: Vector | None, watch: Watch, spent: int
) -> Eigenpairs:
    rest = inputs._replace(max_products=np.array(inputs.max_products - spent, np.int32))
    outcome = lanczos(A, rest, start, watch)
    products = np.int32(processes.to_host(outcome.products) + spent)
    return outcome._replace(products=arguments.on_device(products, interface.space_of(A)))
