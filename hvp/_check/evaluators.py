"""Evaluating a finished graph: as it is, in a wider type, or with its decisions held."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hvp._compiler.backend import Program
from hvp._compiler.ir.graph import Equation, Graph, bodies, is_inexact, size_of, types_of
from hvp._compiler.ir.interpreter import Interpreter, Value, bind, bind_some, evaluate, mark
from hvp._compiler.ir.primitives import CUSTOM_CALLS
from hvp._compiler.passes.loss.widening import Widener

_STEPS = frozenset({"sign", "floor", "ceil", "round"})
_COMPARISONS = frozenset({"eq", "ge", "gt", "le", "lt", "argmax", "argmin"})
_PIECEWISE_LINEAR = frozenset(
    "abs clamp cummax cummin max min reduce_max reduce_min reduce_window_max reduce_window_min rem "
    "scatter-max scatter-min select_and_gather_add select_and_scatter_add sort top_k".split()
)


class Evaluator(Interpreter):
    """For a graph that will not be differentiated again: no derivative rules, and no prints."""

    def step(self, equation: Equation, operands: list[Value]) -> list[Value]:
        if equation.primitive.name in CUSTOM_CALLS:
            return self._run_body(equation.params["call_jaxpr"], operands)
        if equation.primitive.name.startswith("debug_") and not equation.outvars:
            return []
        return super().step(equation, operands)


def run_once(graph: Graph, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """The graph's results in its own types. It compiles."""
    program, data = Program.trace(lambda *x: Evaluator()(graph, x), types_of(graph.arguments))
    return program(*data, *arrays)


class Promoter(Evaluator, Widener):
    """Evaluates in a wider type, for differences that the graph's own cannot resolve."""


class Pair(NamedTuple):
    centre: jax.Array
    moved: jax.Array


def _pair(array: jax.Array | Pair) -> Pair:
    return array if isinstance(array, Pair) else Pair(array, array)


class Freezer(Evaluator):
    """It evaluates at a centre, and at a nearby point with the centre's discrete decisions.

    The gradient of a ReLU network jumps wherever a unit switches, and a finite step switches some
    however small it is. The Hessian is the derivative between the jumps. With the decisions held,
    the gradient is smooth, has that same derivative, and can be differenced.

    Every array is a `Pair`, and the marked ones are those whose two halves can differ.
    """

    def __init__(self) -> None:
        self.has_free_kinks = False  # whether some unit can still switch
        self._in_custom_call = False

    def run(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        return [Value(_pair(value.array), value.marked) for value in super().run(graph, arguments)]

    def step(self, equation: Equation, operands: list[Value]) -> list[Value]:
        name = equation.primitive.name
        operands = [Value(_pair(value.array), value.marked) for value in operands]
        # A search, such as a bisection, finds its answer through its decisions. Held, they would
        # give it a derivative of zero where its custom rule rightly gives another.
        if name == "while" or (name == "scan" and self._in_custom_call):
            results = self._each(equation, operands, evaluate)
            return mark(results, [any(value.marked for value in operands)] * len(results))
        if name == "cond" and equation.params.get("branches_platforms") is None:
            operands[0] = Value(operands[0].array.centre)
        outside = self._in_custom_call
        self._in_custom_call = outside or name in CUSTOM_CALLS
        try:
            return super().step(equation, operands)
        finally:
            self._in_custom_call = outside

    def apply(self, equation: Equation, operands: list[Value]) -> list[Any]:
        name = equation.primitive.name
        pairs = [_pair(value.array) for value in operands]
        is_decision = name in _STEPS or not any(map(is_inexact, equation.outvars))
        if is_decision and not any(bodies(equation)):
            return list(map(_pair, bind(equation, [pair.centre for pair in pairs])))
        moving = [i for i, x in enumerate(equation.invars) if operands[i].marked and is_inexact(x)]
        if name in _PIECEWISE_LINEAR and moving:
            return _along_the_same_piece(equation, pairs, moving)
        return self._each(equation, operands, bind)

    def _each(
        self, equation: Equation, operands: list[Value], compute: Callable[..., list[jax.Array]]
    ) -> list[Pair]:
        pairs = [_pair(value.array) for value in operands]
        centre = compute(equation, [pair.centre for pair in pairs])
        if not any(value.marked for value in operands):
            return list(map(_pair, centre))
        self.has_free_kinks |= any(_is_kink(eq) for body in bodies(equation) for eq in body.walk())
        return list(map(Pair, centre, compute(equation, [pair.moved for pair in pairs])))


def _is_kink(equation: Equation) -> bool:
    """Decisions for many units. Those about one number are a solver's tests of convergence."""
    name = equation.primitive.name
    if name not in _COMPARISONS and not name.startswith("select_and_"):
        return False
    return is_inexact(equation.invars[0]) and size_of(equation.outvars[0]) > 1


def _along_the_same_piece(equation: Equation, pairs: list[Pair], moving: list[int]) -> list[Pair]:
    """A piecewise linear function, continued from the piece that holds at the centre."""
    starts = {i: jnp.asarray(pairs[i].centre) for i in moving}
    # An infinite entry, as in a mask, has not moved.
    shifts = {
        i: jnp.where(pairs[i].moved == start, jnp.zeros_like(start), pairs[i].moved - start)
        for i, start in starts.items()
    }
    function = bind_some(equation, [pair.centre for pair in pairs])
    results, changes = jax.jvp(function, (starts,), (shifts,))
    return [
        Pair(result, result + change) if is_inexact(var) else _pair(result)
        for result, change, var in zip(results, changes, equation.outvars, strict=True)
    ]
