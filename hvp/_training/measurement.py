"""One measurement of the sharpness, which starts from the last one. Both trackers make these."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from hvp._operators.base import Operator, diagonally_scaled
from hvp._operators.interface import space_of
from hvp._params import draws, vectors
from hvp._params.forms import ArrayForm
from hvp._params.space import Space, Vector
from hvp._runtime.caches import jit
from hvp._runtime.types import Array, Scalar
from hvp._solvers.core import arguments
from hvp._solvers.eigsh import EigshResult, eigsh
from hvp._training.transformation import fixed, is_integer_array


class Last(NamedTuple):
    """What a measurement leaves to the next."""

    values: jax.Array
    converged: jax.Array
    direction: Vector  # the sum of the eigenvectors


@dataclass(frozen=True)
class Measuring:
    tol: Array | None
    verify_every: int | jax.Array
    max_products: int | None

    @classmethod
    def read(
        cls, k: int | jax.Array, tol: float | None, verify_every: int, max_products: int | None
    ) -> Self:
        if (max_products := fixed(max_products, "max_products")) is not None:
            arguments.count(max_products, "max_products", 1 if arguments.is_traced(k) else int(k))
        dtype = jax.dtypes.canonicalize_dtype(float)
        checked = None if tol is None else arguments.real(tol, "tol", dtype, least=0)
        return cls(checked, read_count(verify_every, "verify_every"), max_products)

    def run(
        self, A: Operator, last: Last, number: jax.Array, key: jax.Array
    ) -> tuple[EigshResult, jax.Array]:
        """The measurement with that number, and whether it searched for a larger eigenvalue."""
        space = space_of(A)
        tol = min(max(1e-3, 3 * arguments.least_noise(A)), 6e-3) if self.tol is None else self.tol
        searches = _needs_search(last.values, last.converged, number, self.verify_every, tol)
        start, key = _warm_start(space, last.direction, key, searches)
        options: dict[str, Any] = {"tol": tol, "max_products": self.max_products, "key": key}
        found = eigsh(A, len(last.values), init=start, verify=searches, progress=False, **options)
        return found, searches


def read_count(value: int | jax.Array, name: str) -> int | jax.Array:
    """Under jit, `optax.inject_hyperparams` passes every integer traced."""
    if arguments.is_traced(value) and is_integer_array(value):
        return jnp.asarray(value, jnp.int32)
    return arguments.count(fixed(value, name), name)


def preconditioned(A: Operator, diagonal: Vector) -> Operator:
    """P^(−1/2)·A·P^(−1/2). An infinite entry of P stands for a parameter that does not move."""
    return diagonally_scaled(A, space_of(A).masked(tuple(map(jax.lax.rsqrt, diagonal))))


@jit
def _needs_search(
    values: jax.Array,
    converged: jax.Array,
    number: jax.Array,
    verify_every: int | jax.Array,
    tol: Scalar,
) -> jax.Array:
    # One Lanczos run would see a repeated eigenvalue only once.
    has_tie = jnp.any(-jnp.diff(values) <= 2 * jnp.asarray(tol, values.dtype) * jnp.abs(values[1:]))
    return (number % verify_every == 0) | has_tie | ~converged.all()


def _mix(space: Space, known: Vector, key: jax.Array, searches: jax.Array) -> tuple[Any, jax.Array]:
    """The known eigenvectors, as `eigsh` takes them, and an unused key.

    Without a search, a random unit vector is added. Lanczos must filter it out again, and that
    amplifies any eigenvector that has overtaken the known ones.
    """
    key, other = jax.random.split(key)
    noise = vectors.unit(draws.normal(space, jax.random.key_data(other), 0))
    share = jnp.where(searches & (vectors.norm(known) > 0), 0, 1).astype(space.dtype)
    start = vectors.add(known, share, noise)
    # A tree takes longer to compile, but keeps sharded leaves apart.
    return space.from_vector(start, space.template if space.layout.apart else ArrayForm.FLAT), key


_warm_start = jit(_mix, static_argnums=0)
