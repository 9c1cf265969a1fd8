"""Long column sums that follow from others, and so need no pass of their own.

BatchNorm sums the tangent t of its cotangent g for the bias, and then r·t + ṙ·g for the mean. As r
is the same all along a column, the second sum is r·Σt + ṙ·Σg, and Σg is computed only once.
"""

import math
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from hvp._compiler.config import Thresholds
from hvp._compiler.ir.dependence import downstream
from hvp._compiler.ir.editor import Draft, Editor
from hvp._compiler.ir.graph import Atom, Equation, Graph, Operand, size_of
from hvp._compiler.ir.interpreter import Value
from hvp._compiler.passes.context import Context

_Recipe = Callable[[Draft], jax.Array]
_Axes = tuple[int, ...]

_LINEAR: dict[str, Callable[..., jax.Array]] = {
    "add": operator.add,
    "add_any": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
}
_MOST_STEPS = 8


def derive_sums(graph: Graph, context: Context) -> Graph:
    if not (recipes := _recipes(graph, context.target.tuned)):
        return graph
    derived = _Deriver(recipes).edit(graph)
    context.note("column sums derived from others")
    return derived


class _Deriver(Editor):
    enters_bodies = False

    def __init__(self, recipes: dict[Atom, _Recipe]) -> None:
        self._recipes = recipes

    def wants(self, equation: Equation) -> bool:
        return not self._recipes.keys().isdisjoint(equation.outvars)

    def apply(self, equation: Equation, operands: list[Value]) -> list[Operand]:
        if not self.wants(equation):
            return super().apply(equation, operands)
        return [self._recipes[equation.outvars[0]](self.draft)]


def _recipes(graph: Graph, tuned: Thresholds) -> dict[Atom, _Recipe]:
    tangents = downstream(graph, graph.vector)
    producers, earlier = graph.producers(), dict[tuple[Atom, _Axes], Atom]()

    def sum_of(var: Atom, axes: _Axes, steps: int) -> _Recipe | None:
        if var not in tangents:
            return lambda draft: draft[var].sum(axes)
        if (var, axes) in earlier:
            return lambda draft: draft[earlier[var, axes]]
        if not steps or var not in producers:
            return None
        name, operands = producers[var].primitive.name, producers[var].invars
        whole = [atom for atom in operands if atom.aval.shape == var.aval.shape]
        is_scaled = len(whole) == 1 and (name == "mul" or (name, *whole) == ("div", operands[0]))
        if not is_scaled and (name not in _LINEAR or len(whole) < len(operands)):
            return None
        parts = [part for atom in whole if (part := sum_of(atom, axes, steps - 1))]
        if len(parts) < len(whole):
            return None
        if name in _LINEAR:
            return lambda draft: _LINEAR[name](*(part(draft) for part in parts))
        (factor,) = (atom for atom in operands if atom is not whole[0])
        own = axes if factor.aval.shape else ()
        if any(factor.aval.shape[axis] != 1 for axis in own):
            return None
        scale = operator.mul if name == "mul" else operator.truediv
        return lambda draft: scale(parts[0](draft), jnp.squeeze(draft[factor], own))

    recipes = {}
    for equation in (x for x in graph.equations if is_column_sum(x, tuned)):
        (var,), (out,), axes = equation.invars, equation.outvars, tuple(equation.params["axes"])
        if var in tangents and (recipe := sum_of(var, axes, _MOST_STEPS)):
            recipes[out] = recipe
        earlier.setdefault((var, axes), out)
    return recipes


def is_column_sum(equation: Equation, tuned: Thresholds) -> bool:
    is_sum = equation.primitive.name == "reduce_sum"
    return is_sum and has_long_columns(equation.invars[0], equation.params["axes"], tuned)


def has_long_columns(terms: Atom, axes: Sequence[int], tuned: Thresholds) -> bool:
    shape = terms.aval.shape
    length = math.prod(shape[axis] for axis in axes)
    is_long = length >= tuned.shortest_column and size_of(terms) >= max(
        tuned.fewest_column_entries, length + 1
    )
    return is_long and max(axes) < len(shape) - 1
