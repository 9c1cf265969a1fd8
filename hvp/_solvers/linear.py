"""The caller's side of `cg` and `minres`: arguments, derivative, warnings and result."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators import interface
from hvp._operators.base import Operator
from hvp._operators.interface import space_of
from hvp._operators.wrapped import TracedFunction
from hvp._params import packing, vectors
from hvp._params.forms import ArrayForm, Form, Template
from hvp._params.space import Space, Vector
from hvp._results.base import Result
from hvp._results.status import Status, warn
from hvp._runtime.checksums import checksum
from hvp._runtime.noise import rounding_noise
from hvp._runtime.types import Array, Key, PyTree, Scalar
from hvp._solvers.core import arguments, derivatives
from hvp._solvers.core.driver import run
from hvp._solvers.core.watch import Watch, read_watch
from hvp._solvers.refinement import Inputs, LinearSolver, Solution
from hvp._solvers.sample_preconditioner import Sampled, from_sample

Preconditioner = Operator | Array | Callable[[PyTree], PyTree] | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class SolveResult(Result):
    """The solution `x` of a linear system, in the form of `b`.

    `residual` is recomputed and relative to ‖b‖. `direction` is a unit vector of negative
    curvature if `cg` met one, and zero if not; `minres` has None. For a block of right-hand sides
    `residual`, `converged` and `status` have one entry a column.
    """

    _kind = "solve"
    _special = ("x", "direction")

    x: PyTree
    direction: PyTree
    residual: jax.Array
    converged: jax.Array
    status: jax.Array

    def _pack(self) -> dict[str, Any]:
        return packing.pack_tree("x", self.x) | packing.pack_tree("direction", self.direction)

    @classmethod
    def _unpack(cls, saved: dict[str, Any]) -> dict[str, Any]:
        return {name: packing.unpack_tree(name, saved) for name in cls._special}


def solve(
    method: type[LinearSolver],
    A: Operator | Array,
    b: PyTree,
    *,
    damping: Scalar | PyTree,
    tol: Scalar | None,
    x0: PyTree,
    preconditioner: Preconditioner,
    radius: Scalar | None,
    max_products: int | None,
    key: Key | None,
    watching: tuple[Any, Any, Any],
) -> SolveResult:
    A = arguments.operator(A)
    space = space_of(A)
    arguments.seed(key)
    watch = read_watch(A, method.name, None, *watching)
    (A, shift), tol = arguments.damped(A, damping), arguments.tolerance(tol, A)
    limit = None if max_products is None else arguments.budget(max_products, 0)
    radius = _radius(radius, space)
    vector, form, columns = arguments.right_hand_side(space, b)
    start = None if x0 is None else _first_guess(space, x0, vector)
    M: Operator | Sampled | None = read_preconditioner(preconditioner, space, form, damping)
    if M is None and radius is None:  # A preconditioner bends the path to a boundary.
        M = from_sample(A, shift, columns or 1, method.work_vectors * (columns or 1), limit)
    outcome = solution(method, A, vector, shift, tol, limit, M, watch, start, radius)
    x = space.from_vector(outcome.x, form)
    direction = None if outcome.direction is None else space.from_vector(outcome.direction, form)
    _, _, residual, converged, status, ok, products = outcome
    report(method.name, A, (ok, status, residual, tol), radius, preconditioner)
    return SolveResult(ok, products, x, direction, residual, converged, status)


def solution(
    method: type[LinearSolver],
    A: Operator,
    b: Vector,
    damping: Array,
    tol: Array,
    max_products: int | None,
    preconditioner: Operator | Sampled | None,
    watch: Watch,
    start: Vector | None = None,
    radius: Array | None = None,
) -> Solution:
    """For arguments that have been read, and a vector or a block as A's space stores it."""
    space = space_of(A)
    columns = len(b[0]) if b[0].ndim > len(space.piece_shapes[0]) else None
    has_exact, usual = interface.exact(A) is not None, min(max(10 * space.size, 100), 10_000)
    limit = arguments.budget(max_products, 2 * usual if has_exact else usual)
    is_sampled, cost = isinstance(preconditioner, Sampled) or None, None
    if saved := watch.saved_options():
        is_sampled = saved.get("is_sampled")
    if isinstance(preconditioner, Sampled):
        preconditioner, cost = preconditioner if is_sampled else (None, None)
    sample = is_same_sample = None
    if is_sampled and watch.checkpoint:
        sample = np.array(sum(map(checksum, jax.tree.leaves(preconditioner))) % 2**32, np.uint32)
        is_same_sample = np.array(sample == saved.get("sample"))
    inputs = Inputs(
        b=b,
        damping=damping,
        tol=tol,
        eps=np.array(arguments.least_noise(A), space.dtype),
        noise=np.array(A.eps, space.dtype),
        max_products=np.array(min(limit, arguments.MOST_PRODUCTS // (columns or 1)), np.int32),
        patience=np.array(max(usual, limit // 2), np.int32),
        radius=radius,
        preconditioner=preconditioner,
        sample_cost=cost,
        sample=sample,
        is_same_sample=is_same_sample,
    )
    remedy = "pass fewer right-hand sides at once" if columns else "choose fewer entries with wrt"
    interface.reserve(A, method.work_vectors * (columns or 1), method.name, remedy)
    solver = method(space, columns, has_exact, is_sampled)
    return cast(Solution, run(solver, A, inputs, start, watch, functools.partial(_tangent, solver)))


def _radius(radius: Scalar | None, space: Space) -> Any:
    if radius is None or (isinstance(radius, float) and radius == math.inf):
        return None
    return arguments.positive(radius, "radius", space.dtype)


def _first_guess(space: Space, x0: PyTree, b: Vector) -> Vector:
    start, _ = space.to_vector(x0, "x0", block=True)
    if start[0].shape != b[0].shape:
        raise ValueError("x0 must be one vector if b is, and otherwise a block of b's shape.")
    return start


def read_preconditioner(
    given: Preconditioner, space: Space, form: Form, damping: PyTree
) -> Operator | None:
    if given is None:
        return None
    if callable(given) and not isinstance(given, Operator):
        inner = form if isinstance(form, Template) else ArrayForm.FLAT
        return TracedFunction(given, space, inner, rounding_noise(space.dtype), "preconditioner")
    M = arguments.operator(given, "preconditioner")
    if space_of(M).size != space.size:
        raise ValueError(f"preconditioner has shape {M.shape}, but A has size {space.size}.")
    if not M.traceable:
        raise TypeError("preconditioner must be traceable: write it with jax.numpy.")
    return interface.for_compiling(interface.traits_of(M).damped_inverse(damping) or M)


def _tangent(
    solver: LinearSolver,
    primals: tuple[PyTree, ...],
    tangents: tuple[PyTree, ...],
    outcome: Solution,
) -> Solution:
    """(A + damping·I)·dx = db − (dA + d damping·I)·x."""
    (A, inputs, _), (dA, dinputs, _) = primals, tangents

    def multiply(A: Operator, damping: Scalar, x: Vector) -> Vector:
        product = interface.apply(interface.exact(A) or A, x, solver.takes_blocks)
        return vectors.add(product, damping, x)

    def invert(_: Any, right: Vector) -> Vector:
        solved = run(solver, A, inputs._replace(b=right, radius=None))
        # A derivative has no status to tell of failure, so it is NaN unless both solves came close.
        near = jnp.sqrt(jnp.maximum(inputs.tol, inputs.eps))
        is_good = (solved.residual <= near) & (outcome.residual <= near)
        is_good &= outcome.status != Status.BOUNDARY
        factor = jnp.where(is_good, 1, jnp.nan).astype(A.dtype)
        return (jax.vmap(vectors.scale) if solver.takes_blocks else vectors.scale)(factor, solved.x)

    right = derivatives.directional(
        lambda point: vectors.add(point[2], -1, multiply(point[0], point[1], outcome.x)),
        (A, inputs.damping, inputs.b),
        (dA, dinputs.damping, dinputs.b),
    )
    if right is None:
        # Only a solution on the boundary depends on the radius, and that has no formula here.
        is_inside = jnp.all(outcome.converged)
        dx = vectors.scale(jnp.where(is_inside, 0, jnp.nan).astype(A.dtype), outcome.x)
        right = derivatives.directional(lambda r: (r,), inputs.radius, dinputs.radius)
        dx = vectors.zeros_like(dx) if right is None else vectors.scale(right[0], dx)
    else:
        matvec = functools.partial(multiply, A, inputs.damping)
        dx = jax.lax.custom_linear_solve(matvec, right, invert, symmetric=True)
    rest = derivatives.undefined(outcome, dx[0], f"The residual or direction of {solver.name}")
    return rest._replace(x=dx)


def report(
    name: str, A: Operator, ending: Sequence[Array], radius: object, preconditioner: object
) -> None:
    """Warn of what went wrong. `ending` is ok, the statuses, the residuals and tol."""
    fetched = arguments.fetch(*ending)
    if fetched is None:
        return
    statuses, residuals, tol = np.ravel(fetched[1]), np.ravel(fetched[2]), fetched[3]
    if fetched[0]:
        # Products that are off in the same way each time also pass the check of the residual.
        if arguments.least_noise(A) > rounding_noise(A.dtype) and arguments.is_below_noise(tol, A):
            warn(f"{name} cannot vouch for tol={tol:.2g}.", arguments.noise_advice(A))
        return
    has_failed = statuses != Status.CONVERGED
    if radius is not None:
        has_failed &= ~np.isin(statuses, (Status.BOUNDARY, Status.NEGATIVE_CURVATURE))
    status, residual = statuses[has_failed].max(), residuals[has_failed].max()
    if len(statuses) > 1:
        name = f"{name}, for {has_failed.sum()} of {len(statuses)} right-hand sides,"
    standing = f"at a residual of {residual:.2g}, above tol={tol:.2g}"
    if status == Status.NON_FINITE:
        arguments.warn_of_nan(A, f"{name} met NaN or infinity in its inputs or a product.")
    elif status == Status.NEGATIVE_CURVATURE:
        warn(
            f"{name} met negative curvature, along .direction, so the system is not positive "
            "definite. Raise damping, set radius, or use minres."
        )
    elif status == Status.MAX_PRODUCTS:
        warn(
            f"{name} reached max_products {standing}. Raise max_products or damping, or add a "
            "preconditioner.",
            arguments.noise_advice(A) if arguments.is_below_noise(tol, A) else "",
        )
    else:
        doubt = "" if preconditioner is None else ", or the preconditioner is not positive"
        warn(
            f"{name} stagnated {standing}. The system is singular or needs more damping{doubt}, "
            "or tol is out of reach.",
            arguments.noise_advice(A),
        )
