"""`logdet`: the logarithm of a determinant, by Lanczos quadrature that runs until it is exact.

log(x) is an integral of 1/(x + t) over t. For each t of a grid, the Gauss rule for zᵀ(M + t)⁻¹z
gains one term a step, from the next pivot of T + t = LDLᵀ. That is the recurrence of conjugate
gradients, so it needs no orthogonality and tells its own residual.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators import interface
from hvp._operators.base import Operator
from hvp._params import draws, vectors
from hvp._params.forms import ArrayForm
from hvp._params.space import Space, Vector
from hvp._results.archive import FilePath
from hvp._results.base import Result
from hvp._results.status import RUNNING, Status, warn
from hvp._runtime.caches import jit
from hvp._runtime.types import Array, Key, PyTree, Scalar
from hvp._solvers.cg import cg
from hvp._solvers.core import arguments, derivatives, recurrence
from hvp._solvers.core.driver import probes_at_once, run
from hvp._solvers.core.recurrence import Chain
from hvp._solvers.core.solver import Solver, first_status
from hvp._solvers.core.watch import read_watch, sized_as_before

_STEP = 0.5  # in log t. The trapezoidal rule is then off by exp(−2π²/step), or 1e-17.
_GRID = np.exp(_STEP * np.arange(-100, 101))


class Resolvents(NamedTuple):
    """In units of ‖Mz‖. The shifts are −noise, 0 and then the grid."""

    unit: jax.Array
    first: jax.Array  # zᵀMz
    coupling: jax.Array  # β²/pivot, for each shift
    squared_residual: jax.Array
    later_terms: jax.Array  # the first is left out, since its integral is log(first)
    least_squared_residual: jax.Array  # that MINRES would have at the lowest shift
    is_positive: jax.Array

    @staticmethod
    def start(dtype: np.dtype) -> "Resolvents":
        zero, zeros = jnp.zeros((), dtype), jnp.zeros(len(_GRID) + 2, dtype)
        return Resolvents(zero, zero, zeros, zeros + 1, zeros, zero + 1, jnp.ones((), bool))

    def extended(self, alpha: jax.Array, beta: jax.Array, noise: Array) -> "Resolvents":
        is_first = self.unit == 0
        unit = jnp.where(is_first, jnp.hypot(alpha, beta), self.unit)
        alpha, beta = alpha / unit, beta / unit
        shifts = jnp.concatenate([-noise[None], np.append(0, _GRID).astype(alpha.dtype)])
        pivot = alpha + shifts - self.coupling
        terms = jnp.where(is_first, 0, self.squared_residual / pivot)
        squared = self.squared_residual * jnp.square(beta / pivot)
        return Resolvents(
            unit,
            jnp.where(is_first, alpha, self.first),
            beta * (beta / pivot),
            squared,
            self.later_terms + terms,
            1 / (1 / self.least_squared_residual + 1 / squared[0]),
            self.is_positive & (pivot[0] > 0),
        )

    @property
    def logarithm(self) -> jax.Array:
        """An upper bound, by at most `least_squared_residual`·log(1/noise)."""
        weights = (_STEP * _GRID).astype(self.unit.dtype)
        return jnp.log(self.unit * self.first) - jnp.sum(weights * self.later_terms[2:])

    @property
    def inverse(self) -> jax.Array:
        """zᵀM⁻¹z."""
        return (1 / self.first + self.later_terms[1]) / self.unit


_FEWEST_PROBES, _MOST_AT_ONCE = 16, 8
_LARGEST_EXACT = 64  # up to here the probes are the axes, and nothing is random
_USUAL_BUDGET = 100_000
# A probe has about 1/n of its squared length on each eigenvector. Once its squared residual is
# this share of that, it has met all eigenvalues, and so any that is not positive.
_SHARE_LEFT = 1e-2


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class LogdetResult(Result):
    """The estimate `value`. Its `stderr` covers sampling, the quadrature's bias and rounding."""

    _kind = "logdet"

    value: jax.Array
    stderr: jax.Array
    status: jax.Array


class Inputs(NamedTuple):
    damping: Array
    rtol: Array
    atol: Array
    eps: Array
    max_products: Array
    seed: Array


class Tally(NamedTuple):
    """Over the probes that have finished."""

    probes: jax.Array
    logarithm: jax.Array
    scatter: jax.Array  # the sum of squared deviations from that
    least: jax.Array
    bias: jax.Array
    inverse: jax.Array


class State(NamedTuple):
    chains: Chain
    resolvents: Resolvents
    tally: Tally
    products: jax.Array
    status: jax.Array

    @property
    def done(self) -> jax.Array:
        return self.status != RUNNING


class Outcome(NamedTuple):
    products: jax.Array
    value: jax.Array
    stderr: jax.Array
    status: jax.Array
    slope: jax.Array  # in the damping


@dataclass(frozen=True)
class LogQuadrature(Solver):
    name = "logdet"

    space: Space
    width: int

    @property
    def block_width(self) -> int:
        return self.width

    @property
    def is_exhaustive(self) -> bool:
        return self.space.size <= _LARGEST_EXACT

    def probes(self, seed: Array, first: jax.Array, count: int) -> Vector:
        if not self.is_exhaustive:
            return draws.sign_block(self.space, seed, first, count)
        axes = jax.nn.one_hot(first + np.arange(count, dtype=np.int32), self.space.size)
        return self.space.from_form(ArrayForm.BLOCK, [axes.T.astype(self.space.dtype)])

    def _begin(self, seed: Array, first: jax.Array) -> tuple[Chain, Resolvents]:
        space, probes = self.space, self.probes(seed, first, self.width)
        return jax.vmap(
            lambda z: (recurrence.begin(space, z, None), Resolvents.start(space.dtype))
        )(probes)

    def init(self, inputs: Inputs, start: Vector | None) -> State:
        none, zero = jnp.int32(0), jnp.zeros((), self.space.dtype)
        tally = Tally(none, zero, zero, zero + np.inf, zero, zero)
        return State(*self._begin(inputs.seed, none), tally, none, jnp.int32(RUNNING))

    def request(self, inputs: Inputs, state: State) -> Vector:
        return state.chains.vector

    def step(self, inputs: Inputs, state: State, product: Vector) -> State:
        extend = jax.vmap(recurrence.extend, in_axes=(0, None, 0))
        chains, (alpha, beta, _) = extend(state.chains, state.products, product)
        each = jax.vmap(Resolvents.extended, in_axes=(0, 0, 0, None))
        resolvents = each(state.resolvents, alpha + inputs.damping, beta, inputs.eps)
        state = state._replace(
            chains=chains, resolvents=resolvents, products=state.products + self.width
        )
        is_spent = state.products + self.width > inputs.max_products
        status = first_status(
            (~jnp.isfinite(beta + inputs.damping).all(), Status.NON_FINITE),
            (~resolvents.is_positive.all(), Status.NEGATIVE_CURVATURE),
            (is_spent & ~self._has_settled(state), Status.MAX_PRODUCTS),
        )
        return state._replace(status=status)

    def _has_settled(self, state: State) -> jax.Array:
        left = jnp.finfo(self.space.dtype).eps if self.is_exhaustive else _SHARE_LEFT
        return (state.resolvents.least_squared_residual <= left / self.space.size).all()

    def review_is_due(self, state: State) -> jax.Array:
        return self._has_settled(state) & ~state.done

    def review(self, inputs: Inputs, state: State) -> State:
        tally = self._with_block(inputs, state)
        value, sampling, bias = self._estimate(tally)
        wanted = jnp.maximum(inputs.atol, inputs.rtol * jnp.abs(value))
        # Near a value of 0, rtol would ask for digits that no product has.
        wanted = jnp.maximum(wanted, 4 * inputs.eps * self.space.size)
        has_enough = tally.probes >= (self.space.size if self.is_exhaustive else _FEWEST_PROBES)
        status = first_status(
            (has_enough & (sampling + bias <= wanted), Status.CONVERGED),
            (has_enough & (bias > wanted) & (sampling <= bias), Status.STAGNATED),
            (state.products + self.width > inputs.max_products, Status.MAX_PRODUCTS),
        )
        return State(*self._begin(inputs.seed, tally.probes), tally, state.products, status)

    def _with_block(self, inputs: Inputs, state: State) -> Tally:
        found, before = state.resolvents, state.tally
        logarithms, inverses = jax.vmap(lambda x: (x.logarithm, x.inverse))(found)
        # A change of every eigenvalue by the products' noise, and the logarithms' own rounding.
        rounding = inputs.eps * (found.unit * inverses + jnp.abs(logarithms))
        bias = rounding - jnp.log(inputs.eps) * found.least_squared_residual
        probes = before.probes + self.width
        share = self.width / probes.astype(self.space.dtype)
        apart = logarithms.mean() - before.logarithm
        return Tally(
            probes,
            before.logarithm + share * apart,
            before.scatter + self.width * (logarithms.var() + (1 - share) * apart**2),
            jnp.minimum(before.least, logarithms.min()),
            before.bias + share * (bias.mean() - before.bias),
            before.inverse + share * (inverses.mean() - before.inverse),
        )

    def _estimate(self, tally: Tally) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The value, its standard error from sampling, and a bound on its other errors."""
        size, probes = float(self.space.size), tally.probes.astype(self.space.dtype)
        spread, margin = jnp.sqrt(tally.scatter / (probes - 1)), tally.logarithm - tally.least
        # Widened by about Student's factor, and more if the probes are skewed, as a few outliers
        # make them. The constants give 94 to 97% coverage on χ² of any degrees of freedom.
        skew = jnp.where(margin > 0, jnp.clip(spread / margin - 0.6, 0, 2), 0)
        sampling = spread / probes**0.5 * (1 + 1.3 / (probes - 1) + 2.5 * skew / probes**0.5)
        sampling = jnp.where(probes > 1, sampling, np.inf)
        if self.is_exhaustive:
            sampling = jnp.where(probes == size, 0, np.inf).astype(self.space.dtype)
        return size * tally.logarithm, size * sampling, size * tally.bias

    def finish(self, inputs: Inputs, state: State) -> Outcome:
        # An unfinished block counts only if there is no other.
        is_first = state.tally.probes == 0
        tally = jax.tree.map(
            functools.partial(jnp.where, is_first), self._with_block(inputs, state), state.tally
        )
        value, sampling, bias = self._estimate(tally)
        has_none = (state.status == Status.NON_FINITE) | (state.status == Status.NEGATIVE_CURVATURE)
        numbers = value, sampling + bias, float(self.space.size) * tally.inverse
        value, stderr, slope = (jnp.where(has_none, jnp.nan, x) for x in numbers)
        return Outcome(state.products, value, stderr, state.status, slope)

    def reopen(self, inputs: Inputs, state: State, multiply: object) -> State:
        has_more = state.products + self.width <= inputs.max_products
        goes_on = (state.status == Status.MAX_PRODUCTS) & has_more
        return state._replace(status=jnp.where(goes_on, RUNNING, state.status))


def logdet(
    A: Operator | Array,
    *,
    damping: Scalar | PyTree = 0.0,
    rtol: Scalar = 1e-2,
    atol: Scalar = 0.0,
    max_products: int | None = None,
    key: Key | None = None,
    progress: bool | None = None,
    checkpoint: FilePath | None = None,
    checkpoint_every: int | None = None,
) -> LogdetResult:
    """Estimate log det(A + damping·I), as the mean of zᵀ·log(A + damping·I)·z over random z.

    This is the stochastic Lanczos quadrature of Ubaru, Chen and Saad (2017). Each probe runs in
    true float32 until its quadrature has converged, and holds only a few vectors. The value can be
    differentiated: in a scalar `damping` for free, and in a diagonal or in A for 16 solves. It is
    NaN, and not `.ok`, if the matrix is not positive definite.

    An eigenvalue that is negative, or cannot be told from 0, gives the status `NEGATIVE_CURVATURE`.
    It takes at least 16 probes, and a derivative that needs solves uses only the first 16.

    Args:
        A: An `Operator` or a symmetric matrix.
        damping: Added to the diagonal: a number, or anything else that `A.shift` takes.
        rtol, atol: It stops when `.stderr` is at most `atol` or `rtol`·|value|.
        max_products: By default 100,000.
        key: The source of the probes. The default is fixed.
        progress: Whether to show a bar. By default, at a terminal or in a notebook.
        checkpoint: A folder to save the run's state in, and to resume from if it holds one.
        checkpoint_every: The products between two saves. By default, one every five minutes.

    Example:
        >>> import jax.numpy as jnp
        >>> round(float(logdet(jnp.diag(jnp.array([1.0, 3.0])), damping=1.0).value), 3)  # log 8
        2.079
    """
    A, shift = arguments.damped(arguments.symmetric_operator(A), damping)
    # The noise of cheap products could be larger than the damping.
    A = interface.exact(A) or A
    space = interface.space_of(A)
    each = recurrence.work_vectors(A)
    total = space.size if space.size <= _LARGEST_EXACT else _FEWEST_PROBES
    width = probes_at_once(A, total, each, _MOST_AT_ONCE)
    inputs = Inputs(
        shift,
        arguments.real(rtol, "rtol", A.dtype, least=0),
        arguments.real(atol, "atol", A.dtype, least=0),
        np.array(A.eps, A.dtype),
        np.array(arguments.budget(max_products, _USUAL_BUDGET, least=width), np.int32),
        arguments.seed(key),
    )
    watch = read_watch(A, "logdet", None, progress, checkpoint, checkpoint_every)
    interface.reserve(A, width * each, "logdet", "choose fewer entries with wrt")
    solver = sized_as_before(LogQuadrature(space, width), watch.saved_options(), "width")
    rule = functools.partial(_tangent, solver)
    products, value, stderr, status, _ = run(solver, A, inputs, None, watch, rule)
    if fetched := arguments.fetch(status, value, stderr):
        _report(A, *fetched)
    return LogdetResult(_has_converged(status), products, value, stderr, status)


_has_converged = jit(lambda status: status == Status.CONVERGED)


def _tangent(
    solver: LogQuadrature,
    primals: tuple[PyTree, ...],
    tangents: tuple[PyTree, ...],
    outcome: Outcome,
) -> Outcome:
    """d log det = tr (A + damping·I)⁻¹·(dA + d damping·I)."""
    (A, inputs, _), (dA, dinputs, _) = primals, tangents
    changes = [
        derivatives.directional(lambda x: x * outcome.slope, inputs.damping, dinputs.damping),
        derivatives.directional(_against_inverse(solver, A, inputs), A, dA),
    ]
    change = sum((x for x in changes if x is not None), jnp.zeros_like(outcome.value))
    return derivatives.undefined(outcome, change, "The stderr of logdet")._replace(value=change)


def _against_inverse(
    solver: LogQuadrature, A: Operator, inputs: Inputs
) -> Callable[[Operator], jax.Array]:
    """B ↦ tr (A + damping·I)⁻¹·B, over the first probes. It is NaN if their solves fail."""
    space = solver.space

    def estimate(B: Operator) -> jax.Array:
        count = space.size if solver.is_exhaustive else _FEWEST_PROBES
        probes = solver.probes(inputs.seed, jnp.int32(0), count)
        (columns,) = space.to_form(ArrayForm.BLOCK, probes)
        solved = cg(A, columns, damping=inputs.damping, tol=inputs.eps**0.5)
        solutions = space.from_form(ArrayForm.BLOCK, [solved.x])
        total = vectors.dot(solutions, interface.apply(B, probes, is_block=True))
        scale = 1 if solver.is_exhaustive else 1 / count
        # Rounding may stop a solve short of its tol, which is little beside the probes' scatter.
        is_near = (solved.status == Status.STAGNATED) & (solved.residual <= inputs.eps**0.25)
        return total * jnp.where((solved.converged | is_near).all(), scale, jnp.nan).astype(
            total.dtype
        )

    return estimate


def _report(A: Operator, status: int, value: float, stderr: float) -> None:
    standing = f"at {value:.6g} ± {stderr:.2g}"
    if status == Status.NON_FINITE:
        arguments.warn_of_nan(A, "logdet met NaN or infinity in a product.")
    elif status == Status.NEGATIVE_CURVATURE:
        warn(
            "logdet met an eigenvalue that is negative, or too small to tell from 0. Raise damping."
        )
    elif status == Status.MAX_PRODUCTS:
        warn(f"logdet reached max_products {standing}. Raise that, damping, rtol or atol.")
    elif status == Status.STAGNATED:
        warn(f"logdet stopped {standing}, which more probes cannot improve. Raise atol or damping.")
