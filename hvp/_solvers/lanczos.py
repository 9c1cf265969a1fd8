"""`lanczos`: a fixed number of steps of tridiagonalization."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hvp._operators import interface
from hvp._operators.base import Operator
from hvp._operators.interface import space_of
from hvp._params import draws, packing, vectors
from hvp._params.forms import ArrayForm
from hvp._params.space import Space, Vector
from hvp._results.archive import FilePath
from hvp._results.base import Result
from hvp._runtime.types import Array, Key, PyTree
from hvp._solvers.core import arguments, derivatives, recurrence
from hvp._solvers.core.driver import run
from hvp._solvers.core.recurrence import Chain
from hvp._solvers.core.solver import Solver
from hvp._solvers.core.watch import read_watch


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class LanczosResult(Result):
    """The tridiagonal matrix VᵀAV: `alpha` (steps,) on its diagonal, and `beta` beside it."""

    _kind = "lanczos"
    _special = ("_block", "_space")

    alpha: jax.Array
    beta: jax.Array
    _block: Vector | None
    _space: Space = field(metadata={"static": True})

    @property
    def basis(self) -> jax.Array | None:
        """The orthonormal V, of shape `(n, steps)`, or None if it was not kept."""
        if self._block is None:
            return None
        return self._space.from_vector(arguments.on_device(self._block), ArrayForm.BLOCK)

    def _pack(self) -> dict[str, Any]:
        return packing.pack_block("basis", self._block, self._space)

    @classmethod
    def _unpack(cls, saved: dict[str, Any]) -> dict[str, Any]:
        return packing.unpack_block("basis", saved)


class State(NamedTuple):
    chain: Chain
    alpha: jax.Array
    beta: jax.Array
    products: jax.Array
    done: jax.Array


@dataclass(frozen=True)
class Lanczos(Solver):
    """Its inputs are the seed alone."""

    name = "lanczos"
    holds_its_request = True

    space: Space
    steps: int
    keep_basis: bool

    @property
    def fixed_steps(self) -> int | None:
        return None if self.keep_basis else self.steps

    def init(self, inputs: jax.Array, start: Vector | None) -> State:
        start = draws.normal(self.space, inputs, 0) if start is None else start
        start = vectors.scale(jnp.where(vectors.norm(start) > 0, 1, jnp.nan), start)
        chain = recurrence.begin(self.space, start, self.steps if self.keep_basis else None)
        unknown = jnp.full(self.steps, jnp.nan, self.space.dtype)
        return State(chain, unknown, unknown, jnp.zeros((), jnp.int32), jnp.zeros((), bool))

    def request(self, inputs: jax.Array, state: State) -> Vector:
        return state.chain.vector

    def step(self, inputs: jax.Array, state: State, product: Vector) -> State:
        chain, (alpha, beta, _) = recurrence.extend(state.chain, state.products, product)
        here = jnp.arange(self.steps, dtype=jnp.int32) == state.products
        done = here[-1] | ~jnp.isfinite(beta)
        alphas, betas = jnp.where(here, alpha, state.alpha), jnp.where(here, beta, state.beta)
        return State(chain, alphas, betas, state.products + 1, done)

    def review_is_due(self, state: State) -> jax.Array | None:
        return state.chain.needs_repair & ~state.done if self.keep_basis else None

    def review(self, inputs: jax.Array, state: State) -> State:
        random = draws.normal(self.space, inputs, state.products)
        chain, factor = recurrence.repair(state.chain, state.products, random)
        return state._replace(chain=chain, beta=state.beta.at[state.products - 1].multiply(factor))

    def finish(self, inputs: jax.Array, state: State) -> tuple[PyTree, ...]:
        ok = jnp.isfinite(state.alpha).all() & jnp.isfinite(state.beta).all()
        return ok, state.products, state.alpha, state.beta[:-1]

    def hand_over(self, state: State, outcome: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
        return (*outcome, state.chain.basis)


def lanczos(
    A: Operator | Array,
    steps: int,
    *,
    v0: PyTree = None,
    keep_basis: bool = True,
    key: Key | None = None,
    progress: bool | None = None,
    checkpoint: FilePath | None = None,
    checkpoint_every: int | None = None,
) -> LanczosResult:
    """Find an orthonormal basis V of span{v0, A·v0, A²·v0, …} in which VᵀAV is tridiagonal.

    This is the recurrence of Lanczos (1950), on the operator's own products `A @ v`. If that space
    runs out, its `beta` is zero up to rounding and the basis goes on in a new direction.

    Args:
        A: An `Operator` or a symmetric matrix.
        steps: The number of products and of basis vectors, at most n.
        v0: The first direction, flat or a tree. Random by default.
        keep_basis: False holds only a few vectors. They then lose orthogonality, and converged
            eigenvalues appear in the tridiagonal matrix more than once.
        key: The source of random directions. The default is fixed.
        progress: Whether to show a bar. By default, at a terminal or in a notebook.
        checkpoint: A folder to save the run's state in, and to resume from if it holds one.
        checkpoint_every: The products between two saves. By default, one every five minutes.

    Example:
        >>> import jax.numpy as jnp
        >>> A = jnp.diag(jnp.array([1.0, 2.0, 4.0]))
        >>> round(float(lanczos(A, 3).alpha.sum()), 3)  # the trace
        7.0
    """
    A = arguments.symmetric_operator(A)
    space = space_of(A)
    steps = arguments.count(steps, "steps")
    if steps > space.size:
        raise ValueError(f"steps is {steps}, but cannot exceed the operator's size, {space.size}.")
    solver = Lanczos(space, steps, arguments.flag(keep_basis, "keep_basis"))
    seed = arguments.seed(key)
    watch = read_watch(A, "lanczos", steps, progress, checkpoint, checkpoint_every)
    start = None if v0 is None else space.to_vector(v0, "v0")[0]
    held = steps * keep_basis + recurrence.work_vectors(A)
    interface.reserve(A, held, "lanczos", "lower steps, or pass keep_basis=False")
    outcome = run(solver, A, seed, start, watch, derivatives.refused("lanczos"))
    ok, products, alpha, beta, block = outcome
    cause = "a product" if v0 is None else "a product, or v0 is zero or not finite"
    arguments.warn_of_nan(A, f"lanczos met NaN or infinity in {cause}.", ok)
    return LanczosResult(ok, products, alpha, beta, block, space)
