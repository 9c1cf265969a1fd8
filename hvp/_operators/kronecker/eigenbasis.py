"""Operators Q·diag(λ)·Qᵀ, where Q is a Kronecker product on each layer and else the identity."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators.base import Operator
from hvp._operators.kronecker.tasks import Bases
from hvp._operators.kronecker.views import View
from hvp._operators.products import BuiltIn, by_vector
from hvp._operators.traits import Diagonal, Traits
from hvp._params import vectors
from hvp._params.layout import gathered
from hvp._params.space import Space, Vector, jit_on_mesh
from hvp._runtime.caches import jit

_ROUNDINGS = 16


class _InEigenbasis(BuiltIn, Operator):
    def __init__(
        self, space: Space, views: tuple[View, ...], bases: list[Bases], eigenvalues: Vector
    ) -> None:
        """Each eigenvalue has the place of one entry of its layer."""
        self._space, self._views, self._bases, self._eigenvalues = space, views, bases, eigenvalues

    @by_vector
    def _apply(self, vector: Vector) -> Vector:
        return _product(self._space, self._views, self._bases, self._eigenvalues, vector)

    def _traits(self) -> Traits:
        return Traits(
            is_compiled=self._space.layout.mesh is None,
            semidefinite=True,
            gram_like=True,
            diagonal=lambda _: _diagonal(self._space, self._views, self._bases, self._eigenvalues),
        )


def _multiply(
    space: Space, views: tuple[View, ...], bases: list[Bases], eigenvalues: Vector, vector: Vector
) -> Vector:
    leaves = _rotated(views, bases, space.to_leaves(vector), is_back=False)
    leaves = list(vectors.multiply(tuple(leaves), tuple(space.to_leaves(eigenvalues))))
    return space.from_leaves(_rotated(views, bases, leaves, is_back=True))


_product = jit(_multiply, static_argnums=(0, 1))


def _weighted_squares(
    space: Space, views: tuple[View, ...], bases: list[Bases], eigenvalues: Vector
) -> Diagonal:
    """Entry i is Σⱼ Qᵢⱼ²·λⱼ, and the squares of a Kronecker product are the squares' product."""
    squares = jax.tree.map(jnp.square, bases)
    leaves = _rotated(views, squares, space.to_leaves(eigenvalues), is_back=True)
    return Diagonal(space.from_leaves(leaves), space.zeros(), jnp.int32(0))


_diagonal = jit_on_mesh(_weighted_squares, (0, 1))


def _rotated(
    views: tuple[View, ...], bases: list[Bases], leaves: list[jax.Array], is_back: bool
) -> list[jax.Array]:
    leaves = list(map(gathered, leaves))
    rotated = list(leaves)
    for view, (left, right) in zip(views, bases, strict=True):
        matrices = view.of(leaves[view.segment])
        if left is not None:
            matrices = vectors.matmul(left if is_back else left.mT, matrices)
        if right is not None:
            matrices = vectors.matmul(matrices, right.mT if is_back else right)
        is_whole = matrices.size == leaves[view.segment].size
        part, rest = view.back(matrices), rotated[view.segment]
        rotated[view.segment] = part if is_whole else jnp.where(view.covered(), part, rest)
    return rotated


def _commuting(
    space: Space, views: tuple[View, ...], bases: list[Bases], diagonal: Vector
) -> jax.Array:
    """For each layer, whether a diagonal matrix is the same in its eigenbasis."""
    leaves, flags = space.to_leaves(diagonal), []
    for view, pair in zip(views, bases, strict=True):
        axes = [axis for axis, basis in enumerate(pair, 1) if basis is not None]
        entries = view.of(gathered(leaves[view.segment]))
        flags.append((entries.min(axes) == entries.max(axes)).all())
    return jnp.array(flags, bool)


commuting = jit(_commuting, static_argnums=(0, 1))


def _singular(
    space: Space, views: tuple[View, ...], bases: list[Bases], eigenvalues: Vector, shifts: Vector
) -> jax.Array:
    """For each leaf, whether an eigenvalue is zero up to rounding, and no shift lifts it.

    A factor's eigenvalues are known to a few roundings of its largest. A slope that should cancel
    leaves a few roundings of the others, and an eigenvalue is its square.
    """
    eps = float(np.finfo(space.dtype).eps)
    rounding = _ROUNDINGS * eps
    shifts = tuple(map(jnp.broadcast_to, shifts, (x.shape for x in eigenvalues)))
    counts = space.masked(tuple(map(jnp.ones_like, eigenvalues)))
    values, shifted, counted = (space.to_leaves(x) for x in (eigenvalues, shifts, counts))
    largest = list(map(gathered, values))
    for view, pair in zip(views, bases, strict=True):
        entries = view.of(gathered(values[view.segment]))
        sides = [entries.max(i, keepdims=True) for i, x in enumerate(pair, 1) if x is not None]
        part = view.back(functools.reduce(jnp.maximum, sides, entries))
        largest[view.segment] = jnp.maximum(largest[view.segment], part)
    floor = rounding * eps * jnp.stack([x.max() for x in eigenvalues]).max()
    flags = (
        (count > 0) & (shift <= floor) & (value + shift <= jnp.maximum(rounding * size, floor))
        for value, shift, count, size in zip(values, shifted, counted, largest, strict=True)
    )
    return jnp.stack([x.any() for x in flags])


singular = jit(_singular, static_argnums=(0, 1))
