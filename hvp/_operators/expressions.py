"""Matrices that are made of others: expressions of `operations`, and blocks.

A loop can build an expression that is deeper than Python's stack. So an expression is a flat list
in postfix order, and neither the code here nor the pytree that holds the list is recursive.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp

from hvp._operators import blocks, interface
from hvp._operators.operations import (
    Composition,
    Congruence,
    DiagonalShift,
    Node,
    Operation,
    Scaling,
    Shift,
    Sum,
    WithScalar,
    Work,
)
from hvp._operators.products import BuiltIn, Products
from hvp._operators.traits import Allowance, Diagonal, Traits
from hvp._params.space import Space, Vector, jit_on_mesh
from hvp._results.checkpoints import Contents
from hvp._runtime.caches import jit
from hvp._runtime.checksums import digest
from hvp._runtime.xla import is_top_level

Answer = TypeVar("Answer")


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
        )
        if all(isinstance(x, Scaling) for x in operations):
            traits = traits._replace(error_bound=operands[0].error_bound)
        if any(isinstance(x, Sum | Shift | DiagonalShift) for x in operations):
            traits = traits._replace(may_cancel=True)
        is_entrywise = not any(isinstance(x, Composition) for x in operations)
        # Two matrices over batches may or may not be over the same data.
        over_batches = [x for x in self._operands() if interface.passes_of(x)]
        if is_entrywise and len(over_batches) == 1:
            traits = traits._replace(batches=over_batches[0]._traits().batches)
        if is_entrywise and all(x.diagonal for x in operands):
            traits = traits._replace(diagonal=functools.partial(_diagonal_of_parts, self._parts))
        # Checkpoints hold the scalars in this order.
        numbers: list[jax.Array | Vector] = []
        for part in parts:
            if isinstance(part, Traits | WithScalar):
                numbers += part.scalars if isinstance(part, Traits) else [part.scalar]
        hints = [x.non_finite_hint for x in operations if isinstance(x, Congruence)]
        self._known: Traits = traits._replace(scalars=tuple(numbers), hints=(*traits.hints, *hints))
        return self._known

    def _own_contents(self) -> Contents:
        """Checkpoints hold this, and so the names of the operations must stay."""
        found: list[tuple[str, list[int]] | None] = []

        def of_matrix(matrix: Products) -> Node:
            found.append(None)
            return _node_of(matrix)

        def of_operation(part: Operation, *below: Node) -> Node:
            found.append((type(part).__name__, part.checksums(below[0].space)))
            return Node(part, below, *part.spaces(*below))

        fold(self._parts, of_matrix, of_operation)
        return {"arrays": digest(found)}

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
        if is_block and is_top_level() and interface.passes_of(inner):
            # Each part takes a pass, so they are as wide as memory allows.
            most = max(most, (inner._traits().spare_bytes or 0) // 4 // whole.vector_bytes)
            if len(given[0]) > most:
                starts = range(0, len(given[0]), most)
                parts = (self._apply(tuple(x[i : i + most] for x in given), True) for i in starts)
                return tuple(map(jnp.concatenate, zip(*parts, strict=True)))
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
            batches=inner.batches,
            diagonal=inner.diagonal and self._diagonal,
        )

    def _diagonal(self, allowance: Allowance) -> Diagonal | None:
        whole, space = interface.diagonal_of(self._inner, allowance), self._inner._space
        return whole and whole.changed(lambda x: _moved(self._space, space, x, False))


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
    alike = (x.changed(functools.partial(space.convert, source=own)) for x, own in pairs)
    return operation.diagonal_of(space, *alike)


_combined = jit_on_mesh(_combine, (0, 1))


def _node_of(matrix: Products) -> Node:
    return Node(matrix, (), matrix._space, matrix._image)


def _root_of(parts: Sequence[Any]) -> Node:
    return fold(parts, _node_of, lambda part, *below: Node(part, below, *part.spaces(*below)))
