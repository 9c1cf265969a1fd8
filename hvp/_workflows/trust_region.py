"""A step that lowers the quadratic model gᵀs + ½·sᵀHs within a radius."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hvp._caches import jit
from hvp._operators.curvature import Hessian
from hvp._params.space import Vector
from hvp._results.status import Status
from hvp._solvers import vectors
from hvp._solvers.cg import cg
from hvp._solvers.eigsh import eigsh

_SHORT_STEP = 1e-2  # of the radius; a Newton step below it means that a stationary point is near


class Proposal(NamedTuple):
    step: Vector
    curvature: jax.Array  # sᵀHs
    status: jax.Array
    products: jax.Array

    def gain(self, gradient: Vector) -> jax.Array:
        """By how much the model falls."""
        return -vectors.dot(gradient, self.step) - self.curvature / 2


def _propose(
    H: Hessian, max_products: int, gradient: Vector, radius: Any, tol: Any, key: jax.Array
) -> Proposal:
    space = H._space
    descent = space.from_vector(vectors.scale(-1, gradient), space.template)
    solved = cg(H, descent, radius=radius, tol=tol, max_products=max_products)
    step, product = (space.to_vector(tree, "step")[0] for tree in (solved.x, H @ solved.x))
    newton = Proposal(step, vectors.dot(step, product), solved.status, solved.products + 1)

    # Conjugate gradients see only the eigenvectors that the gradient overlaps. So they can lead
    # to a saddle point, and once there see nothing at all.
    is_short = vectors.norm(step) <= _SHORT_STEP * radius
    is_futile = newton.gain(gradient) <= jnp.finfo(space.dtype).eps * jnp.abs(H.value)
    return jax.lax.cond(
        is_short | is_futile,
        lambda: _escape(H, max_products, gradient, radius, key, newton),
        lambda: newton,
    )


# Compiled also for an eager caller, so that the solvers do not warn: stopping early is the method.
propose = jit(_propose, static_argnums=1)


def _escape(
    H: Hessian, max_products: int, gradient: Vector, radius: Any, key: jax.Array, newton: Proposal
) -> Proposal:
    """The step to the boundary along the most negative curvature, if it beats Newton's."""
    # The top of the spectrum sets the noise. Any Ritz value below that is truly negative curvature,
    # whether or not it has converged.
    which = "both" if H.shape[0] > 1 else "smallest"
    ends = eigsh(H, 1, which=which, tol=0.1, max_products=max_products, key=key)
    lowest, direction = ends.values[-1], H._space.to_vector(ends.vector(-1), "vector")[0]
    is_negative = lowest < -4 * H.eps * jnp.max(jnp.abs(ends.values))

    downhill = jnp.where(vectors.dot(gradient, direction) > 0, -radius, radius)
    status = jnp.int32(Status.NEGATIVE_CURVATURE)
    escape = Proposal(vectors.scale(downhill, direction), lowest * radius**2, status, ends.products)
    is_better = is_negative & (escape.gain(gradient) > newton.gain(gradient))
    chosen = vectors.select(is_better, escape, newton)
    # A zero gradient takes no product, so only the search can tell that the Hessian is not finite.
    status = jnp.where(ends.status == Status.NON_FINITE, ends.status, chosen.status)
    return chosen._replace(status=status, products=newton.products + ends.products)
