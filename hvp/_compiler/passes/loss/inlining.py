"""Laying a loss open, so that the other passes see its equations side by side."""

from hvp._compiler.ir.editor import Editor
from hvp._compiler.ir.graph import Equation, Graph
from hvp._compiler.ir.interpreter import Interpreter, Value
from hvp._compiler.ir.patterns import Matcher
from hvp._compiler.passes.context import Context


def flatten(graph: Graph, context: Context) -> Graph:
    """Inlines calls, and lifts out the arrays that they and the loops close over."""
    return Interpreter().traced(graph)


def merge(graph: Graph, context: Context) -> Graph:
    """Computes once what the user's code computes twice."""
    return Matcher(graph).graph


def inline_checkpoints(graph: Graph, context: Context) -> Graph:
    """Where a linearization is kept, the planner chooses what to compute again."""
    return _WithoutCheckpoints().edit(graph) if graph.contains("remat2") else graph


class _WithoutCheckpoints(Editor):
    def _checkpoint(self, equation: Equation, operands: list[Value]) -> list[Value]:
        return self._run_body(equation.params["jaxpr"], operands)
