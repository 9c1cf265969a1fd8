"""A curvature matrix on one batch: the residuals of a linearization, and the program on them."""

from typing import Self

import jax

from hvp._compiler.frontend.call import Call
from hvp._compiler.options import Options
from hvp._compiler.plan.planner import linearize
from hvp._operators.origin import Origin
from hvp._operators.planned import Compiled
from hvp._params.space import Vector
from hvp._problems.contents import of_one_call
from hvp._results.checkpoints import Contents
from hvp._runtime.xla import is_top_level


class OneBatch(Compiled):
    def __init__(self, call: Call, options: Options) -> None:
        linearization, data = linearize(call, options)
        inputs, pieces = [*data, *call.arrays], len(call.space.piece_shapes)
        error, value, gradient, computed = linearization.run_once(inputs, pieces)
        super().__init__(call.space, value, call.like_params(gradient), [linearization], [error])
        self._residuals = [inputs[position] for position in linearization.shared] + computed
        self._linear_part = linearization.each
        self._origin: Origin | None = Origin.of(linearization, inputs)

    def _for_compiling(self) -> Self:
        return super()._for_compiling()._replace(_origin=None)

    def _own_contents(self) -> Contents:
        if self._origin is None:
            return super()._own_contents()
        return of_one_call(self._origin.written, self._origin.inputs(self._residuals))

    def _is_compiled(self) -> bool:
        return self._space.layout.mesh is None

    def _apply(self, vector: Vector) -> Vector:
        if is_top_level() and self._is_compiled():
            vector = tuple(_committed_like(self.value, piece) for piece in vector)
        product = self._linear_part(self._residuals, vector, self._is_exact)
        return self._space.follow(product, self.gradient)


def _committed_like(model: jax.Array, array: jax.Array) -> jax.Array:
    """JAX compiles a program again for an argument that is newly tied to its device."""
    is_tied = isinstance(model, jax.Array) and model.committed
    return jax.device_put(array, model.sharding) if is_tied and not array.committed else array
