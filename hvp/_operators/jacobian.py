"""`Jacobian`: the two halves of the symmetric operator [[0, Jᵀ], [J, 0]].

The compiler plans that operator as it does a Hessian, so both halves share one linearization. Each
is compiled on its own, with the other half's work dropped as dead code.
"""

import functools
import math
from typing import Any

import jax
import numpy as np

from hvp._compiler.frontend import returns
from hvp._compiler.frontend.call import Call
from hvp._compiler.options import Curvature, Method, Options, Precision
from hvp._compiler.plan.report import Plan
from hvp._operators import blocks
from hvp._operators.base import LinearMap
from hvp._operators.planned import Planned, Source
from hvp._operators.products import BuiltIn
from hvp._operators.sources import Hosted, OneBatch
from hvp._operators.traits import Traits
from hvp._params.space import Space, Vector
from hvp._problems.frameworks import problem_of
from hvp._problems.options import read_options
from hvp._problems.protocol import Evidence, NotCompiled, output_weights
from hvp._runtime.caches import jit
from hvp._runtime.devices import to_device
from hvp._runtime.types import Function, PyTree, Wrt


class _Half(BuiltIn, LinearMap):
    def __init__(self, both: Planned, space: Space, image: Space, is_transposed: bool) -> None:
        self._both, self._space, self._image = both, space, image
        self._is_transposed = is_transposed

    def _apply(self, given: Vector, is_block: bool) -> Vector:
        most = self._both._source.block_size
        return blocks.for_each(self._product, given, is_block, most, self.traceable)

    def _product(self, vector: Vector) -> Vector:
        if not isinstance(source := self._both._source, Hosted):
            return _half_product(source.for_compiling(), self._is_transposed, vector)
        host = source.host
        return host.pull_back(*vector) if self._is_transposed else host.multiply(vector)

    def _traits(self) -> Traits:
        both = self._both._traits()
        return Traits.inherited([both], is_compiled=both.is_compiled)

    def rmatvec(self, u: jax.Array) -> jax.Array:
        return self.T @ u

    @property
    def T(self) -> LinearMap:
        return _Half(self._both, self._image, self._space, not self._is_transposed)


@functools.partial(jit, static_argnums=1)
def _half_product(both: Source, is_transposed: bool, vector: Vector) -> Vector:
    zeros = both.space.zeros()
    if is_transposed:
        return both.multiply((*zeros[:-1], *vector), False)[:-1]
    return both.multiply((*vector, zeros[-1]), False)[-1:]


class _Linearized(OneBatch):
    """The symmetric operator, on the parameters' entries and then the outputs."""

    def __init__(self, call: Call, options: Options) -> None:
        def outputs(*arrays: jax.Array) -> list[jax.Array]:
            result = call.functions["forward"](*call.rebuild(arrays))
            result = returns.drop_aux(result, options.has_aux, "forward")
            return returns.floating_leaves(result, "forward")[0]

        size = sum(math.prod(kind.shape) for kind in jax.eval_shape(outputs, *call.arrays))
        if not size:
            raise ValueError("forward returned only empty arrays, so its Jacobian has no rows.")
        self.of_params = call.space
        call.count_outputs(size)
        super().__init__(call, options)

    def evidence(self) -> Evidence:
        outputs = self.gradient[-1]
        weights = to_device(output_weights(np.arange(len(outputs))).astype(outputs.dtype))
        gradient = _half_product(self.for_compiling(), True, (weights,))
        return Evidence([outputs], gradient, self.plan.arithmetic not in ("float32", "float64"))


class Jacobian(_Half):
    """J = ∂forward(params, *args)/∂params, of the outputs flattened and joined in order.

    It is linearized once, here. `J @ v` takes a flat vector or a tree like `params`, and `J.T @ u`
    a flat vector of the outputs' length. Both give flat vectors. `as_operator(J @ J.T)` is the
    neural tangent kernel of Jacot, Gabriel and Hongler (2018). The options are those of `Hessian`;
    with `has_aux`, `forward` returns `(outputs, aux)`.

    Example:
        >>> import jax.numpy as jnp
        >>> J = Jacobian(lambda w: jnp.stack([w[0] * w[1]]), jnp.array([2.0, 3.0]))
        >>> J.T @ jnp.ones(1)
        Array([3., 2.], dtype=float32)
    """

    def __init__(
        self,
        forward: Function,
        params: PyTree,
        *args: Any,
        wrt: Wrt = None,
        precision: Precision = "auto",
        memory_limit: int | str | None = None,
        has_aux: bool = False,
        method: Method = "autodiff",
    ) -> None:
        options = read_options(Curvature.JACOBIAN, precision, memory_limit, has_aux, method)
        problem = problem_of({"forward": forward}, params, wrt, options)
        both: Source
        try:
            both = linearized = problem.on_batch(args, _Linearized)
            space, outputs = linearized.of_params, both.gradient[-1]
        except NotCompiled as instead:
            both = Hosted(instead.host())
            space, outputs = both.space, both.value.astype(both.space.dtype)
        super().__init__(Planned(both), space, Space.flat(len(outputs), space.dtype), False)
        self._outputs = outputs

    @property
    def outputs(self) -> jax.Array:
        """What `forward` returned, flat and in the order of the rows."""
        return self._outputs

    @property
    def plan(self) -> Plan:
        """What was chosen for precision, rewrites and memory, and why. Print it."""
        return self._both.plan
