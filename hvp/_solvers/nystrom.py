"""`nystrom`: a randomized low-rank preconditioner."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from hvp._operators import interface
from hvp._operators.base import Operator
from hvp._operators.interface import space_of
from hvp._operators.structured import LowRankUpdate
from hvp._params import draws, vectors
from hvp._params.space import Space, Vector
from hvp._params.vectors import matmul
from hvp._runtime.noise import rounding_noise
from hvp._runtime.types import Array, Key, Scalar
from hvp._solvers.core import arguments, derivatives
from hvp._solvers.core.driver import run
from hvp._solvers.core.solver import Solver

VECTORS_A_PROBE = 8


class Inputs(NamedTuple):
    damping: Scalar
    seed: Array


class State(NamedTuple):
    probes: Vector
    sketch: Vector  # A·probes
    products: jax.Array
    done: jax.Array


@dataclass(frozen=True)
class Sketch(Solver):
    name = "nystrom"

    space: Space
    rank: int

    @property
    def block_width(self) -> int:
        return self.rank

    def init(self, inputs: Inputs, start: Vector | None) -> State:
        random = draws.normal_block(self.space, inputs.seed, 0, self.rank)
        probes = vectors.orthonormal_span(random)
        return State(probes, vectors.zeros_like(probes), jnp.int32(0), jnp.bool_(False))

    def request(self, inputs: Inputs, state: State) -> Vector:
        return state.probes

    def step(self, inputs: Inputs, state: State, product: Vector) -> State:
        return State(state.probes, product, state.products + self.rank, jnp.bool_(True))

    def finish(self, inputs: Inputs, state: State) -> tuple[jax.Array, jax.Array, Vector]:
        rounding = rounding_noise(self.space.dtype)
        scale = vectors.norm(state.sketch)
        sketch = vectors.divide(state.sketch, scale)
        core = vectors.gram(state.probes, sketch)
        pivots, axes = jnp.linalg.eigh(core)
        # Sketching A + shift·I keeps the core invertible, despite noise and negative curvature.
        shift = 2 * (jnp.linalg.norm(core - core.T) + jnp.maximum(-pivots[0], 0))
        shift += rounding * jnp.maximum(pivots[-1], (self.rank / self.space.size) ** 0.5 / 8)
        sketch = vectors.add(sketch, shift, state.probes)

        basis = vectors.orthonormal_span(sketch)
        factor = matmul(vectors.gram(basis, sketch), axes)
        values, rotation = jnp.linalg.eigh(matmul(factor / (pivots + shift)[None], factor.T))
        damped = jnp.maximum(values - shift, 0) * scale + inputs.damping
        # Past this condition number, rounding would leave the operator indefinite.
        damped = jnp.maximum(damped, 10 * rounding * damped[-1])
        inverse = 1 / jnp.where(damped == 0, 1, damped)
        return inverse[0], inverse - inverse[0], vectors.combine(rotation.T, basis)


def nystrom(
    A: Operator | Array, rank: int, *, damping: Scalar = 0.0, key: Key | None = None
) -> Operator:
    """Approximate (A + damping·I)⁻¹ as U(Λ + damping)⁻¹Uᵀ + (I − UUᵀ)/(min Λ + damping).

    UΛUᵀ = AΩ(ΩᵀAΩ)⁺(AΩ)ᵀ is the Nyström approximation from `rank` random vectors Ω, as in
    Frangella, Tropp and Udell, "Randomized Nyström preconditioning" (2023). The operator that this
    returns is always positive definite: pass it as `preconditioner` to `cg` or `minres`. It pays
    when few eigenvalues stand above the damping, and for many right-hand sides.

    Args:
        A: An `Operator` or a symmetric matrix, without much negative curvature.
        rank: The number of products, and of vectors that the preconditioner holds. Take about
            twice the number of eigenvalues that it should remove.
        damping: The one that the solver will be given.
        key: The source of Ω. The default is fixed.

    Example:
        >>> import jax.numpy as jnp
        >>> A = jnp.diag(jnp.array([1.0, 2.0, 4.0]))
        >>> [round(entry, 2) for entry in (nystrom(A, 3) @ jnp.ones(3)).tolist()]
        [1.0, 0.5, 0.25]
    """
    A = arguments.operator(A)
    space = space_of(A)
    rank = arguments.count(rank, "rank")
    if rank > space.size:
        raise ValueError(f"rank is {rank}, but cannot exceed the operator's size, {space.size}.")
    inputs = Inputs(arguments.real(damping, "damping", A.dtype, least=0), arguments.seed(key))
    interface.reserve(A, VECTORS_A_PROBE * rank + 1, "nystrom", "lower rank")
    # A solution does not depend on its preconditioner, so no derivative needs to pass here.
    A, inputs = derivatives.as_constants((A, inputs))
    return LowRankUpdate(space, *run(Sketch(space, rank), A, inputs))
