"""Sums, products, factors and shifts of matrices, as a flat list in postfix order.

A loop can build an expression that is deeper than Python's stack, so nothing here is recursive, and
neither is the pytree that holds the list.
"""

import abc
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators import interface
from hvp._operators.fields import Fields
from hvp._operators.products import Products
from hvp._params import vectors
from hvp._params.space import Space, Vector
from hvp._runtime.caches import jit
from hvp._runtime.types import Scalar

Answer = TypeVar("Answer")
BatchTerm = tuple[Scalar, Products] | None

Work = Generator[tuple["Node", Vector], Vector, Vector]
"""Yields an operand and a vector, is sent their product, and at last returns its own."""


class Node(NamedTuple):
    """A matrix, or an operation with its operands, while a product is being computed."""

    part: "Products | Operation"
    operands: tuple["Node", ...]
    space: Space
    image: Space


class Operation(Fields, abc.ABC):
    """Its methods take an answer for each operand, and give the answer for the result."""

    arity = 1

    @abc.abstractmethod
    def multiply(self, node: Node, given: Vector, is_block: bool) -> Work: ...

    def spaces(self, *operands: Node) -> tuple[Space, Space]:
        return operands[0].space, operands[0].image

    def is_semidefinite(self, *flags: bool) -> bool:
        return False

    def error_bound(self, *bounds: Scalar | None) -> Scalar | None:
        return None

    def over_batches(self, *terms: BatchTerm) -> BatchTerm:
        # Two such terms may or may not be over the same data, so their errors cannot be joined.
        found = [term for term in terms if term]
        return found[0] if len(found) == 1 else None

    def scalars(self) -> list[jax.Array]:
        return []


class Sum(Operation):
    arity = 2

    def multiply(self, node: Node, given: Vector, is_block: bool) -> Work:
        left = yield from _between(node.operands[0], node.space, node.image, given, is_block)
        right = yield from _between(node.operands[1], node.space, node.image, given, is_block)
        return tuple(map(jnp.add, left, right))

    def spaces(self, *operands: Node) -> tuple[Space, Space]:
        left, right = operands
        if _shape(left) != _shape(right):
            raise ValueError(f"Cannot add operators of shapes {_shape(left)} and {_shape(right)}.")
        space = _common_space(left.space, right.space, "add")
        is_square = left.space.size == left.image.size
        return space, space if is_square else _common_space(left.image, right.image, "add")

    def is_semidefinite(self, *flags: bool) -> bool:
        return all(flags)


class Composition(Operation):
    arity = 2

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

    def over_batches(self, *terms: BatchTerm) -> BatchTerm:
        return None


class _WithScalar(Operation):
    def __init__(self, scalar: jax.Array) -> None:
        self.scalar = scalar

    def is_semidefinite(self, *flags: bool) -> bool:
        is_known = flags[0] and not isinstance(self.scalar, jax.core.Tracer)
        return is_known and bool(jax.device_get(self.scalar) >= 0)

    def scalars(self) -> list[jax.Array]:
        return [self.scalar]


class Scaling(_WithScalar):
    def multiply(self, node: Node, given: Vector, is_block: bool) -> Work:
        return vectors.scale(self.scalar, (yield node.operands[0], given))

    def error_bound(self, *bounds: Scalar | None) -> Scalar | None:
        return bounds[0]

    def over_batches(self, *terms: BatchTerm) -> BatchTerm:
        (term,) = terms
        return term and (_times(self.scalar, term[0]), term[1])


class Shift(_WithScalar):
    def multiply(self, node: Node, given: Vector, is_block: bool) -> Work:
        return vectors.add((yield node.operands[0], given), self.scalar, given)


class DiagonalShift(Operation):
    def __init__(self, diagonal: Vector) -> None:
        self.diagonal = diagonal

    def multiply(self, node: Node, given: Vector, is_block: bool) -> Work:
        product = yield node.operands[0], given
        return (_add_to_each if is_block else _add_diagonal)(product, self.diagonal, given)

    def scalars(self) -> list[jax.Array]:
        return [_checksum(self.diagonal)]


Parts = Sequence[Products | Operation]


def fold(
    parts: Parts, of_matrix: Callable[[Any], Answer], of_operation: Callable[..., Answer]
) -> Answer:
    """`of_operation` takes an operation, and then the answers for its operands."""
    answers: list[Answer] = []
    for part in parts:
        if isinstance(part, Operation):
            answers[-part.arity :] = [of_operation(part, *answers[-part.arity :])]
        else:
            answers.append(of_matrix(part))
    return answers[0]


def node_of(matrix: Products) -> Node:
    return Node(matrix, (), matrix._space, matrix._image)


def root_of(parts: Parts) -> Node:
    return fold(parts, node_of, lambda part, *below: Node(part, below, *part.spaces(*below)))


def multiply(parts: Parts, given: Vector, is_block: bool) -> Vector:
    def whole() -> Work:
        return (yield root_of(parts), given)

    waiting = [whole()]
    product: Any = None
    while waiting:
        try:
            node, vector = waiting[-1].send(product)
        except StopIteration as end:
            waiting.pop()
            product = end.value
            continue
        if isinstance(node.part, Operation):
            waiting.append(node.part.multiply(node, vector, is_block))
            product = None
        else:
            product = interface.apply_inline(node.part, vector, is_block)
    return tuple(product)


def _between(node: Node, source: Space, goal: Space, given: Vector, is_block: bool) -> Work:
    """An operand's product, for vectors that are stored as in other spaces of the same sizes."""
    convert: Any = jax.vmap(Space.convert, in_axes=(None, 0, None)) if is_block else Space.convert
    product = yield node, convert(node.space, given, source)
    return tuple(convert(goal, product, node.image))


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


_times = jit(lambda a, b: a * jnp.asarray(b, a.dtype))


@jit
def _add_diagonal(product: Vector, diagonal: Vector, vector: Vector) -> Vector:
    return vectors.add(product, 1, vectors.multiply(diagonal, vector))


_add_to_each = jax.vmap(_add_diagonal, in_axes=(0, None, 0))


@jit
def _checksum(vector: Vector) -> jax.Array:
    """Of integers, whose sum is the same in any order. The modulus is a prime."""
    bits = [jax.lax.bitcast_convert_type(piece, np.uint32) % 65521 for piece in vector]
    return jnp.stack([piece.sum(dtype=np.uint32) for piece in bits]).sum(dtype=np.uint32)
