"""`density`: the distribution of eigenvalues, by stochastic Lanczos quadrature."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators import interface
from hvp._operators.base import Operator
from hvp._operators.interface import space_of
from hvp._params import draws
from hvp._params.forms import require_real
from hvp._params.space import Space, Vector
from hvp._results import plots
from hvp._results.archive import FilePath
from hvp._results.base import Result
from hvp._runtime.caches import jit
from hvp._runtime.types import Array, Key, Scalar
from hvp._solvers.core import arguments, derivatives, in_place, recurrence
from hvp._solvers.core.driver import probes_at_once, run
from hvp._solvers.core.recurrence import Chain
from hvp._solvers.core.solver import when
from hvp._solvers.core.watch import read_watch, sized_as_before

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.typing import ColorType

_MOST_AT_ONCE = 32  # larger blocks are no cheaper per vector


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class DensityResult(Result):
    """One quadrature rule a probe: `nodes` ascend along a row, and its `weights` sum to 1."""

    _kind = "density"
    _special = ("_size",)

    nodes: jax.Array
    weights: jax.Array
    _size: int = field(metadata={"static": True})

    def evaluate(self, grid: Any, sigma: Scalar | None = None) -> jax.Array:
        """The density at each point of `grid`, smoothed by a Gaussian of width `sigma`.

        It integrates to 1. By default `sigma` is the range of the nodes divided by the steps.
        """
        if not isinstance(grid, jax.Array):
            grid = np.asarray(grid)
        require_real(grid.dtype, "grid")
        given = (self.nodes, self.weights, grid, self._width(sigma))
        return _evaluate(*arguments.on_device(given))

    def plot(
        self,
        ax: "Axes | None" = None,
        *,
        kind: str = "density",
        xscale: str = "linear",
        sigma: Scalar | None = None,
        label: str | None = None,
        color: "ColorType | None" = None,
    ) -> "Axes":
        """Draw the density on a log axis, with the range over probes, and return the axes.

        Smoothing can hide a small negative tail, so each node is also a dot at the height of its
        own Gaussian. `xscale="symlog"` spreads out the bulk near zero, and by default smooths each
        node in proportion to its size. `xscale="log"` draws the density of log₁₀|λ|, and `sigma`
        is then in decades. `kind="rank"` draws |λ| against its estimated rank instead, on two log
        axes. In both, negative eigenvalues get a dashed line of their own, and zeros are left out.
        The few nodes nearest zero stand for all the eigenvalues about it, of either sign, so the
        last bumps and steps there show only that more `steps` are needed.

        To compare densities, draw them on one `ax`, each with Matplotlib's `label`.
        """
        if kind not in ("density", "rank"):
            raise ValueError(f"kind must be 'density' or 'rank', but is {kind!r}.")
        if xscale not in ("linear", "symlog", "log"):
            raise ValueError(f"xscale must be 'linear', 'symlog' or 'log', but is {xscale!r}.")
        if kind == "rank" and (xscale == "symlog" or sigma is not None):
            raise ValueError(
                "kind='rank' has log axes and no smoothing. Leave out xscale and sigma."
            )
        self._require_single("plot")
        nodes, weights = jax.device_get((self.nodes, self.weights))
        if kind == "rank":
            return plots.ranks(nodes, weights, self._size, ax, label, color)
        width = self._width(sigma)
        if xscale == "log":
            return plots.log_density(nodes, weights, self._size, width, ax, label, color)
        return plots.density(nodes, weights, self._size, xscale, width, ax, label, color)

    def _width(self, sigma: Scalar | None) -> Any:
        return None if sigma is None else arguments.positive(sigma, "sigma", self.nodes.dtype)

    def _pack(self) -> dict[str, Any]:
        return {"size": self._size}

    @classmethod
    def _unpack(cls, saved: dict[str, Any]) -> dict[str, Any]:
        return {"_size": int(saved["size"])}


@jit
def _evaluate(
    nodes: jax.Array, weights: jax.Array, grid: jax.Array, sigma: Scalar | None
) -> jax.Array:
    width = plots.default_width(nodes) if sigma is None else sigma
    return plots.smooth(
        nodes.ravel(), weights.ravel() / len(nodes), grid.astype(nodes.dtype), width
    )


class State(NamedTuple):
    chain: Chain  # of each of the probes that are running now
    alpha: jax.Array  # (groups, steps, width)
    beta: jax.Array
    group: jax.Array
    steps_taken: jax.Array
    products: jax.Array
    done: jax.Array


@dataclass(frozen=True)
class Quadrature(in_place.OneChain[jax.Array, State]):
    """Lanczos from `groups` blocks of `width` probes in turn. Its inputs are the seed alone."""

    name = "density"
    law = draws.sign

    space: Space
    steps: int
    groups: int
    width: int
    keep_basis: bool

    @property
    def block_width(self) -> int:
        return self.width

    def _chains(self, seed: jax.Array, group: jax.Array) -> Chain:
        probes = draws.sign_block(self.space, seed, group * self.width, self.width)
        capacity = self.steps if self.keep_basis else None
        return jax.vmap(lambda probe: recurrence.begin(self.space, probe, capacity))(probes)

    def init(self, inputs: jax.Array, start: Vector | None) -> State:
        unknown = jnp.full((self.groups, self.steps, self.width), jnp.nan, self.space.dtype)
        zero = jnp.int32(0)
        return State(self._chains(inputs, zero), unknown, unknown, zero, zero, zero, zero > 0)

    def request(self, inputs: jax.Array, state: State) -> Vector:
        return state.chain.vector

    def step(self, inputs: jax.Array, state: State, product: Vector) -> State:
        extend = jax.vmap(recurrence.extend, in_axes=(0, None, 0))
        chains, (alpha, beta, _) = extend(state.chain, state.steps_taken, product)
        return self.noted(state._replace(chain=chains), alpha, beta)

    def on_one_entry(self) -> Self | None:
        is_one_chain = self.width == 1 and not self.keep_basis
        return replace(self, space=Space.flat(1, self.space.dtype)) if is_one_chain else None

    def new_draw(self, inputs: jax.Array, state: State) -> tuple[jax.Array, jax.Array, jax.Array]:
        return state.steps_taken == 0, inputs, state.group

    def noted(self, state: State, alpha: jax.Array, beta: jax.Array) -> State:
        products = state.products + self.width
        return state._replace(
            alpha=state.alpha.at[state.group, state.steps_taken].set(alpha),
            beta=state.beta.at[state.group, state.steps_taken].set(beta),
            steps_taken=state.steps_taken + 1,
            products=products,
            done=(products == state.alpha.size) | ~jnp.isfinite(beta).all(),
        )

    def review_is_due(self, state: State) -> jax.Array:
        return ((state.steps_taken == self.steps) | state.chain.needs_repair.any()) & ~state.done

    def review(self, inputs: jax.Array, state: State) -> State:
        def next_group(state: State) -> State:
            chains = self._chains(inputs, state.group + 1)
            return state._replace(chain=chains, group=state.group + 1, steps_taken=jnp.int32(0))

        def repair(state: State) -> State:
            first = self.groups * self.width + state.products  # past the probes' own numbers
            random = draws.normal_block(self.space, inputs, first, self.width)
            each = jax.vmap(recurrence.repair, in_axes=(0, None, 0))
            chains, factor = each(state.chain, state.steps_taken, random)
            beta = state.beta.at[state.group, state.steps_taken - 1].multiply(factor)
            return state._replace(chain=chains, beta=beta)

        if not self.keep_basis:
            return next_group(state)
        state = when(state.steps_taken < self.steps, repair, state)
        return when(state.steps_taken == self.steps, next_group, state)

    def finish(self, inputs: jax.Array, state: State) -> tuple[jax.Array, ...]:
        ok = jnp.isfinite(state.alpha).all() & jnp.isfinite(state.beta).all()
        alpha, beta = (
            jnp.where(ok, array, 0).swapaxes(1, 2).reshape(-1, self.steps)
            for array in (state.alpha, state.beta)
        )
        nodes, weights = jax.vmap(_gauss_rule)(alpha, beta[:, :-1])
        return ok, state.products, jnp.where(ok, nodes, jnp.nan), jnp.where(ok, weights, jnp.nan)


def _gauss_rule(alpha: jax.Array, beta: jax.Array) -> tuple[jax.Array, jax.Array]:
    matrix = jnp.diag(alpha) + jnp.diag(beta, 1) + jnp.diag(beta, -1)
    scale = jnp.max(jnp.abs(matrix))
    nodes, rotation = jnp.linalg.eigh(matrix / jnp.where(scale > 0, scale, 1))
    return scale * nodes, rotation[0] ** 2 / jnp.sum(rotation[0] ** 2)


def density(
    A: Operator | Array,
    *,
    steps: int | None = None,
    probes: int = 8,
    keep_basis: bool = False,
    key: Key | None = None,
    progress: bool | None = None,
    checkpoint: FilePath | None = None,
    checkpoint_every: int | None = None,
) -> DensityResult:
    """Estimate the spectral density (1/n)·Σᵢ δ(t − λᵢ), by stochastic Lanczos quadrature.

    Each random probe z gives a Gauss rule: Σⱼ weightsⱼ·f(nodesⱼ) = zᵀf(A)z/n for every polynomial f
    of degree below 2·steps. Its mean over probes is tr f(A)/n. See Lin, Saad and Yang,
    "Approximating spectral densities of large matrices" (2016).

    Args:
        A: An `Operator` or a symmetric matrix.
        steps: Products and nodes for each probe; more give finer detail. By default 80, or n.
        probes: More give less noise. They run in blocks that fit in memory.
        keep_basis: Whether to hold each probe's Lanczos vectors and keep them orthogonal. That
            stops outliers from taking up several nodes each, and costs `steps` vectors a probe.
        key: The source of the probes. The default is fixed.
        progress: Whether to show a bar. By default, at a terminal or in a notebook.
        checkpoint: A folder to save the run's state in, and to resume from if it holds one.
        checkpoint_every: The products between two saves. By default, one every five minutes.

    Example:
        >>> import jax.numpy as jnp
        >>> A = jnp.diag(jnp.array([1.0, 2.0, 4.0]))
        >>> [round(node, 3) for node in density(A, probes=1).nodes[0].tolist()]
        [1.0, 2.0, 4.0]
    """
    A = arguments.symmetric_operator(A)
    space = space_of(A)
    steps = min(80, space.size) if steps is None else arguments.count(steps, "steps")
    probes, keep_basis = arguments.count(probes, "probes"), arguments.flag(keep_basis, "keep_basis")
    if keep_basis and steps > space.size:
        raise ValueError(f"steps is {steps}, but a basis has at most n={space.size} vectors.")
    if steps * probes > arguments.MOST_PRODUCTS:
        raise ValueError(f"steps·probes is {steps * probes:,}, but must be at most 2**30.")
    seed = arguments.seed(key)
    watch = read_watch(A, "density", steps * probes, progress, checkpoint, checkpoint_every)

    each = recurrence.work_vectors(A) + 3 * steps * keep_basis  # a change of group copies the bases
    width = probes_at_once(A, probes, each, _MOST_AT_ONCE)
    remedy = "pass keep_basis=False" if keep_basis else "choose fewer entries with wrt"
    solver = Quadrature(space, steps, probes // width, width, keep_basis)
    held = in_place.work_vectors(A) if solver.on_one_entry() else width * each
    interface.reserve(A, held, "density", remedy)
    resumed = sized_as_before(solver, watch.saved_options(), "groups", "width")
    solver = resumed if resumed.groups * resumed.width == probes else solver
    ok, products, nodes, weights = run(solver, A, seed, None, watch, derivatives.refused("density"))
    arguments.warn_of_nan(A, "density met NaN or infinity in a product, so it is NaN.", ok)
    return DensityResult(ok, products, nodes, weights, space.size)
