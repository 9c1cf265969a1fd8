"""Keeping the sums of long columns, such as a bias's gradient, in GPU kernels of their own.

If the summed value has other readers, XLA writes it from inside the sum's kernel. That kernel has
few threads, and was seen to take ten times as long as two separate ones.
"""

import collections
from collections.abc import Sequence

from jax import lax

from hvp._compiler.ir.graph import Atom, Equation, Graph, Operand, size_of, variables
from hvp._compiler.ir.interpreter import Interpreter, Value

_FEWEST_ENTRIES, _SHORTEST_COLUMN = 2**19, 1024


class ColumnSumsApart(Interpreter):
    def __init__(self) -> None:
        self._fenced: dict[int, Atom] = {}  # by equation, the operand that it reads from memory

    def run(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        outer, self._fenced = self._fenced, _fences(graph)
        try:
            return super().run(graph, inputs)
        finally:
            self._fenced = outer

    def apply(self, equation: Equation, operands: list[Value]) -> list[Operand]:
        if id(equation) in self._fenced:
            operands = [
                Value(lax.optimization_barrier(x.array))
                if atom is self._fenced[id(equation)]
                else x
                for atom, x in zip(equation.invars, operands, strict=True)
            ]
        return super().apply(equation, operands)


def _fences(graph: Graph) -> dict[int, Atom]:
    producers, fences = graph.producers(), {}
    readers = collections.Counter(var for x in graph.equations for var in variables(x.invars))
    for equation in filter(_is_column_sum, graph.equations):
        reader, var = equation, equation.invars[0]
        # A value that is stored in float16 is summed from there.
        while readers[var] == 1 and var in producers and (source := _rescaled(producers[var])):
            reader, var = producers[var], source
        if readers[var] > 1 and var in producers:
            fences[id(reader)] = var
    return fences


def _is_column_sum(equation: Equation) -> bool:
    if equation.primitive.name != "reduce_sum":
        return False
    axes, terms, sums = (
        equation.params["axes"],
        *map(size_of, (*equation.invars, *equation.outvars)),
    )
    is_long = terms >= max(_FEWEST_ENTRIES, _SHORTEST_COLUMN * sums)
    return is_long and sums > 1 and max(axes) < equation.invars[0].aval.ndim - 1


def _rescaled(equation: Equation) -> Atom | None:
    large = [var for var in variables(equation.invars) if size_of(var) > 1]
    is_light = equation.primitive.name in ("convert_element_type", "mul", "reshape")
    return large[0] if is_light and len(large) == 1 else None
