"""Evaluating a finished graph, in its own floating-point types or in a wider one."""

from hvp._compiler.ir.graph import Equation
from hvp._compiler.ir.interpreter import Interpreter, Value
from hvp._compiler.ir.primitives import CUSTOM_CALLS
from hvp._compiler.passes.loss.widening import Widener


class Evaluator(Interpreter):
    """For a graph that will not be differentiated again: no derivative rules, and no prints."""

    def step(self, equation: Equation, operands: list[Value]) -> list[Value]:
        if equation.primitive.name in CUSTOM_CALLS:
            return self._run_body(equation.params["call_jaxpr"], operands)
        if equation.primitive.name.startswith("debug_") and not equation.outvars:
            return []
        return super().step(equation, operands)


class Promoter(Evaluator, Widener):
    """Evaluates in a wider type, for differences that the graph's own cannot resolve."""
