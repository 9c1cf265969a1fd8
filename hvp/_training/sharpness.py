"""`track_sharpness`: the top of the Hessian's spectrum along a training run."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from hvp._compiler.options import Precision
from hvp._operators.base import Operator
from hvp._operators.interface import space_of
from hvp._params.space import Space, Vector
from hvp._params.trees import take_apart
from hvp._runtime.caches import jit
from hvp._runtime.types import Function, Key, PyTree, Scalar, Wrt
from hvp._solvers.core import arguments
from hvp._solvers.core.derivatives import as_constants
from hvp._solvers.eigsh import EigshResult
from hvp._training.measurement import Last, Measuring, preconditioned, read_count
from hvp._training.transformation import (
    Loss,
    Setup,
    branch,
    fixed,
    refill,
    require_match,
    transformation,
)

if TYPE_CHECKING:
    import optax


class SharpnessState(NamedTuple):
    """The last measurement, which was of the parameters that update `measured_at` was given."""

    values: jax.Array  #: (k,), descending; NaN until measured
    residuals: jax.Array  #: (k,)
    converged: jax.Array  #: (k,)
    verified: jax.Array  #: whether a search from a random start found nothing larger
    products: jax.Array  #: in that measurement
    measured_at: jax.Array  #: counted from 0; -1 until measured
    step: jax.Array  #: the updates so far
    vectors: tuple[PyTree, ...]  #: k trees like params, with None for the leaves that do not count
    second_moment: PyTree  #: Adam's, or None


def track_sharpness(
    *,
    every: int = 1,
    k: int = 1,
    wrt: Wrt = None,
    diagonal: Literal["adam"] | None = None,
    b2: float = 0.999,
    eps: float = 1e-8,
    tol: float | None = None,
    verify_every: int = 1,
    max_products: int | None = None,
    precision: Precision = "mixed",
    memory_limit: int | str | None = None,
    has_aux: bool = False,
    key: Key | None = None,
) -> "optax.GradientTransformationExtraArgs":
    """The k largest eigenvalues of the Hessian H, or of P^(−1/2)·H·P^(−1/2), during training.

    The largest is called the sharpness. Under gradient descent with step size η it rises to about
    2/η and stays there, which is the edge of stability (Cohen et al., 2021). For Adam with the
    diagonal preconditioner P, the second matrix plays that part (Cohen et al., "Adaptive Gradient
    Methods at the Edge of Stability", 2022).

    This is an optax transformation that leaves the updates alone. Call it like optax's line
    searches, `update(grads, state, params, value_fn=loss, **keywords)`, where the loss is
    `value_fn(params, **keywords)`. Each measurement starts from the last one's eigenvectors. For
    PyTorch, use `SharpnessTracker`.

    Under `vmap`, the updates between measurements do not skip the work. The search for a larger
    eigenvalue always runs after a measurement that failed, and when two of the k values coincide.

    Args:
        every: Measure at updates 0, `every`, 2·`every` and so on.
        k: How many eigenvalues.
        diagonal: "adam" takes P = √v̂ + eps, from the gradients that reach this transformation: put
            it directly before Adam in the chain. For any other P, pass `diagonal=`, a positive tree
            like params, to `update`.
        b2, eps: Adam's, for `diagonal="adam"`.
        tol: The relative residual to reach. By default 1e-3, against true float32 products.
        verify_every: One in so many measurements also searches from a random start for a larger
            eigenvalue. 10 halves the products, but one that overtakes can then be noticed late.
        max_products: For one measurement, as for `eigsh`.
        wrt, precision, memory_limit, has_aux: As for `Hessian`.
        key: The source of the random starts. The default is fixed.

    Example:
        >>> import jax, jax.numpy as jnp, optax
        >>> loss, params = lambda w: jnp.sum(w**3), jnp.array([1.0, 2.0])
        >>> tx = optax.chain(track_sharpness(), optax.sgd(0.01))
        >>> _, state = tx.update(jax.grad(loss)(params), tx.init(params), params, value_fn=loss)
        >>> round(float(state[0].values[0]), 3)
        12.0
    """
    tracker = _Tracker(
        Setup("track_sharpness", wrt, precision, fixed(memory_limit, "memory_limit"), has_aux, key),
        every=read_count(every, "every"),
        k=(count := read_count(k, "k")),
        adam=_read_adam(diagonal, b2, eps),
        measuring=Measuring.read(count, tol, verify_every, max_products),
    )
    return transformation(tracker.init, tracker.update)


class _Adam(NamedTuple):
    b2: float | jax.Array
    eps: float | jax.Array

    def absorb(self, moment: PyTree, gradient: list[jax.Array]) -> PyTree:
        pairs = zip(jax.tree.leaves(moment), gradient, strict=True)
        old, new = (jnp.asarray(share, gradient[0].dtype) for share in (self.b2, 1 - self.b2))
        return refill(moment, [old * v + new * g**2 for v, g in pairs])

    def diagonal(self, moment: Vector, step: jax.Array) -> Vector:
        b2, eps, count = (jnp.asarray(x, moment[0].dtype) for x in (self.b2, self.eps, step + 1))
        return tuple(jnp.sqrt(piece / (1 - b2**count)) + eps for piece in moment)


def _read_adam(diagonal: object, b2: float | jax.Array, eps: float | jax.Array) -> _Adam | None:
    if diagonal is None:
        return None
    if not isinstance(diagonal, str) or diagonal != "adam":
        found = repr(diagonal) if isinstance(diagonal, str) else f"a {type(diagonal).__name__}"
        raise ValueError(
            f"diagonal must be 'adam' or None, but is {found}. Pass any other diagonal to each "
            "update: update(grads, state, params, value_fn=loss, diagonal=tree)."
        )
    arguments.real(b2, "b2", jax.dtypes.canonicalize_dtype(float), least=0)
    arguments.positive(eps, "eps", jax.dtypes.canonicalize_dtype(float))
    if not arguments.is_traced(b2) and float(b2) >= 1:
        raise ValueError(f"b2 must be below 1, but is {b2}.")
    # Python's floats keep the digits of 1 − b2, in any dtype.
    return _Adam(*(x if arguments.is_traced(x) else float(x) for x in (b2, eps)))


@dataclass(frozen=True)
class _Tracker:
    setup: Setup
    every: int | jax.Array
    k: int | jax.Array  # only `init` needs its value, since the state then has k vectors
    adam: _Adam | None
    measuring: Measuring

    def init(self, params: PyTree) -> SharpnessState:
        dtype, k = self.setup.dtype(params), fixed(self.k, "k")
        return SharpnessState(
            values=jnp.full(k, jnp.nan, dtype),
            residuals=jnp.full(k, jnp.nan, dtype),
            converged=jnp.zeros(k, bool),
            verified=jnp.zeros((), bool),
            products=jnp.zeros((), jnp.int32),
            measured_at=jnp.full((), -1, jnp.int32),
            step=jnp.zeros((), jnp.int32),
            vectors=tuple(self._zeros(params) for _ in range(k)),
            second_moment=None if self.adam is None else self._zeros(params),
        )

    def _zeros(self, params: PyTree) -> PyTree:
        leaves = take_apart(params)[0]
        if not leaves:
            return params
        space = self.setup.space(params)
        if self.k > space.size:
            raise ValueError(f"k={self.k}, but only {space.size} entries of params count. Lower k.")
        zeros: list[jax.Array | None] = [None] * len(space.template.types)
        for place, position in zip(space.template.positions, space.positions, strict=True):
            zeros[place] = jnp.zeros_like(leaves[position], space.dtype)
        return space.template.structure.build(zeros)

    def update(
        self,
        updates: PyTree,
        state: SharpnessState,
        params: PyTree = None,
        *,
        value_fn: Function | None = None,
        diagonal: PyTree = None,
        value: Scalar | None = None,  # these two are for a line search in the same chain
        grad: PyTree = None,
        **extra: Any,
    ) -> tuple[PyTree, SharpnessState]:
        loss = self.setup.loss(params, value_fn, extra)
        space = self.setup.space(params)
        k = len(state.vectors) if arguments.is_traced(self.k) else int(self.k)
        require_match(state.vectors, [segment.shape for segment in space.segments] * k)
        if self.adam is not None:
            if diagonal is not None:
                raise TypeError("diagonal is 'adam' already, so it cannot be passed to update.")
            gradient = space.to_leaves(space.to_vector(updates, "grads")[0])
            moment = self.adam.absorb(state.second_moment, as_constants(gradient))
            state = state._replace(second_moment=moment)

        def measure() -> SharpnessState:
            return self._measure(self._operator(loss, params, state, diagonal), state)

        state = (
            measure()
            if isinstance(self.every, int) and self.every == 1
            else branch(state.step % self.every == 0, measure, lambda: state)
        )
        return updates, state._replace(step=state.step + 1)

    def _operator(
        self, loss: Loss, params: PyTree, state: SharpnessState, diagonal: PyTree
    ) -> Operator:
        H = loss.hessian(params)
        if self.adam is not None:
            moment = space_of(H).from_leaves(jax.tree.leaves(state.second_moment))
            return preconditioned(H, self.adam.diagonal(moment, state.step))
        if diagonal is not None:
            return preconditioned(H, space_of(H).to_vector(diagonal, "diagonal")[0])
        return H

    def _measure(self, A: Operator, state: SharpnessState) -> SharpnessState:
        A, space = as_constants(A), space_of(A)
        last = Last(state.values, state.converged, _summed(space, state.vectors))
        number, key = state.step // self.every, self.setup.key_at(state.step)
        found, searched = self.measuring.run(A, last, number, key)
        return state._replace(
            values=found.values,
            residuals=found.residuals,
            converged=found.converged,
            verified=searched & found.ok,
            products=found.products,
            measured_at=state.step,
            vectors=refill(state.vectors, _counted_leaves(space, found)),
        )


@functools.partial(jit, static_argnums=0)
def _counted_leaves(space: Space, found: EigshResult) -> list[jax.Array]:
    """Those of the first eigenvector, then those of the second, and so on."""
    trees = map(found.vector, range(len(found.values)))
    return [leaf for tree in trees for leaf in space.to_leaves(space.to_vector(tree, "vector")[0])]


@functools.partial(jit, static_argnums=0)
def _summed(space: Space, trees: tuple[PyTree, ...]) -> Vector:
    pieces = zip(*(space.from_leaves(jax.tree.leaves(tree)) for tree in trees), strict=True)
    return tuple(functools.reduce(jnp.add, same) for same in pieces)
