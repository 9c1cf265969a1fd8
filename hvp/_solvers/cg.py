"""`cg`: conjugate gradients, with Steihaug's trust region."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from hvp._operators.base import Operator
from hvp._params import vectors
from hvp._params.space import Vector
from hvp._results.archive import FilePath
from hvp._results.status import Status
from hvp._runtime.types import Array, Key, PyTree, Scalar
from hvp._solvers import linear
from hvp._solvers.core.solver import first_status
from hvp._solvers.linear import Preconditioner, SolveResult
from hvp._solvers.refinement import Column, Inputs, Iterate, LinearSolver


class Recurrence(NamedTuple):
    search: Vector
    rho: jax.Array  # rᵀMr


class ConjugateGradients(LinearSolver):
    name = "cg"
    work_vectors = 10

    def blank(self, zero: Vector) -> Recurrence:
        return Recurrence(zero, jnp.ones((), self.space.dtype))

    def advance(
        self,
        inputs: Inputs,
        iterate: Iterate,
        product: Vector,
        afresh: jax.Array,
        is_bold: jax.Array,
    ) -> tuple[Iterate, jax.Array]:
        x, r, (search, rho) = iterate
        curvature = vectors.dot(search, product)
        is_concave = ~afresh & (curvature <= 0)
        length = jnp.where(afresh | is_concave, 0, rho / curvature)
        leaves = jnp.bool_(False)
        if inputs.radius is not None:
            reach = _reach(x, search, inputs.radius)
            leaves = ~afresh & (is_concave | (length >= reach))
            length = jnp.where(leaves, reach, length)
        x, r = vectors.add(x, length, search), vectors.add(r, -length, product)

        z = self.precondition(inputs, r)
        new_rho = vectors.dot(r, z)
        following = vectors.add(z, jnp.where(afresh, 0, new_rho / rho), search)
        reason = first_status(
            (~jnp.isfinite(new_rho), Status.NON_FINITE),
            (is_concave, Status.NEGATIVE_CURVATURE),
            (leaves, Status.BOUNDARY),
            (new_rho <= 0, Status.STAGNATED),
        )
        return Iterate(
            x, r, Recurrence(vectors.select(is_concave, search, following), new_rho)
        ), reason

    def is_suspect(self, search: Vector, product: Vector) -> jax.Array:
        return vectors.dot(search, product) <= 0

    def direction(self, column: Column) -> Vector:
        search = vectors.unit(column.iterate.recurrence.search)
        is_met = column.status == Status.NEGATIVE_CURVATURE
        return vectors.select(is_met, search, vectors.zeros_like(search))


def _reach(x: Vector, search: Vector, radius: Array) -> jax.Array:
    """The t ≥ 0 at which ‖x + t·search‖ = radius."""
    length = vectors.norm(search)
    inside = vectors.divide(x, radius)
    along = vectors.dot(inside, vectors.divide(search, length))
    room = jnp.maximum(1 - vectors.dot(inside, inside), 0)
    root = jnp.sqrt(along**2 + room)
    return jnp.where(along > 0, room / (root + along), root - along) * radius / length


def cg(
    A: Operator | Array,
    b: PyTree,
    *,
    damping: Scalar | PyTree = 0.0,
    tol: Scalar | None = None,
    x0: PyTree = None,
    preconditioner: Preconditioner = None,
    radius: Scalar | None = None,
    max_products: int | None = None,
    key: Key | None = None,
    progress: bool | None = None,
    checkpoint: FilePath | None = None,
    checkpoint_every: int | None = None,
) -> SolveResult:
    """Solve (A + damping·I)·x = b for a positive definite system, by conjugate gradients.

    The method is from Hestenes and Stiefel, "Methods of conjugate gradients for solving linear
    systems" (1952). It has converged when ‖b − (A + damping·I)·x‖ ≤ tol·‖b‖, recomputed with a true
    float32 product whatever the operator's `precision`. It stops at a direction of negative
    curvature, and returns it. `.x` can be differentiated, which takes one more solve.

    Args:
        A: An `Operator` or a symmetric matrix.
        b: A flat vector, a tree, or an `(n, k)` block of right-hand sides.
        damping: Added to the diagonal: a number, or anything else that `A.shift` takes.
        tol: The relative residual to reach. By default 1e-4, or `A.eps ** (2 / 3)` for float64 and
            for a function with an `eps` of its own.
        x0: A first guess.
        preconditioner: A positive definite approximation of the damped system's inverse: an
            `Operator` (see `nystrom`), a matrix, or a function of one vector in the form of `b`.
            A `KFAC` stands for its own inverse at this damping. Over 64 batches or more, the
            default is one that is built on a sample of them, where that saves time.
        radius: A bound on the Euclidean ‖x‖. The iteration ends where it meets the boundary, and
            follows negative curvature up to it.
        max_products: For each right-hand side, with the product that recomputes the residual.
            By default 10·n, within 100 and 10,000; twice that with cheap products.
        key: Accepted as by every solver. This one draws nothing.
        progress: Whether to show a bar. By default, at a terminal or in a notebook.
        checkpoint: A folder to save the run's state in, and to resume from if it holds one.
        checkpoint_every: The products between two saves. By default, one every five minutes.

    Example:
        >>> import jax.numpy as jnp
        >>> A = jnp.diag(jnp.array([1.0, 2.0, 4.0]))
        >>> [round(entry, 3) for entry in cg(A, jnp.ones(3)).x.tolist()]
        [1.0, 0.5, 0.25]
    """
    return linear.solve(
        ConjugateGradients,
        A,
        b,
        damping=damping,
        tol=tol,
        x0=x0,
        preconditioner=preconditioner,
        radius=radius,
        max_products=max_products,
        key=key,
        watching=(progress, checkpoint, checkpoint_every),
    )
