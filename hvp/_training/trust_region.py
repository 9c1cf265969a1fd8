"""A step that lowers the model gᵀs + ½·sᵀHs within a radius, and its trial on the loss itself."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators import interface
from hvp._operators.curvature import Hessian
from hvp._operators.interface import space_of
from hvp._operators.structured import CheapOnly
from hvp._params import vectors
from hvp._params.space import Space, Vector
from hvp._results.status import Status
from hvp._runtime.caches import jit
from hvp._runtime.types import Scalar
from hvp._solvers.cg import cg
from hvp._solvers.eigsh import eigsh
from hvp._training.transformation import repeat

_SHORT_STEP = 1e-2  # of the radius; a Newton step below it means that a stationary point is near


class Proposal(NamedTuple):
    step: Vector
    curvature: jax.Array  # sᵀHs
    gain: jax.Array  # by how much the model falls
    status: jax.Array
    products: jax.Array

    @property
    def is_sound(self) -> jax.Array:
        return self.status != Status.NON_FINITE


def _propose(
    H: Hessian,
    max_products: int,
    radius: jax.Array,
    tol: Scalar | None,
    steepest: jax.Array,
    key: jax.Array,
) -> tuple[Proposal, jax.Array]:
    """A step, and the largest norm of a gradient so far, which scales the default `tol`."""
    space = space_of(H)
    gradient = space.to_vector(H.gradient, "gradient")[0]
    slope = vectors.norm(gradient)
    steepest = jnp.where(jnp.isfinite(slope), jnp.maximum(steepest, slope), steepest)
    if tol is None:
        forcing = jnp.sqrt(slope / jnp.where(steepest > 0, steepest, 1))
        tol = jnp.maximum(jnp.minimum(forcing, 0.1), H.eps ** (2 / 3))

    descent = space.from_vector(vectors.scale(-1, gradient), space.template)
    # The loss itself will judge the step, so no true float32 product is spent on certifying it.
    solved = cg(CheapOnly(H), descent, radius=radius, tol=tol, max_products=max_products)
    step, product = (space.to_vector(tree, "step")[0] for tree in (solved.x, H @ solved.x))
    curvature = vectors.dot(step, product)
    gain = -vectors.dot(gradient, step) - curvature / 2
    status = jnp.where(jnp.isfinite(H.value), solved.status, jnp.int32(Status.NON_FINITE))
    newton = Proposal(step, curvature, gain, status, solved.products + 1)

    # Conjugate gradients see only the eigenvectors that the gradient overlaps. So they can lead
    # to a saddle point, and once there see nothing at all.
    is_short = vectors.norm(step) <= _SHORT_STEP * radius
    is_futile = gain <= jnp.finfo(space.dtype).eps * jnp.abs(H.value)
    proposal = jax.lax.cond(
        newton.is_sound & (is_short | is_futile),
        lambda: _escape(H, max_products, gradient, radius, key, newton),
        lambda: newton,
    )
    return proposal, steepest


# Compiled even for an eager caller, or the solvers would warn of stopping early, which is intended.
propose = jit(_propose, static_argnums=1, overlaps=interface.may_overlap_kernels)


def _escape(
    H: Hessian,
    max_products: int,
    gradient: Vector,
    radius: jax.Array,
    key: jax.Array,
    newton: Proposal,
) -> Proposal:
    """The step to the boundary along the most negative curvature, if it beats Newton's."""
    # The top of the spectrum sets the noise. A Ritz value beyond it is truly negative curvature,
    # whether or not it has converged.
    which = "both" if H.shape[0] > 1 else "smallest"
    ends = eigsh(CheapOnly(H), 1, which=which, tol=0.1, max_products=max_products, key=key)
    lowest, direction = ends.values[-1], space_of(H).to_vector(ends.vector(-1), "vector")[0]
    is_negative = lowest < -4 * H.eps * jnp.max(jnp.abs(ends.values))

    slope = vectors.dot(gradient, direction)
    step, curvature = (
        vectors.scale(jnp.where(slope > 0, -radius, radius), direction),
        lowest * radius**2,
    )
    gain = radius * jnp.abs(slope) - curvature / 2
    escape = Proposal(step, curvature, gain, jnp.int32(Status.NEGATIVE_CURVATURE), ends.products)
    chosen = vectors.select(is_negative & (gain > newton.gain), escape, newton)
    # At a zero gradient, only this search may have shown that the Hessian is not finite.
    status = jnp.where(ends.status == Status.NON_FINITE, ends.status, chosen.status)
    return chosen._replace(status=status, products=newton.products + ends.products)


Leaves = list[jax.Array]  # those that count, each in its own dtype

SHRINK = 0.25
_ENOUGH = 0.1  # of the decrease that the model promised
_MOST_TRIALS = 6


class Point(NamedTuple):
    updates: Leaves
    value: jax.Array
    gradient: Leaves


class Search(NamedTuple):
    point: Point  # the accepted one, and until then the start
    accepted: jax.Array
    trials: jax.Array
    share: jax.Array  # of the promised decrease, at the last trial
    goes_on: jax.Array


def backtrack(
    loss: Callable[[Leaves], jax.Array], space: Space, start: Leaves, proposal: Proposal
) -> Search:
    """A shorter step costs one gradient, which is far less than another solve."""
    evaluate = jax.value_and_grad(loss)

    def attempt(search: Search) -> Search:
        updates, end = _move(space, start, proposal.step, search.trials)
        return _judge(space, search, proposal, start, end, Point(updates, *evaluate(end)))

    # The start is evaluated anew: the Hessian's value is in true float32, and the trials are not.
    return repeat(lambda search: search.goes_on, attempt, _begin(space, proposal, *evaluate(start)))


def noise(value: jax.Array) -> jax.Array:
    """The change in a loss that rounding alone can explain."""
    return 4 * float(jnp.finfo(value.dtype).eps) * jnp.abs(_wide(value))


_over_space = functools.partial(jit, static_argnums=0)


@_over_space
def _begin(space: Space, proposal: Proposal, value: jax.Array, gradient: Leaves) -> Search:
    origin = Point(list(map(jnp.zeros_like, gradient)), value, _masked(space, gradient))
    return Search(
        origin, jnp.bool_(False), jnp.int32(0), jnp.zeros((), space.dtype), proposal.is_sound
    )


@_over_space
def _move(space: Space, start: Leaves, step: Vector, trials: jax.Array) -> tuple[Leaves, Leaves]:
    """The updates, and the very leaves that `optax.apply_updates` will make of them."""
    wanted = space.to_leaves(vectors.scale(SHRINK ** trials.astype(space.dtype), step))
    updates = [_round(x, leaf.dtype) for x, leaf in zip(wanted, start, strict=True)]
    pairs = zip(start, updates, strict=True)
    return updates, [_round(_wide(leaf) + _wide(update), leaf.dtype) for leaf, update in pairs]


@_over_space
def _judge(
    space: Space, search: Search, proposal: Proposal, start: Leaves, end: Leaves, point: Point
) -> Search:
    origin, point = search.point, point._replace(gradient=_masked(space, point.gradient))
    # The model is asked about the step as it is after rounding to the parameters' dtypes.
    taken = space.from_leaves(
        [_wide(new) - _wide(old) for new, old in zip(end, start, strict=True)]
    )
    curvature = SHRINK ** (2 * search.trials.astype(space.dtype)) * proposal.curvature
    promised = -vectors.dot(space.from_leaves(origin.gradient), taken) - curvature / 2
    promised = jnp.maximum(promised, 0) + noise(origin.value)
    gained = _wide(origin.value) - _wide(point.value) + noise(origin.value)
    share = jnp.where(promised > 0, gained / jnp.where(promised > 0, promised, 1), 1)

    is_finite = jnp.stack([jnp.isfinite(x).all() for x in (point.value, *point.gradient, *end)])
    accepted = is_finite.all() & (point.value <= origin.value) & (share >= _ENOUGH)
    trials = search.trials + 1
    goes_on = ~accepted & (trials < _MOST_TRIALS)
    point = vectors.select(accepted, point, origin)
    return Search(point, accepted, trials, share.astype(space.dtype), goes_on)


def _masked(space: Space, leaves: Leaves) -> Leaves:
    masked = space.to_leaves(space.from_leaves(leaves))
    return [x.astype(leaf.dtype) for x, leaf in zip(masked, leaves, strict=True)]


def _wide(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float32) if array.dtype.itemsize < 4 else array


def _round(array: jax.Array, dtype: np.dtype) -> jax.Array:
    """A cast that always rounds. XLA may skip a plain one if the loss casts the result back."""
    bits = jnp.finfo(array.dtype).nexp, jnp.finfo(dtype).nmant
    return jax.lax.reduce_precision(array, *bits).astype(dtype)
