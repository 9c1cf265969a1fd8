"""The steps of an expression: sums, products, factors, shifts and scalings.

Each says what it does to a product and to a diagonal.
"""

import abc
import functools
from collections.abc import Generator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators import interface
from hvp._operators.fields import Fields
from hvp._operators.products import Products
from hvp._operators.traits import Diagonal
from hvp._params import vectors
from hvp._params.diagonals import is_finite
from hvp._params.space import Space, Vector
from hvp._runtime import scalars
from hvp._runtime.caches import jit
from hvp._runtime.checksums import checksum
from hvp._runtime.types import Scalar

Work = Generator[tuple["Node", Vector], Vector, Vector]
"""Yields an operand and a vector, is sent their product, and at last returns its own."""


class Node(NamedTuple):
    """A matrix, or an operation with its operands, while a product is being computed."""

    part: "Products | Operation"
    operands: tuple["Node", ...]
    space: Space
    image: Space


class Operation(Fields, abc.ABC):
    """Checkpoints hold the names of its subclasses, so those must stay."""

    arity = 1
    keeps_semidefinite = True  # unless its scalar is negative

    @abc.abstractmethod
    def multiply(self, node: Node, given: Vector, is_block: bool) -> Work: ...

    def diagonal_of(self, space: Space, *operands: Diagonal) -> Diagonal:
        """From those of the operands, which a `Composition` cannot do."""
        raise NotImplementedError

    def spaces(self, *operands: Node) -> tuple[Space, Space]:
        return operands[0].space, operands[0].image

    def checksums(self, space: Space) -> list[int]:
        """Of its number, or of its vector in the operand's space."""
        held = jax.tree.leaves(self)
        is_vector = any(array.ndim for array in held)
        return [vectors.checksum(space, tuple(held))] if is_vector else list(map(checksum, held))


class Sum(Operation):
    arity = 2

    def multiply(self, node: Node, given: Vector, is_block: bool) -> Work:
        left = yield from _between(node.operands[0], node.space, node.image, given, is_block)
        right = yield from _between(node.operands[1], node.space, node.image, given, is_block)
        return tuple(map(jnp.add, left, right))

    def diagonal_of(self, space: Space, *operands: Diagonal) -> Diagonal:
        # The errors add, and not their squares, since both sides may have had the same samples.
        left, right = operands
        value, stderr = jax.tree.map(jnp.add, left[:2], right[:2])
        return Diagonal(value, stderr, jnp.maximum(left.passes, right.passes))

    def spaces(self, *operands: Node) -> tuple[Space, Space]:
        left, right = operands
        if _shape(left) != _shape(right):
            raise ValueError(f"Cannot add operators of shapes {_shape(left)} and {_shape(right)}.")
        space = _common_space(left.space, right.space, "add")
        is_square = left.space.size == left.image.size
        return space, space if is_square else _common_space(left.image, right.image, "add")


class Composition(Operation):
    arity = 2
    keeps_semidefinite = False

    def multiply(self, node: Node, given: Vector, is_block: bool) -> Work:
        left, right = node.operands
        given = yield from _between(right, node.space, left.space, given, is_block)
        return (yield from _between(left, left.space, node.image, given, is_block))

    def spaces(self, *operands: Node) -> tuple[Space, Space]:
        left, right = operands
        if left.space.size != right.image.size:
            raise ValueError(f"Cannot multiply maps of shapes {_shape(left)} and {_shape(right)}.")
        inner = _common_space(left.space, right.image, "multiply")
        space, image = (
            inner if outer.size == inner.size and outer.is_plain else _in_dtype(outer, inner.dtype)
            for outer in (right.space, left.image)
        )
        return space, image


class WithScalar(Operation):
    def __init__(self, scalar: Any) -> None:
        self.scalar = scalar


class Scaling(WithScalar):
    def multiply(self, node: Node, given: Vector, is_block: bool) -> Work:
        return vectors.scale(self.scalar, (yield node.operands[0], given))

    def diagonal_of(self, space: Space, *operands: Diagonal) -> Diagonal:
        ((value, stderr, passes),) = operands
        size = jnp.abs(self.scalar)
        return Diagonal(vectors.scale(self.scalar, value), vectors.scale(size, stderr), passes)


class Shift(WithScalar):
    def multiply(self, node: Node, given: Vector, is_block: bool) -> Work:
        return vectors.add((yield node.operands[0], given), self.scalar, given)

    def diagonal_of(self, space: Space, *operands: Diagonal) -> Diagonal:
        ones = space.masked(tuple(map(jnp.ones_like, space.zeros())))
        return operands[0]._replace(value=vectors.add(operands[0].value, self.scalar, ones))


class DiagonalShift(WithScalar):
    """Its scalar is a vector."""

    keeps_semidefinite = False

    def multiply(self, node: Node, given: Vector, is_block: bool) -> Work:
        product = yield node.operands[0], given
        return (_add_to_each if is_block else _add_diagonal)(product, self.scalar, given)

    def diagonal_of(self, space: Space, *operands: Diagonal) -> Diagonal:
        return operands[0]._replace(value=vectors.add(operands[0].value, 1, self.scalar))


class Congruence(Operation):
    """diag(d)·A·diag(d), which is semidefinite with A, whatever the signs of d."""

    def __init__(self, diagonal: Vector, space: Space) -> None:
        self.diagonal, self.space = diagonal, space

    def multiply(self, node: Node, given: Vector, is_block: bool) -> Work:
        scale = _scale_each if is_block else _scale_entries
        return scale(self.diagonal, (yield node.operands[0], scale(self.diagonal, given)))

    def diagonal_of(self, space: Space, *operands: Diagonal) -> Diagonal:
        squares = vectors.multiply(self.diagonal, self.diagonal)
        return operands[0].changed(functools.partial(vectors.multiply, squares))

    def non_finite_hint(self) -> str:
        hint = "The diagonal must be positive wherever it counts."
        return "" if is_finite(self.space, self.diagonal) else hint


def read_scalar(value: Scalar, dtype: np.dtype, what: str, least: float = 0.0) -> jax.Array:
    """A finite number of at least this size. One that is traced is taken on trust."""
    scalars.require_real(value, what, " For a product, write A @ v.")
    if not isinstance(value, jax.core.Tracer):
        known = float(jax.device_get(value))
        if not abs(known) <= float(np.finfo(dtype).max):
            raise ValueError(f"{what} must be finite in {dtype}, but is {known}.")
        if abs(known) < least:
            raise ValueError(f"{what} must not be zero in {dtype}, but is {known}.")
    if isinstance(value, jax.Array):
        return value.astype(dtype)
    return jax.device_put(np.array(value, dtype))


def _between(node: Node, source: Space, goal: Space, given: Vector, is_block: bool) -> Work:
    """An operand's product, for vectors that are stored as in other spaces of the same sizes."""
    product = yield node, interface.converted(node.space, given, source, is_block)
    return interface.converted(goal, product, node.image, is_block)


def _shape(node: Node) -> tuple[int, int]:
    return node.image.size, node.space.size


def _in_dtype(space: Space, dtype: np.dtype) -> Space:
    return space if space.dtype == dtype else replace(space, dtype=dtype)


def _common_space(left: Space, right: Space, verb: str) -> Space:
    """The space that knows the most about the parameters, in the widest dtype."""
    trees = [space for space in (left, right) if not space.is_plain]
    if any(space.segments != trees[0].segments for space in trees):
        raise ValueError(
            f"Cannot {verb} operators over different entries of the parameters. Build both from "
            "the same params and wrt."
        )
    spaces = trees or [left, right]
    chosen = min(spaces, key=lambda x: (x.layout.mesh is None, -len(x.layout.shardings)))
    return _in_dtype(chosen, np.result_type(left.dtype, right.dtype))


@jit
def _add_diagonal(product: Vector, diagonal: Vector, vector: Vector) -> Vector:
    return vectors.add(product, 1, vectors.multiply(diagonal, vector))


_add_to_each = jax.vmap(_add_diagonal, in_axes=(0, None, 0))
_scale_entries = jit(vectors.multiply)
_scale_each = jax.vmap(_scale_entries, in_axes=(None, 0))
