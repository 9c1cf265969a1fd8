"""A step that lowers the quadratic model gᵀs + ½·sᵀHs within a radius."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from hvp._operators import interface
from hvp._operators.curvature import Hessian
from hvp._operators.interface import space_of
from hvp._operators.structured import CheapOnly
from hvp._params import vectors
from hvp._params.space import Vector
from hvp._results.status import Status
from hvp._runtime.caches import jit
from hvp._runtime.types import Scalar
from hvp._solvers.cg import cg
from hvp._solvers.eigsh import eigsh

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
