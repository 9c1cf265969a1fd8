"""Finding a computation in a graph, however it is spelled.

A pattern is a tree of operations with named parts:

    dense = op("add", named("matmul", op("dot_general")), named("bias"))
    for match in Matcher(graph).matches(dense, atom): ...

Between any two operations the matcher skips reshapes, transposes, broadcasts and casts. It reports
them as a `View`, whose strides let the caller check that the axes line up. It also looks inside
calls, tries both orders of commutative operands, and treats a repeated computation as one value.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from hvp._compiler.ir.calls import inline_calls, is_plain_call
from hvp._compiler.ir.dependence import dependents
from hvp._compiler.ir.graph import Atom, Equation, Graph, is_real, variables
from hvp._compiler.ir.interpreter import bind
from hvp._compiler.ir.primitives import ELEMENTWISE, REARRANGING
from hvp._compiler.ir.strides import Strides
from hvp._compiler.ir.structure import eliminate_common_subexpressions

_COMMUTATIVE = frozenset({"add", "add_any", "mul", "max", "min", "and", "or", "eq", "ne"})
IDENTITIES = frozenset({"copy", "name", "sharding_constraint", "reshard", "pvary"})


@dataclass(frozen=True, eq=False)
class View:
    """`atom`, which holds the entries of `source` in another arrangement or floating type."""

    atom: Atom
    source: Atom
    equation: Equation  # which computes the source; None for an input or a literal
    path: tuple[Equation, ...]  # from the source to the atom
    strides: Strides  # in the shape of the reader, which may broadcast the atom further

    @property
    def is_in_place(self) -> bool:
        """Whether the entries are arranged as in the source."""
        return self.strides == Strides.of(self.source.aval.shape)

    @property
    def _rounded_to(self) -> set[np.dtype]:
        own, types = self.source.aval.dtype, (x.outvars[0].aval.dtype for x in self.path)
        return {dtype for dtype in types if dtype != own and dtype.itemsize <= own.itemsize}

    def is_same(self, other: "View") -> bool:
        """Whether the two hold the same numbers in the same places."""
        is_alike = self.source is other.source and self.strides == other.strides
        return is_alike and self._rounded_to == other._rounded_to

    def restride(self, strides: Strides) -> Strides | None:
        """The strides in another array, of which the source has the given ones."""
        for equation in self.path:
            if (moved := strides_after(equation, strides)) is None:
                return None
            strides = moved
        return strides.broadcast(self.strides.shape, range(len(strides.axes)))

    def arrange(self, array: jax.Array) -> jax.Array:
        """Another array with the source's shape, in this arrangement. Its dtype stays."""
        for equation in self.path:
            if equation.primitive.name != "convert_element_type":
                (array,) = bind(equation, [array])
        shape = self.strides.shape
        return array if array.shape == shape else jnp.broadcast_to(array, shape)


def through(views: Sequence[View], strides: Strides | None = None) -> Strides | None:
    """The strides after several views, outermost first, with elementwise operations between.

    `strides` are those of the innermost source, if it stands for another array.
    """
    strides = strides or Strides.of(views[-1].source.aval.shape)
    for view in reversed(views):
        strides = strides and view.restride(strides)
    return strides


@dataclass(frozen=True)
class Match:
    """The named parts of a pattern, outermost first."""

    parts: tuple[tuple[str, View], ...] = ()

    def __getitem__(self, name: str) -> View:
        return self.all(name)[0]

    def __contains__(self, name: str) -> bool:
        return bool(self.all(name))

    def all(self, *names: str) -> list[View]:
        return [view for name, view in self.parts if name in names]


Pattern = Callable[["Matcher", View, Match], Iterator[Match]]
"""Extends a match in every way in which the pattern describes a value."""


class Matcher:
    """Matches refer to `self.graph`: the given one, with the calls that it `enters` inlined."""

    def __init__(
        self,
        graph: Graph,
        enters: Callable[[Equation], bool] = is_plain_call,
        marked: Sequence[Atom] = (),
    ) -> None:
        """`self.marked` is all that depends on the `marked` inputs."""
        self.graph = eliminate_common_subexpressions(inline_calls(graph, enters))
        self.producers = self.graph.producers()
        self.readers = self.graph.readers
        self.marked = dependents(self.graph, marked)

    def matches(self, pattern: Pattern, value: Atom | View) -> Iterator[Match]:
        return pattern(self, value if isinstance(value, View) else self.view(value), Match())

    def match(self, pattern: Pattern, value: Atom | View) -> Match | None:
        return next(self.matches(pattern, value), None)

    def producer(self, atom: Atom) -> Equation | None:
        return None if isinstance(atom, Literal) else self.producers.get(atom)

    def view(self, atom: Atom) -> View:
        equation = self.producer(atom)
        if equation is not None and _keeps_entries(equation):
            inner = self.view(equation.invars[0])
            if (strides := strides_after(equation, inner.strides)) is not None:
                return replace(inner, atom=atom, path=(*inner.path, equation), strides=strides)
        return View(atom, atom, equation, (), Strides.of(getattr(atom.aval, "shape", ())))

    def operands(self, equation: Equation) -> list[View]:
        views = [self.view(atom) for atom in equation.invars]
        if equation.primitive.name not in ELEMENTWISE:
            return views
        shape = equation.outvars[0].aval.shape
        return [
            replace(view, strides=view.strides.broadcast(shape, range(view.atom.aval.ndim)))
            for view in views
        ]

    def has_one_reader(self, view: View) -> bool:
        """Whether nothing else reads the source, in any of the arrangements on the way."""
        atoms = (view.source, *(equation.outvars[0] for equation in view.path))
        return all(self.readers[var] == 1 for var in variables(atoms))


def anything(matcher: Matcher, view: View, match: Match) -> Iterator[Match]:
    yield match


def named(name: str, pattern: Pattern = anything) -> Pattern:
    return lambda matcher, view, match: pattern(matcher, view, Match((*match.parts, (name, view))))


def such_that(test: Callable[[View], bool], pattern: Pattern = anything) -> Pattern:
    return lambda matcher, view, match: pattern(matcher, view, match) if test(view) else iter(())


def in_place(pattern: Pattern) -> Pattern:
    """`pattern`, with nothing rearranged on the way to its reader."""
    return such_that(lambda view: view.is_in_place, pattern)


def constant(value: float) -> Pattern:
    """An array filled with a literal."""
    return such_that(
        lambda v: isinstance(v.source, Literal) and bool(np.all(v.source.val == value))
    )


def one_of(*patterns: Pattern) -> Pattern:
    return lambda *arguments: (match for pattern in patterns for match in pattern(*arguments))


def op(primitive: str, *operands: Pattern) -> Pattern:
    """The result of a primitive. With no patterns for its operands, they may be anything."""

    def pattern(matcher: Matcher, view: View, match: Match) -> Iterator[Match]:
        equation = view.equation
        if equation is None or equation.primitive.name != primitive:
            return
        if not operands:
            yield match
        elif len(operands) == len(equation.invars):
            views = matcher.operands(equation)
            yield from _match_each(matcher, operands, views, match)
            if primitive in _COMMUTATIVE:
                yield from _match_each(matcher, operands, views[::-1], match)

    return pattern


def repeated(wrap: Callable[[Pattern], Pattern], core: Pattern, most: int = 4) -> Pattern:
    """`core` inside up to `most` layers of `wrap`. More layers are tried first."""
    return one_of(wrap(repeated(wrap, core, most - 1)), core) if most else core


def _match_each(
    matcher: Matcher, patterns: Sequence[Pattern], views: Sequence[View], match: Match
) -> Iterator[Match]:
    if not patterns:
        yield match
        return
    for extended in patterns[0](matcher, views[0], match):
        yield from _match_each(matcher, patterns[1:], views[1:], extended)


def _keeps_entries(equation: Equation) -> bool:
    name = equation.primitive.name
    if name != "convert_element_type":
        return name in REARRANGING or name in IDENTITIES
    (before,), (after,) = equation.invars, equation.outvars
    # Rounding to fewer than 16 bits is part of the model.
    return is_real(before) and is_real(after) and after.aval.dtype.itemsize > 1


def strides_after(equation: Equation, strides: Strides) -> Strides | None:
    name, params, shape = equation.primitive.name, equation.params, equation.outvars[0].aval.shape
    if name == "transpose":
        return strides.transposed(params["permutation"])
    if name == "broadcast_in_dim":
        return strides.broadcast(shape, params["broadcast_dimensions"])
    if name == "reshape" and params["dimensions"] is not None:
        strides = strides.transposed(params["dimensions"])
    return strides.reshaped(shape)
