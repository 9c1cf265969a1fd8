"""Matrices that are made of others: sums, products, factors, shifts, scalings and blocks.

A loop can build an expression that is deeper than Python's stack. So an expression is a flat list
in postfix order, and neither the code here nor the pytree that holds the list is recursive.
"""

import abc
import functools
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators import blocks, interface
from hvp._operators.fields import Fields
from hvp._operators.products import BuiltIn, Products
from hvp._operators.traits import Allowance, BatchTerm, Diagonal, OverBatches, Traits
from hvp._params import vectors
from hvp._params.diagonals import is_finite
from hvp._params.space import Space, Vector, jit_on_mesh
from hvp._runtime import scalars
from hvp._runtime.caches import jit
from hvp._runtime.types import Scalar

Answer = TypeVar("Answer")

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

    def batch_term(self, *terms: BatchTerm | None) -> BatchTerm | None:
        # Two such terms may or may not be over the same data, so their errors cannot be joined.
        found = [term for term in terms if term]
        return found[0] if len(found) == 1 else None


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

    def batch_term(self, *terms: BatchTerm | None) -> None:
        return None


class _WithScalar(Operation):
    def __init__(self, scalar: Any) -> None:
        self.scalar = scalar


class Scaling(_WithScalar):
    def multiply(self, node: Node, given: Vector, is_block: bool) -> Work:
        return vectors.scale(self.scalar, (yield node.operands[0], given))

    def diagonal_of(self, space: Space, *operands: Diagonal) -> Diagonal:
        ((value, stderr, passes),) = operands
        size = jnp.abs(self.scalar)
        return Diagonal(vectors.scale(self.scalar, value), vectors.scale(size, stderr), passes)

    def batch_term(self, *terms: BatchTerm | None) -> BatchTerm | None:
        (term,) = terms
        return term and BatchTerm(term.batches, (*term.factors, self.scalar))


class Shift(_WithScalar):
    def multiply(self, node: Node, given: Vector, is_block: bool) -> Work:
        return vectors.add((yield node.operands[0], given), self.scalar, given)

    def diagonal_of(self, space: Space, *operands: Diagonal) -> Diagonal:
        ones = space.masked(tuple(map(jnp.ones_like, space.zeros())))
        return operands[0]._replace(value=vectors.add(operands[0].value, self.scalar, ones))


class DiagonalShift(_WithScalar):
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
        return _changed(operands[0], functools.partial(vectors.multiply, squares))

    def batch_term(self, *terms: BatchTerm | None) -> BatchTerm | None:
        (term,) = terms
        return term and BatchTerm(_ScaledBatches(term.batches, self), term.factors)

    def non_finite_hint(self) -> str:
        hint = "The diagonal must be positive wherever it counts."
        return "" if is_finite(self.space, self.diagonal) else hint


class _ScaledBatches(Fields):
    """Each batch's matrix is scaled like their sum."""

    def __init__(self, inner: OverBatches, scaling: Congruence) -> None:
        self._inner, self._scaling = inner, scaling
        self.space, self.traceable = inner.space, inner.traceable

    @property
    def batch_count(self) -> int:
        return self._inner.batch_count

    @property
    def keeps_order(self) -> bool:
        return self._inner.keeps_order

    def batch_quadratics(self, block: Vector) -> tuple[jax.Array, jax.Array]:
        diagonal = self.space.convert(self._scaling.diagonal, self._scaling.space)
        return self._inner.batch_quadratics(_scale_each(diagonal, block))

    def for_compiling(self) -> Self:
        return self._replace(_inner=self._inner.for_compiling())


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


class Expression(BuiltIn):
    """An operation on matrices. It takes over the parts of those that are expressions."""

    __slots__ = ("_known",)  # outside the pytree; each product asks for the traits

    def __init__(self, operation: Operation, *operands: Products) -> None:
        self._space, self._image = operation.spaces(*map(_node_of, operands))
        self._parts: list[Products | Operation] = []
        for operand in operands:
            self._parts += operand._parts if isinstance(operand, Expression) else [operand]
        self._parts.append(operation)

    def _operands(self) -> list[Products]:
        return [part for part in self._parts if isinstance(part, Products)]

    def _apply(self, given: Vector, is_block: bool) -> Vector:
        def whole() -> Work:
            return (yield _root_of(self._parts), given)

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
                product = node.part._apply(vector, is_block)
        return tuple(product)

    def _traits(self) -> Traits:
        if hasattr(self, "_known"):
            return self._known
        parts: list[Any] = [x if isinstance(x, Operation) else x._traits() for x in self._parts]
        operands = [x for x in parts if isinstance(x, Traits)]
        operations = [x for x in parts if isinstance(x, Operation)]
        is_semidefinite = all(x.semidefinite for x in operands)
        is_semidefinite &= all(x.keeps_semidefinite for x in operations)
        traits = Traits.inherited(
            operands,
            is_compiled=all(x.is_queued for x in operands),
            semidefinite=is_semidefinite,
            gram_like=is_semidefinite,
            batch_term=fold(parts, lambda x: x.batch_term, lambda x, *y: x.batch_term(*y)),
        )
        if all(isinstance(x, Scaling) for x in operations):
            traits = traits._replace(error_bound=operands[0].error_bound)
        is_entrywise = not any(isinstance(x, Composition) for x in operations)
        if is_entrywise and all(x.diagonal for x in operands):
            traits = traits._replace(diagonal=functools.partial(_diagonal_of_parts, self._parts))
        # Checkpoints hold the scalars in this order.
        numbers: list[jax.Array | Vector] = []
        for part in parts:
            if isinstance(part, Traits | _WithScalar):
                numbers += part.scalars if isinstance(part, Traits) else [part.scalar]
        hints = [x.non_finite_hint for x in operations if isinstance(x, Congruence)]
        self._known: Traits = traits._replace(scalars=tuple(numbers), hints=(*traits.hints, *hints))
        return self._known

    def _settled(self) -> Self:
        settled = super()._settled()
        root = _root_of(settled._parts)
        return settled._replace(_space=root.space, _image=root.image)


class Wrapper(BuiltIn):
    """A square matrix whose products are those of one other."""

    def __init__(self, inner: Products, space: Space | None = None) -> None:
        self._inner, self._space = inner, space or inner._space

    def _apply(self, given: Vector, is_block: bool) -> Vector:
        return self._inner._apply(given, is_block)

    def _traits(self) -> Traits:
        inner = self._inner._traits()
        return Traits.inherited([inner], is_compiled=inner.is_queued, diagonal=inner.diagonal)

    def _settled(self) -> Self:
        settled = super()._settled()
        layout = settled._inner._space.layout
        if self._inner._space.layout == self._space.layout != layout:
            return settled._replace(_space=replace(self._space, layout=layout))
        return settled


class Block(Wrapper):
    _MOST_WHOLE_BYTES = 2**28  # solvers size their blocks for the short vectors

    def _apply(self, given: Vector, is_block: bool) -> Vector:
        inner, whole = self._inner, self._inner._space
        most = max(1, self._MOST_WHOLE_BYTES // whole.vector_bytes)
        if is_block and len(given[0]) > most:
            one = functools.partial(self._apply, is_block=False)
            return blocks.for_each(one, given, True, most, self.traceable)
        product = interface.apply(inner, _moved(whole, self._space, given, is_block), is_block)
        return _moved(self._space, whole, product, is_block)

    def _traits(self) -> Traits:
        # All blocks of an operator run the same product, which no solver should compile again.
        inner = self._inner._traits()
        return Traits.inherited(
            [inner._replace(is_own_program=True)],
            is_compiled=self._space.layout.mesh is None,
            semidefinite=inner.semidefinite,
            gram_like=inner.gram_like,
            diagonal=inner.diagonal and self._diagonal,
        )

    def _diagonal(self, allowance: Allowance) -> Diagonal | None:
        whole, space = interface.diagonal_of(self._inner, allowance), self._inner._space
        return whole and _changed(whole, lambda x: _moved(self._space, space, x, False))


@functools.partial(jit, static_argnums=(0, 1, 3))
def _moved(goal: Space, source: Space, given: Vector, is_block: bool) -> Vector:
    """The entries that two spaces over the same parameters share, and zero for the others."""

    def move(vector: Vector) -> Vector:
        leaves = dict(zip(source.positions, source.to_leaves(vector), strict=True))
        zeros = zip(goal.positions, goal.to_leaves(goal.zeros()), strict=True)
        return goal.from_leaves([leaves.get(*pair) for pair in zeros])

    return jax.vmap(move)(given) if is_block else move(given)


def fold(
    parts: Sequence[Any], of_matrix: Callable[[Any], Answer], of_operation: Callable[..., Answer]
) -> Answer:
    """`of_operation` takes an operation, and then the answers for its operands."""
    answers: list[Answer] = []
    for part in parts:
        if isinstance(part, Operation):
            answers[-part.arity :] = [of_operation(part, *answers[-part.arity :])]
        else:
            answers.append(of_matrix(part))
    return answers[0]


def _diagonal_of_parts(parts: Sequence[Any], allowance: Allowance) -> Diagonal | None:
    found: dict[int, Diagonal | None] = {}
    for part in parts:
        if isinstance(part, Products) and id(part) not in found:
            found[id(part)] = interface.diagonal_of(part, allowance)
            if found[id(part)] is None:
                return None

    def combined(part: Operation, *below: tuple[Node, Diagonal]) -> tuple[Node, Diagonal]:
        nodes, diagonals = zip(*below, strict=True)
        space, image = part.spaces(*nodes)
        diagonal = _combined(space, tuple(x.space for x in nodes), part, diagonals)
        return Node(part, nodes, space, image), diagonal

    return fold(parts, lambda x: (_node_of(x), found[id(x)]), combined)[1]


def _combine(
    space: Space, sources: Sequence[Space], operation: Operation, diagonals: Sequence[Diagonal]
) -> Diagonal:
    pairs = zip(diagonals, sources, strict=True)
    alike = (_changed(x, functools.partial(space.convert, source=own)) for x, own in pairs)
    return operation.diagonal_of(space, *alike)


_combined = jit_on_mesh(_combine, (0, 1))


def _changed(diagonal: Diagonal, change: Callable[[Vector], Vector]) -> Diagonal:
    return Diagonal(change(diagonal.value), change(diagonal.stderr), diagonal.passes)


def _node_of(matrix: Products) -> Node:
    return Node(matrix, (), matrix._space, matrix._image)


def _root_of(parts: Sequence[Any]) -> Node:
    return fold(parts, _node_of, lambda part, *below: Node(part, below, *part.spaces(*below)))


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
