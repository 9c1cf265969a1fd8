"""`newton_cg`: a Hessian-free trust-region optimizer."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler.options import Precision
from hvp._params.space import Space, Vector
from hvp._params.trees import is_array, take_apart
from hvp._results.status import Status, warn
from hvp._solvers import arguments, vectors
from hvp._workflows.optimizers import Loss, Setup, refill, repeat, transformation
from hvp._workflows.trust_region import Proposal, propose

if TYPE_CHECKING:
    import optax

# Shares of the decrease that the model promised.
_ENOUGH, _POOR, _GOOD = 0.1, 0.25, 0.75
_SHRINK, _GROW = 0.25, 2.0
_MOST_TRIALS = 6


class NewtonCGState(NamedTuple):
    """What the last update did, and what the next one starts from."""

    radius: jax.Array  # for the next update
    accepted: jax.Array  # if not, the update was zero
    status: jax.Array  # why the search for the step ended
    products: jax.Array
    trials: jax.Array  # the points at which the loss was tried
    value: jax.Array  # the loss after the update; infinite at first, as optax expects
    grad: Any  # its gradient, zero outside wrt
    steepest: jax.Array  # the largest norm of a gradient so far
    step: jax.Array  # the updates so far


def newton_cg(
    *,
    radius: float = 1.0,
    max_radius: float = 1e6,
    tol: float | None = None,
    max_products: int = 100,
    wrt: Any = None,
    precision: Precision = "mixed",
    memory_limit: int | str | None = None,
    has_aux: bool = False,
    key: Any = None,
) -> "optax.GradientTransformationExtraArgs":
    """Lower a loss by steps s that minimize gᵀs + ½·sᵀHs within a radius, by Steihaug's method.

    An optax optimizer, called like `optax.lbfgs`: `update(grad, state, params, value=value,
    grad=grad, value_fn=loss, **keywords)`, where the loss is `value_fn(params, **keywords)`. The
    step follows from `value_fn` alone, so `value` and `grad` may be left out.

    The loss is evaluated at the very point that `optax.apply_updates` will give. A step that
    does not lower it as promised is shortened, and if that fails too the update is zero. Near a
    stationary point the lowest eigenvalue is sought as well, so that a saddle point is left.

    Args:
        radius: The first bound on the Euclidean length of a step. It adapts, up to `max_radius`.
        tol: The relative residual at which conjugate gradients stop. By default 0.1, and less as
            the gradient vanishes, which makes convergence superlinear.
        max_products: For each solve, and for each search for the lowest eigenvalue.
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
    double = np.dtype(float)
    optimizer = _NewtonCG(
        Setup("newton_cg", wrt, precision, memory_limit, has_aux, key),
        radius=arguments.positive(radius, "radius", double),
        max_radius=arguments.positive(max_radius, "max_radius", double),
        tol=None if tol is None else arguments.real(tol, "tol", double, least=0),
        max_products=arguments.count(max_products, "max_products", 2),
    )
    if not arguments.is_traced((radius, max_radius)) and optimizer.radius > optimizer.max_radius:
        raise ValueError(f"radius={radius} is above max_radius={max_radius}. Raise max_radius.")
    return transformation(optimizer.init, optimizer.update)


class _Point(NamedTuple):
    """The leaves that count, in their own dtypes, and the loss that they lead to."""

    updates: list[jax.Array]
    value: jax.Array
    gradient: list[jax.Array]


class _Search(NamedTuple):
    point: _Point  # the accepted one, and until then the start
    trials: jax.Array
    accepted: jax.Array
    share: jax.Array  # of the promised decrease, at the last trial


@dataclass(frozen=True)
class _NewtonCG:
    setup: Setup
    radius: Any
    max_radius: Any
    tol: Any
    max_products: int

    def init(self, params: Any) -> NewtonCGState:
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
        updates: Any,
        state: NewtonCGState,
        params: Any = None,
        *,
        value_fn: Any = None,
        value: Any = None,
        grad: Any = None,
        **extra: Any,
    ) -> tuple[Any, NewtonCGState]:
        loss = self.setup.loss(params, value_fn, extra)
        H = loss.hessian(params)
        space = H._space
        gradient = space.to_vector(H.gradient, "gradient")[0]
        slope = vectors.norm(gradient)
        steepest = jnp.where(
            jnp.isfinite(slope), jnp.maximum(state.steepest, slope), state.steepest
        )
        forcing = jnp.sqrt(slope / jnp.where(steepest > 0, steepest, 1))
        tol = jnp.maximum(jnp.minimum(forcing, 0.1), H.eps ** (2 / 3))
        tol = tol if self.tol is None else jnp.asarray(self.tol, space.dtype)

        key = self.setup.key_at(state.step)
        proposal = propose(H, self.max_products, gradient, state.radius, tol, key)
        is_sound = jnp.isfinite(H.value) & (proposal.status != Status.NON_FINITE)
        search = _backtrack(loss, params, space, gradient, proposal, is_sound)
        if (known := arguments.fetch(is_sound)) is not None and not known[0]:
            warn("newton_cg met NaN or infinity, and took no step.", arguments.non_finite_hint(H))

        radius = self._next_radius(state.radius, vectors.norm(proposal.step), search)
        point = search.point
        return _tree(space, params, point.updates), NewtonCGState(
            radius=jnp.where(is_sound, radius, state.radius),
            accepted=search.accepted,
            status=jnp.where(is_sound, proposal.status, jnp.int32(Status.NON_FINITE)),
            products=proposal.products,
            trials=search.trials,
            value=point.value.astype(space.dtype),
            grad=refill(state.grad, jax.tree.leaves(_tree(space, params, point.gradient))),
            steepest=steepest,
            step=state.step + 1,
        )

    def _next_radius(self, radius: jax.Array, length: jax.Array, search: _Search) -> jax.Array:
        tried = length * _SHRINK ** (search.trials - 1).astype(length.dtype)
        held = jnp.where(search.trials == 1, radius, tried)
        grown = jnp.where(search.share >= _GOOD, jnp.maximum(held, _GROW * tried), held)
        radius = jnp.where(search.accepted & (search.share >= _POOR), grown, _SHRINK * tried)
        least = jnp.sqrt(jnp.finfo(radius.dtype).tiny)
        return jnp.clip(radius, least, jnp.asarray(self.max_radius, radius.dtype))


def _backtrack(
    loss: Loss, params: Any, space: Space, gradient: Vector, proposal: Proposal, is_sound: jax.Array
) -> _Search:
    """Try the step, and then shorter ones along it: a loss costs far less than another solve."""
    leaves, structure = take_apart(params)
    start = [jnp.asarray(leaves[position]) for position in space.positions]

    def loss_at(counted: list[jax.Array]) -> jax.Array:
        moved = dict(zip(space.positions, counted, strict=True))
        return loss(structure.build([moved.get(*pair) for pair in enumerate(leaves)]))

    def evaluate(updates: list[jax.Array], counted: list[jax.Array]) -> _Point:
        value, slopes = jax.value_and_grad(loss_at)(counted)
        masked = space.to_leaves(space.from_leaves(slopes))
        return _Point(
            updates, value, [x.astype(p.dtype) for x, p in zip(masked, start, strict=True)]
        )

    # Not H.value: that is in true float32, and the comparison must be of like with like.
    origin = evaluate(list(map(jnp.zeros_like, start)), start)
    noise = 4 * jnp.finfo(origin.value.dtype).eps * jnp.abs(origin.value).astype(space.dtype)

    def attempt(search: _Search) -> _Search:
        scale = _SHRINK ** search.trials.astype(space.dtype)
        wanted = space.to_leaves(vectors.scale(scale, proposal.step))
        updates = [_round(x, p.dtype) for x, p in zip(wanted, start, strict=True)]
        ends = [_round(_wide(p) + _wide(u), p.dtype) for p, u in zip(start, updates, strict=True)]
        point = evaluate(updates, ends)

        # What rounding has left of the step, since the rest cannot keep a promise.
        taken = space.from_leaves([_wide(e) - _wide(p) for e, p in zip(ends, start, strict=True)])
        promised = -vectors.dot(gradient, taken) - scale**2 * proposal.curvature / 2
        promised = jnp.maximum(promised, 0) + noise
        gained = (_wide(origin.value) - _wide(point.value)).astype(space.dtype) + noise
        share = jnp.where(promised > 0, gained / jnp.where(promised > 0, promised, 1), 1)
        size = vectors.norm(space.from_leaves(point.gradient)) + vectors.norm(taken)
        is_finite = jnp.isfinite(point.value) & jnp.isfinite(size)
        accepted = is_finite & (point.value <= origin.value) & (share >= _ENOUGH)
        return _Search(vectors.select(accepted, point, origin), search.trials + 1, accepted, share)

    return repeat(
        lambda search: is_sound & ~search.accepted & (search.trials < _MOST_TRIALS),
        attempt,
        _Search(origin, jnp.zeros((), jnp.int32), jnp.zeros((), bool), jnp.zeros((), space.dtype)),
    )


def _wide(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float32) if array.dtype.itemsize < 4 else array


def _round(array: jax.Array, dtype: Any) -> jax.Array:
    """A cast that XLA cannot skip, as it may one that the loss undoes."""
    bits = jnp.finfo(array.dtype).nexp, jnp.finfo(dtype).nmant
    return jax.lax.reduce_precision(array, *bits).astype(dtype)


def _tree(space: Space, params: Any, counted: list[jax.Array] | None = None) -> Any:
    """A tree like the gradient of params, which is zero but for the given leaves that count."""
    leaves, structure = take_apart(params)
    by_path, template = dict(zip(structure.paths, leaves, strict=True)), space.template
    if len(leaves) != len(template.types):  # an NNX object with other variables than Param
        leaves = [by_path[path] for path in template.structure.paths]
    given = dict(zip(template.positions, counted, strict=True)) if counted else {}
    return template.structure.build(
        [
            given[place] if place in given else jnp.zeros_like(leaf) if is_array(leaf) else None
            for place, leaf in enumerate(leaves)
        ]
    )
