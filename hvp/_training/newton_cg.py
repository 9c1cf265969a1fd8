"""`newton_cg`: a Hessian-free trust-region optimizer."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from hvp._compiler.options import Precision
from hvp._operators.interface import space_of
from hvp._params import vectors
from hvp._params.space import Space
from hvp._params.trees import take_apart
from hvp._results.status import Status
from hvp._runtime.caches import jit
from hvp._runtime.devices import to_device
from hvp._runtime.types import Array, Function, Key, PyTree, Scalar, Wrt
from hvp._solvers.core import arguments
from hvp._training.transformation import Setup, fixed, refill, require_match, transformation
from hvp._training.trust_region import SHRINK, Leaves, Proposal, Search, backtrack, noise, propose

if TYPE_CHECKING:
    import optax

_POOR, _GOOD = 0.25, 0.75  # shares of the decrease that the model promised
_GROW = 2.0
_MAX_PRODUCTS = 100


class NewtonCGState(NamedTuple):
    """What the last update did, and what the next one starts from.

    `status` is as for `cg`, so `CONVERGED` means a Newton step inside the radius, and not the end
    of training. With `NON_FINITE` the update is zero.
    """

    radius: jax.Array  #: for the next update
    accepted: jax.Array  #: if not, the update was zero
    status: jax.Array  #: why the search for the step ended
    products: jax.Array  #: in the last update
    trials: jax.Array  #: the points at which the loss was tried
    value: jax.Array  #: the loss after the update; infinite at first, as optax expects
    grad: PyTree  #: its gradient, zero outside wrt
    steepest: jax.Array  #: the largest norm of a gradient so far
    step: jax.Array  #: the updates so far


def newton_cg(
    *,
    radius: float = 1.0,
    max_radius: float = 1e6,
    tol: float | None = None,
    max_products: int | None = None,
    wrt: Wrt = None,
    precision: Precision = "mixed",
    memory_limit: int | str | None = None,
    has_aux: bool = False,
    key: Key | None = None,
) -> "optax.GradientTransformationExtraArgs":
    """Steps s that minimize the model gᵀs + ½·sᵀHs of a loss, subject to ‖s‖ ≤ radius.

    This is the trust-region Newton method with Steihaug's conjugate gradients, as described in
    Nocedal and Wright, "Numerical Optimization" (2006). g is the gradient and H the Hessian.

    It is an optax optimizer, called like `optax.lbfgs`: `update(grad, state, params, value=value,
    grad=grad, value_fn=loss, **keywords)`, where the loss is `value_fn(params, **keywords)`. The
    step follows from `value_fn` alone, so `value` and `grad` may be left out.

    The loss is evaluated at the very point that `optax.apply_updates` will give. A step that
    does not lower it as promised is shortened, and if that fails too the update is zero. Near a
    stationary point the lowest eigenvalue is sought as well, so that a saddle point is left.

    Args:
        radius: The first bound on the Euclidean length of a step. It adapts, up to `max_radius`.
        tol: The relative residual at which conjugate gradients stop. By default 0.1, and less as
            the gradient vanishes, which makes convergence superlinear.
        max_products: For each solve, and for each search for the lowest eigenvalue. 100 by default.
        wrt: The entries that move, as for `Hessian`.
        precision, memory_limit, has_aux: As for `Hessian`.
        key: The source of that search's random starts. The default is fixed.

    Example:
        >>> import jax.numpy as jnp, optax
        >>> loss, params = lambda w: jnp.sum((w - 0.5) ** 2), jnp.zeros(2)
        >>> tx = newton_cg()
        >>> updates, state = tx.update(None, tx.init(params), params, value_fn=loss)
        >>> optax.apply_updates(params, updates).round(3)
        Array([0.5, 0.5], dtype=float32)
    """
    widest = jax.dtypes.canonicalize_dtype(float)
    optimizer = _NewtonCG(
        Setup("newton_cg", wrt, precision, fixed(memory_limit, "memory_limit"), has_aux, key),
        radius=arguments.positive(radius, "radius", widest),
        max_radius=arguments.positive(max_radius, "max_radius", widest),
        tol=None if tol is None else arguments.real(tol, "tol", widest, least=0),
        max_products=arguments.budget(fixed(max_products, "max_products"), _MAX_PRODUCTS, 2),
    )
    if not arguments.is_traced((radius, max_radius)) and optimizer.radius > optimizer.max_radius:
        raise ValueError(f"radius={radius} is above max_radius={max_radius}. Raise max_radius.")
    return transformation(optimizer.init, optimizer.update)


@dataclass(frozen=True)
class _NewtonCG:
    setup: Setup
    radius: Array
    max_radius: Array
    tol: Array | None
    max_products: int

    def init(self, params: PyTree) -> NewtonCGState:
        dtype = self.setup.dtype(params)
        return NewtonCGState(
            radius=jnp.array(self.radius, dtype),
            accepted=jnp.zeros((), bool),
            status=jnp.int32(Status.MAX_PRODUCTS),
            products=jnp.zeros((), jnp.int32),
            trials=jnp.zeros((), jnp.int32),
            value=jnp.full((), jnp.inf, dtype),
            grad=_tree(self.setup.space(params), params) if jax.tree.leaves(params) else params,
            steepest=jnp.zeros((), dtype),
            step=jnp.zeros((), jnp.int32),
        )

    def update(
        self,
        updates: PyTree,
        state: NewtonCGState,
        params: PyTree = None,
        *,
        value_fn: Function | None = None,
        value: Scalar | None = None,
        grad: PyTree = None,
        **extra: Any,
    ) -> tuple[PyTree, NewtonCGState]:
        loss = self.setup.loss(params, value_fn, extra)
        require_match(state.grad, [x.shape for x in self.setup.space(params).template.types if x])
        H = loss.hessian(params)
        space, key = space_of(H), self.setup.key_at(state.step)
        proposal, steepest = propose(
            H, self.max_products, state.radius, self.tol, state.steepest, key
        )
        if (known := arguments.fetch(proposal.status)) and known[0] == Status.NON_FINITE:
            arguments.warn_of_nan(H, "newton_cg met NaN or infinity, and took no step.")

        leaves, structure = take_apart(params)

        def loss_at(counted: Leaves) -> jax.Array:
            moved = dict(zip(space.positions, counted, strict=True))
            return loss(structure.build([moved.get(*pair) for pair in enumerate(leaves)]))

        start = [to_device(leaves[position]) for position in space.positions]
        search = backtrack(loss_at, space, start, proposal)
        point = search.point
        return _tree(space, params, point.updates), NewtonCGState(
            radius=_next_radius(state.radius, self.max_radius, proposal, search),
            accepted=search.accepted,
            status=proposal.status,
            products=proposal.products,
            trials=search.trials,
            value=point.value.astype(space.dtype),
            grad=refill(state.grad, jax.tree.leaves(_tree(space, params, point.gradient))),
            steepest=steepest,
            step=state.step + 1,
        )


@jit
def _next_radius(radius: jax.Array, most: Array, proposal: Proposal, search: Search) -> jax.Array:
    length = vectors.norm(proposal.step)
    tried = length * SHRINK ** (search.trials - 1).astype(length.dtype)
    held = jnp.where(search.trials == 1, radius, tried)
    grown = jnp.where(search.share >= _GOOD, jnp.maximum(held, _GROW * tried), held)
    judged = jnp.where(search.accepted & (search.share >= _POOR), grown, SHRINK * tried)
    # A step that fails by rounding alone says nothing against the model.
    is_measurable = proposal.gain > noise(search.point.value)
    new = jnp.where(is_measurable, judged, jnp.maximum(radius, _GROW * length))
    new = jnp.clip(new, jnp.sqrt(jnp.finfo(radius.dtype).tiny), jnp.asarray(most, radius.dtype))
    return jnp.where(proposal.is_sound, new, radius)


def _tree(space: Space, params: PyTree, counted: Leaves | None = None) -> PyTree:
    """A tree like the gradient of params, which is zero but for the given leaves that count."""
    leaves, structure = take_apart(params)
    template = space.template
    if len(leaves) != len(template.types):  # an NNX object with other variables than Param
        by_path = dict(zip(structure.paths, leaves, strict=True))
        leaves = [by_path[path] for path in template.structure.paths]
    given = dict(zip(template.positions, counted, strict=True)) if counted else {}

    def zero(place: int) -> jax.Array | None:
        return jnp.zeros_like(to_device(leaves[place])) if template.types[place] else None

    return template.structure.build(
        [given[place] if place in given else zero(place) for place in range(len(leaves))]
    )
