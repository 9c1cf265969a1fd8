"""`funm`: a function of a matrix times a vector, from Lanczos steps on a basis of bounded size."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators import interface
from hvp._operators.base import Operator
from hvp._operators.wrapped import TracedScalarFunction
from hvp._params import packing, vectors
from hvp._params.space import Space, Vector
from hvp._params.vectors import matmul
from hvp._results.archive import FilePath
from hvp._results.base import Result
from hvp._results.status import RUNNING, Status, warn
from hvp._runtime.caches import jit
from hvp._runtime.types import Array, Key, PyTree, Scalar
from hvp._solvers.core import arguments, derivatives, recurrence
from hvp._solvers.core.driver import run
from hvp._solvers.core.recurrence import Chain
from hvp._solvers.core.solver import Solver, first_status, when
from hvp._solvers.core.watch import read_watch, sized_as_before
from hvp._solvers.tridiagonal import Spectrum, length_of

_LEAST_CAPACITY, _MOST_CAPACITY = 24, 96
_USUAL_STEPS, _MOST_STEPS = 2048, 8192  # whose tridiagonal matrix is diagonalized whole
_FEWEST_STEPS = 12
_NOISE_IN_EPS = 0.1  # how far a product's rounding moves the eigenvalues
_SIZES = (32, 128, 512, 1024, 2048, 4096, 8192)  # to which that is padded


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class FunmResult(Result):
    """`x` in the form of `b`, and an estimate of its relative `error`.

    For a block, `error`, `converged` and `status` have one entry a column.
    """

    _kind = "funm"
    _special = ("x",)

    x: PyTree
    error: jax.Array
    converged: jax.Array
    status: jax.Array

    def _pack(self) -> dict[str, Any]:
        return packing.pack_tree("x", self.x)

    @classmethod
    def _unpack(cls, saved: dict[str, Any]) -> dict[str, Any]:
        return {"x": packing.unpack_tree("x", saved)}


class Inputs(NamedTuple):
    b: Vector  # a block
    f: TracedScalarFunction
    damping: Array
    tol: Array
    eps: Array
    max_products: Array  # for each column


class Column(NamedTuple):
    chain: Chain
    alpha: jax.Array
    beta: jax.Array
    basis: Vector
    coordinates: jax.Array  # of each row of the basis, in the Lanczos vectors
    x: Vector  # once the column has ended
    length: jax.Array  # of b
    error: jax.Array
    status: jax.Array


class State(NamedTuple):
    columns: Column
    steps: jax.Array
    rows: jax.Array  # of each basis that are in use
    next_review: jax.Array
    products: jax.Array
    done: jax.Array


class _Verdict(NamedTuple):
    weights: jax.Array
    error: jax.Array
    status: jax.Array
    rotation: jax.Array  # whose rows give a smaller basis


@dataclass(frozen=True)
class MatrixFunction(Solver):
    name = "funm"

    space: Space
    width: int
    capacity: int
    most_steps: int

    @property
    def block_width(self) -> int:
        return self.width

    def init(self, inputs: Inputs, start: Vector | None) -> State:
        def begin(b: Vector) -> Column:
            def zeros(*shape: int) -> jax.Array:
                return jnp.zeros(shape, self.space.dtype)

            rows, steps = self.capacity, self.most_steps
            chain, basis = recurrence.begin(self.space, b, None), vectors.zeros(self.space, rows)
            small = zeros(rows, steps), self.space.zeros(), vectors.norm(b), zeros() + np.inf
            return Column(chain, zeros(steps), zeros(steps), basis, *small, jnp.int32(RUNNING))

        none = jnp.int32(0)
        return State(jax.vmap(begin)(inputs.b), none, none, none + 2, none, jnp.bool_(False))

    def request(self, inputs: Inputs, state: State) -> Vector:
        return state.columns.chain.vector

    def step(self, inputs: Inputs, state: State, product: Vector) -> State:
        def extend(column: Column, product: Vector) -> Column:
            basis = vectors.set_row(column.basis, state.rows, column.chain.vector)
            chain, (alpha, beta, _) = recurrence.extend(column.chain, state.steps, product)
            return column._replace(
                chain=chain,
                alpha=column.alpha.at[state.steps].set(alpha),
                beta=column.beta.at[state.steps].set(beta),
                basis=basis,
                coordinates=column.coordinates.at[state.rows, state.steps].set(1),
            )

        return state._replace(
            columns=jax.vmap(extend)(state.columns, product),
            steps=state.steps + 1,
            rows=state.rows + 1,
            products=state.products + self.width,
        )

    def review_is_due(self, state: State) -> jax.Array:
        return (state.steps >= state.next_review) & ~state.done

    def review(self, inputs: Inputs, state: State) -> State:
        columns, steps, kept = state.columns, state.steps, self.capacity // 2
        is_full = state.rows == self.capacity
        sizes = [size for size in _SIZES if size <= self.most_steps]
        judges = [functools.partial(self._judge, size, inputs, steps, is_full) for size in sizes]
        which = jnp.sum(steps > np.array(sizes, np.int32), dtype=np.int32)
        # A column that has ended keeps its verdict, or all would have to pass at the same step.
        is_open = columns.status == RUNNING
        which = jnp.where(is_open | is_full, which, len(judges))  # a resumed run needs every basis
        weights, error, status, rotation = jax.lax.map(
            lambda small: jax.lax.switch(small[0], [*judges, self._no_verdict], *small[1:]),
            (which, columns.alpha, columns.beta, columns.coordinates),
        )
        status = first_status(
            (~is_open, columns.status),
            (columns.length == 0, Status.CONVERGED),
            (~jnp.isfinite(columns.length), Status.NON_FINITE),
            (True, status),
        )
        error = jnp.where(is_open, jnp.where(columns.length == 0, 0, error), columns.error)
        columns, ends = columns._replace(error=error, status=status), is_open & (status != RUNNING)
        answers = jax.vmap(_answer)
        x = when(ends.any(), lambda x: answers(columns._replace(x=x), weights, ends), columns.x)
        columns = columns._replace(x=x)

        def shrink(column: Column, rotation: jax.Array) -> Column:
            whole = jnp.pad(rotation, ((0, self.capacity - kept), (0, 0)))
            return column._replace(
                basis=vectors.rotate(self.space, rotation, column.basis),
                coordinates=matmul(whole, column.coordinates),
            )

        columns = when(is_full, lambda x: jax.vmap(shrink)(x, rotation), columns)
        rows = jnp.where(is_full, kept, state.rows)
        stride = jnp.minimum(jnp.maximum(4, steps // 8), self.capacity - rows)
        following = jnp.minimum(steps + stride, inputs.max_products)
        return State(columns, steps, rows, following, state.products, (status != RUNNING).all())

    def _no_verdict(self, alpha: jax.Array, *_: jax.Array) -> _Verdict:
        rotation = jnp.zeros((self.capacity // 2, self.capacity), alpha.dtype)
        return _Verdict(rotation[0], rotation[0, 0], jnp.int32(RUNNING), rotation)

    def _judge(
        self, size: int, inputs: Inputs, steps: jax.Array, is_full: jax.Array, *small: jax.Array
    ) -> _Verdict:
        alpha, beta, coordinates = (array[..., :size] for array in small)
        norm = (jnp.abs(alpha) + beta).max()
        f, noise = inputs.f, _NOISE_IN_EPS * inputs.eps * norm
        now = Spectrum.of(alpha, beta, steps, inputs.damping, noise)
        earlier = Spectrum.of(alpha, beta, jnp.maximum(3 * steps // 4, 1), inputs.damping, noise)
        wanted = now.weights(f)
        weights, length = matmul(coordinates, wanted), length_of(wanted)

        def relative(error: jax.Array) -> jax.Array:
            return jnp.where(error == 0, 0, error / length)

        # At first f may vanish, or be a polynomial, on all eigenvalues that have been met.
        is_early = steps < jnp.where(length == 0, 4 * _FEWEST_STEPS, _FEWEST_STEPS)
        has_ended = ((beta <= 10 * noise) & (np.arange(size, dtype=np.int32) < steps)).any()
        change = jnp.where(
            is_early & ~has_ended, np.inf, 2 * length_of(wanted - earlier.weights(f))
        )
        between, worst_points = now.between(f, beta, inputs.eps)
        to_come = relative(jnp.maximum(change + now.hidden(f, beta, 10 * noise), between))
        dropped = length_of(wanted - matmul(weights, coordinates))
        floor = relative(dropped + now.rounding(f, noise)) + inputs.eps
        error = jnp.maximum(jnp.maximum(to_come, floor), relative(now.near_zero(f, noise)))
        status = first_status(
            (~jnp.isfinite(length), Status.NON_FINITE),
            (error <= inputs.tol, Status.CONVERGED),
            (to_come <= floor, Status.STAGNATED),
            (steps >= inputs.max_products, Status.MAX_PRODUCTS),
        )

        def leading_directions(_: jax.Array) -> jax.Array:
            changes = matmul(coordinates, now.future_changes(f, worst_points))
            present = weights / jnp.where(length > 0, length, 1) * size**0.5
            spanning = jnp.nan_to_num(jnp.concatenate([present[:, None], changes], axis=1))
            spanning = jnp.pad(spanning, ((0, 0), (0, max(0, self.capacity - size))))
            axes = jnp.linalg.svd(spanning, full_matrices=False)[0]
            return axes[:, : self.capacity // 2].T

        unused = self._no_verdict(alpha).rotation
        return _Verdict(weights, error, status, when(is_full, leading_directions, unused))

    def finish(self, inputs: Inputs, state: State) -> tuple[PyTree, ...]:
        columns = state.columns
        error = jnp.where(columns.status == Status.NON_FINITE, jnp.nan, columns.error)
        converged = columns.status == Status.CONVERGED
        return converged.all(), state.products, columns.x, error, converged, columns.status

    def reopen(self, inputs: Inputs, state: State, multiply: object) -> State:
        """Judged again, since the tolerance, the budget or even f may have changed."""
        return _reopened(state)


@functools.partial(jit, donate_argnums=0)
def _reopened(state: State) -> State:
    columns = state.columns._replace(status=jnp.full_like(state.columns.status, RUNNING))
    following, done = jnp.maximum(state.steps, 1), state.done & False
    return state._replace(columns=columns, next_review=following, done=done)


def _answer(column: Column, weights: jax.Array, ends: jax.Array) -> Vector:
    weights = jnp.where(column.length == 0, 0, column.length * weights)
    weights = jnp.where(column.status == Status.NON_FINITE, jnp.nan, weights)
    return jax.tree.map(
        functools.partial(jnp.where, ends), vectors.combine(weights, column.basis), column.x
    )


def funm(
    A: Operator | Array,
    f: Callable[[jax.Array], jax.Array],
    b: PyTree,
    *,
    damping: Scalar | PyTree = 0.0,
    tol: Scalar | None = None,
    max_products: int | None = None,
    key: Key | None = None,
    progress: bool | None = None,
    checkpoint: FilePath | None = None,
    checkpoint_every: int | None = None,
) -> FunmResult:
    """f(A + damping·I)·b, where f acts on the eigenvalues.

    It is the Lanczos approximation ‖b‖·V·f(T)·e₁ of Druskin and Knizhnerman (1989), from true
    float32 products. However many steps it takes, it holds at most 96 basis vectors for each
    column of b. `.error` covers the steps not taken, what that limit loses, and rounding. It judges
    f over the spectrum's whole interval, and sees features as narrow as 1/65,000 of that.

    That interval ends one residual beyond the outermost Ritz values, and f is not judged outside
    it. If f is not finite on the spectrum, `.x` is NaN. If rounding keeps it from `tol`, the status
    is `STAGNATED`.

    Args:
        A: An `Operator` or a symmetric matrix.
        f: A function of one number, written with `jax.numpy`, such as `jax.lax.rsqrt`.
        b: A flat vector, a tree, or an `(n, k)` block.
        damping: Added to the diagonal: a number, or anything else that `A.shift` takes.
        tol: The relative error of x to reach. By default as for `cg`.
        max_products: For each column. By default 2,048, and at most 8,192.
        key: Accepted as by every solver. This one draws nothing.
        progress: Whether to show a bar. By default, at a terminal or in a notebook.
        checkpoint: A folder to save the run's state in, and to resume from if it holds one.
        checkpoint_every: The products between two saves. By default, one every five minutes.

    Example:
        >>> import jax.numpy as jnp
        >>> A = jnp.diag(jnp.array([1.0, 4.0, 9.0]))
        >>> [round(entry, 3) for entry in funm(A, jnp.sqrt, jnp.ones(3)).x.tolist()]
        [1.0, 2.0, 3.0]
    """
    A, shift = arguments.damped(arguments.symmetric_operator(A), damping)
    A = interface.exact(A) or A
    space = interface.space_of(A)
    arguments.seed(key)
    limit = arguments.budget(max_products, _USUAL_STEPS, least=2)
    if limit > _MOST_STEPS:
        raise ValueError(f"max_products is {limit:,}, but funm takes at most {_MOST_STEPS:,}.")
    given, form, count = arguments.right_hand_side(space, b)
    width = count or 1
    inputs = Inputs(
        given if count else vectors.as_block(given),
        TracedScalarFunction(f, A.dtype, "f"),
        shift,
        arguments.tolerance(tol, A),
        np.array(A.eps, A.dtype),
        np.array(limit, np.int32),
    )
    watch = read_watch(A, "funm", None, progress, checkpoint, checkpoint_every)
    work = recurrence.work_vectors(A) + 3
    fitting = 2 * (arguments.affordable_vectors(A) // width - work) // 3  # half again, to shrink it
    capacity = max(_LEAST_CAPACITY, min(fitting // 8 * 8, _MOST_CAPACITY))
    remedy = "pass fewer columns of b at once" if width > 1 else "choose fewer entries with wrt"
    interface.reserve(A, width * (3 * capacity // 2 + work), "funm", remedy)
    steps = next(size for size in _SIZES if size >= max(limit, _USUAL_STEPS))
    solver = MatrixFunction(space, width, capacity, steps)
    solver = sized_as_before(solver, watch.saved_options(), "capacity")
    ok, products, *columns = run(solver, A, inputs, None, watch, derivatives.refused("funm"))
    x, error, converged, status = columns if count else vectors.only_row(columns)
    if fetched := arguments.fetch(status, error, inputs.tol):
        _report(A, *map(np.max, fetched))
    return FunmResult(ok, products, space.from_vector(x, form), error, converged, status)


def _report(A: Operator, status: int, error: float, tol: float) -> None:
    standing = f"at an error of about {error:.2g}, above tol={tol:.2g}"
    if status == Status.NON_FINITE:
        arguments.warn_of_nan(
            A,
            "funm met NaN or infinity: in b, in a product, or in f at an eigenvalue, such as the "
            "root of a negative one. For that, raise damping.",
        )
    elif status == Status.MAX_PRODUCTS:
        warn(f"funm reached max_products {standing}. Raise max_products, damping or tol.")
    elif status == Status.STAGNATED:
        warn(
            f"funm stopped {standing}. Either f magnifies the products' rounding that much, or it "
            "is not smooth.",
            arguments.noise_advice(A, "tol or damping"),
        )
