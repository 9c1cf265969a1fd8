"""From the gradients of test examples to their solutions."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators import interface
from hvp._operators.base import Operator
from hvp._params import vectors
from hvp._params.diagonals import is_diagonal, read_diagonal
from hvp._params.forms import ArrayForm
from hvp._params.space import Space, Vector, jit_on_mesh
from hvp._results.status import Status
from hvp._runtime.caches import jit
from hvp._runtime.devices import default_memory_limit, devices_of
from hvp._runtime.types import Array, PyTree
from hvp._runtime.xla import is_top_level
from hvp._solvers import linear
from hvp._solvers.core import arguments
from hvp._solvers.core.watch import Watch
from hvp._solvers.minres import MinimalResidual
from hvp._solvers.sample_preconditioner import Sampled, from_sample

_WIDEST_SOLVE, _WIDEST_PASS = 64, 256
_VECTORS_A_SOLVE = MinimalResidual.work_vectors + 4  # a gradient and a solution, in two forms
_VECTORS_A_CLOSED_FORM = 8


class Solved(NamedTuple):
    """With a row for each test example, except for the products."""

    products: jax.Array
    residual: jax.Array
    converged: jax.Array
    status: jax.Array
    solutions: Vector  # empty once they are no longer needed
    own_overlaps: jax.Array  # with the gradient of each one's own loss, or of its tokens' losses


class System:
    """A + damping, for gradients in `space`, which knows the parameters even if A does not."""

    def __init__(
        self,
        A: Operator,
        space: Space,
        damping: PyTree,
        tol: Array,
        max_products: int | None,
        preconditioner: Operator | None,
    ) -> None:
        if is_diagonal(damping) and space is not interface.space_of(A):
            damping = space.from_vector(read_diagonal(space, damping, "damping"), ArrayForm.FLAT)
        self.damped, self.shift = arguments.damped(A, damping)
        self.A, self.preconditioner = A, preconditioner
        self.tol, self.max_products = tol, max_products
        self._space, own = space, interface.space_of(A)
        self._inverse = interface.traits_of(A).damped_inverse(damping)
        self._is_unwieldy = space is own and (bool(space.layout.apart) or space.is_large)
        # Solves that go together share their passes over A's batches.
        self.shares_passes = is_top_level() and interface.passes_of(A) > 0
        self._preconditioner: Operator | Sampled | None = linear.read_preconditioner(
            None if self._inverse else preconditioner, own, ArrayForm.BLOCK, damping
        )
        self._held = 0  # the most vectors that solves and waiting solutions take

    def widths(self, block_size: int | None) -> tuple[int, int]:
        """How many test examples to solve together, and to score in one pass."""
        each = _VECTORS_A_SOLVE if self._inverse is None else _VECTORS_A_CLOSED_FORM
        room = self._room()
        width = block_size or max(1, min(_WIDEST_SOLVE, room // each))
        width = 1 if self._is_unwieldy and not self.shares_passes else width
        # Waiting solutions lie beside a solve, and are copied once to be joined.
        fitting = min(_WIDEST_PASS, room - each * width + width, room // 3)
        pass_width = block_size or max(width, fitting)
        self._held = (each - 1) * width + pass_width
        return width, pass_width

    def _room(self) -> int:
        if self._inverse is None or not is_top_level() or self._space.is_global:
            return arguments.affordable_vectors(self.A)
        # A closed form has no memory limit of its own. Half is left for it and the gradients.
        return default_memory_limit(devices_of(self.A)[0])[0] // 2 // self._space.vector_bytes

    def solve(self, gradients: Vector, watch: Watch) -> Solved:
        space = self._space
        if self._inverse is not None:
            return _closed(gradients, _times(self._inverse, space, gradients))
        own, M = interface.space_of(self.A), self._preconditioner
        if M is None:
            M = from_sample(
                self.damped, self.shift, len(gradients[0]), self._held, self.max_products
            )
            self._preconditioner = M and M._replace(products=np.zeros((), np.int32))  # paid once
        b = gradients if space is own else _converted(own, gradients, space, True)
        is_vector = self._is_unwieldy and len(b[0]) == 1  # as checkpoints hold it
        b = vectors.only_row(b) if is_vector else b
        found = linear.solution(
            MinimalResidual, self.damped, b, self.shift, self.tol, self.max_products, M, watch
        )
        x = vectors.as_block(found.x) if is_vector else found.x
        x = x if space is own else _converted(space, x, own, True)
        ending = tuple(map(jnp.atleast_1d, (found.residual, found.converged, found.status)))
        overlaps = _own_overlaps(gradients, x)
        return Solved(found.products, ending[0], ending[1], ending[2], x, overlaps)


_converted = jit_on_mesh(interface.converted, (0, 2, 3))
_own_overlaps = jit(jax.vmap(vectors.dot))


@functools.partial(jit, static_argnums=1)
def _times(inverse: Operator, space: Space, block: Vector) -> Vector:
    return interface.apply(inverse, block, True, space)


def _closed(gradients: Vector, solutions: Vector) -> Solved:
    overlaps = _own_overlaps(gradients, solutions)
    products, residual, converged, status = _as_solved(overlaps)
    return Solved(products, residual, converged, status, solutions, overlaps)


@jit
def _as_solved(overlaps: jax.Array) -> list[jax.Array]:
    is_finite = jnp.isfinite(overlaps)
    status = jnp.where(is_finite, np.int32(Status.CONVERGED), np.int32(Status.NON_FINITE))
    return [jnp.int32(0), 0 * overlaps, is_finite, status]


def joined(parts: list[PyTree]) -> PyTree:
    """Rows after rows. A leaf that is one number is a cost, and is summed."""

    def join(*leaves: jax.Array) -> jax.Array:
        return concatenated(leaves) if leaves[0].ndim else _total(jnp.stack(leaves))

    return parts[0] if len(parts) == 1 else jax.tree.map(join, *parts)


def concatenated(arrays: Sequence[jax.Array], axis: int = 0) -> jax.Array:
    """The rows of a batch with fewer tokens than another are filled up with zeros."""
    if arrays[0].ndim > axis + 1:
        longest = max(array.shape[-1] for array in arrays)
        arrays = [x if x.shape[-1] == longest else _padded(x, longest) for x in arrays]
    return jnp.concatenate(arrays, axis)


@functools.partial(jit, static_argnums=1)
def _padded(array: jax.Array, length: int) -> jax.Array:
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, length - array.shape[-1])])


_total = jit(lambda counts: counts.sum(dtype=counts.dtype))
