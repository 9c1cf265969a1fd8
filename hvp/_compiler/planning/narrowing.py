"""From the float32 residuals of a linearization to those of its products in float16."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax

from hvp._compiler.ir.graph import Graph
from hvp._compiler.ir.loops import close, open_as_written
from hvp._compiler.ir.program import Program
from hvp._compiler.planning.plan import MemoryPlan
from hvp._compiler.planning.stacks import has_scans
from hvp._compiler.precision.float16 import Narrowed, narrow
from hvp._compiler.precision.sites import Scaling
from hvp._compiler.precision.trial import run_trial
from hvp._params.space import Vector


def narrow_in_loops(
    product: Graph, vector_count: int, memory: MemoryPlan, restack: Callable[[Graph], Graph]
) -> Narrowed | None:
    """`narrow`, reaching into the outermost scans. `restack` opens them, if they are kept."""
    if not has_scans(product):
        return narrow(product, vector_count)
    if memory == "recompute":
        return narrow(open_as_written(product), vector_count)
    found = narrow(restack(product), vector_count)
    # Residuals are narrowed where they are read. This moves that out of the products.
    return found and found._replace(half=close(restack(found.half)))


@dataclass(frozen=True)
class Narrowing:
    """The *wide* values are the float32 residuals, and then the scales and the factor."""

    measure: Program  # (float32 residuals, vector) -> magnitudes, true product
    convert: Program  # wide values -> new residuals
    passed_on: tuple[int, ...]  # the wide values that stay residuals, before the new ones
    scaling: Scaling

    def __call__(
        self, multiply: Program, float32: Sequence[jax.Array], like: Vector
    ) -> tuple[jax.Array, list[jax.Array]]:
        """The error that the trial found, and the residuals for `multiply`."""

        def residuals(scales: jax.Array, factor: jax.Array) -> list[jax.Array]:
            wide = [*float32, scales, factor]
            return [*(wide[position] for position in self.passed_on), *self.convert(*wide)]

        def in_float16(scales: jax.Array, factor: jax.Array, z: Vector) -> Vector:
            return tuple(multiply(*residuals(scales, factor), *z)[-len(z) :])

        # A trial may overflow. Its verdict says so.
        with jax.debug_nans(False), jax.debug_infs(False):
            scales, error, factor = run_trial(
                self.scaling,
                like,
                lambda z: self.measure(*float32, *z),
                in_float16,
            )
        return error, residuals(scales, factor)
