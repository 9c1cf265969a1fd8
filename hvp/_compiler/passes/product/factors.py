"""One factor for each tangent in a run of elementwise steps.

The derivatives of GELU and its like multiply a tangent by a dozen arrays, one after another. That
is too many to keep in float16, so their float32 sources would be kept instead. Multiplied out, the
run is c₁·t₁ + c₂·t₂, and only the factors c are needed.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from hvp._compiler.ir.editor import Editor
from hvp._compiler.ir.graph import (
    Equation,
    Graph,
    Operand,
    size_of,
    variables,
)
from hvp._compiler.ir.interpreter import Value, arrays_of, bind
from hvp._compiler.ir.structure import eliminate_common_subexpressions
from hvp._compiler.passes.context import Context

_MOST_TERMS = 6
_SUMS = {"add": (1.0, 1.0), "add_any": (1.0, 1.0), "sub": (1.0, -1.0), "neg": (-1.0,)}


class _Term(NamedTuple):
    tangent: Operand
    factor: Operand | float


class _Sum(NamedTuple):
    """A tangent multiplied out. The arrays are held, so that their ids stay their own."""

    value: Operand
    terms: dict[int, _Term]  # by the tangent's id
    read: dict[int, Operand]  # the large factors that computing `value` takes


def collect_factors(graph: Graph, context: Context) -> Graph:
    collector = _Collector(graph, context.target.tuned.smallest_narrowed_factor)
    collected = collector.edit(graph)
    if not collector.has_gained:
        return graph
    context.note("elementwise factors collected")
    return eliminate_common_subexpressions(collected)


class _Collector(Editor):
    def __init__(self, graph: Graph, fewest_entries: int) -> None:
        sums = (step for step in graph.walk() if step.primitive.name == "reduce_sum")
        self._summed = set(variables(step.invars[0] for step in sums))
        self._fewest_entries = fewest_entries
        self._sums: dict[int, _Sum] = {}
        self.has_gained = False

    def wants(self, equation: Equation) -> bool:
        if equation.primitive.name not in (*_SUMS, "mul", "div"):
            return False
        (out,) = equation.outvars
        is_single = all(x.aval.dtype == np.float32 for x in (out, *equation.invars))
        return is_single and out in self.draft.marked and size_of(out) >= self._fewest_entries

    def apply(self, equation: Equation, operands: list[Value]) -> list[Operand]:
        results = bind(equation, arrays_of(operands))
        parts = _linear_parts(equation, operands) if self.wants(equation) else []
        # A tangent that is broadcast, such as a mean's, would need a large factor of its own.
        if not parts or any(part.tangent.shape != results[0].shape for part in parts):
            return results
        (value,), terms, read = results, dict[int, _Term](), dict[int, Operand]()
        for tangent, factor in parts:
            known = self._sums.get(id(tangent))
            read |= (known.read if known else {}) | _large([factor], value)
            earlier: dict[int, Operand] = {}
            for key, term in (known.terms if known else {id(tangent): _Term(tangent, 1.0)}).items():
                found = _scaled(term.factor, factor, earlier)
                total = terms[key].factor + found if key in terms else found
                terms[key] = term._replace(factor=total)
        large = _large([term.factor for term in terms.values()], value)
        # A plain sum with several readers is where a run begins.
        if len(terms) > _MOST_TERMS or not (read or self.has_one_reader(equation.outvars[0])):
            return results
        if len(large) < len(read):
            products = (term.tangent * term.factor for term in terms.values())
            value, read = functools.reduce(jnp.add, products), large
            self.has_gained = True
        # What is summed is stored, so its other readers need not know its terms.
        if equation.outvars[0] not in self._summed:
            self._sums[id(value)] = _Sum(value, terms, read)
        return [value]


def _linear_parts(equation: Equation, operands: list[Value]) -> list[_Term]:
    """The equation as a sum of tangents times factors, if it is one."""
    name, flags = equation.primitive.name, [operand.marked for operand in operands]
    arrays = arrays_of(operands)
    if name in _SUMS and all(flags):
        return list(map(_Term, arrays, _SUMS[name]))
    if name == "mul" and sum(flags) == 1:
        return [_Term(*(arrays if flags[0] else arrays[::-1]))]
    if name == "div" and flags == [True, False]:
        return [_Term(arrays[0], 1 / arrays[1])]
    return []


def _scaled(factor: Operand | float, by: Operand | float, earlier: dict[int, Operand]) -> Operand:
    """Tangents that shared a factor still do."""
    if isinstance(factor, float) and factor == 1:
        return by
    if isinstance(by, float) and by == 1:
        return factor
    if id(factor) not in earlier:
        earlier[id(factor)] = factor * by
    return earlier[id(factor)]


def _large(factors: Sequence[Operand | float], like: Operand) -> dict[int, Operand]:
    return {id(x): x for x in factors if np.shape(x) == like.shape}
