"""Long column sums that follow from others, and so need no pass of their own.

BatchNorm sums the tangent t of its cotangent g for the bias, and then r·t + ṙ·g for the mean. As r
is the same all along a column, the second sum is r·Σt + ṙ·Σg, and Σg is computed only once.
"""

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp

from hvp._compiler.ir.dependence import downstream
from hvp._compiler.ir.graph import Atom, Graph, trace_closed, types_of
from hvp._compiler.ir.interpreter import Known, evaluate_in, lookup
from hvp._compiler.passes.stage.column_sums import is_column_sum

_Recipe = Callable[[Known], jax.Array]
_Axes = tuple[int, ...]

_LINEAR: dict[str, Callable[..., jax.Array]] = {
    "add": operator.add,
    "add_any": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
}
_MOST_STEPS = 8


def derive_sums(graph: Graph, vector_count: int) -> Graph:
    """Of a product, whose last inputs are the vector. The graph itself, if nothing is gained."""
    recipes = _recipes(graph, downstream(graph, graph.inputs[-vector_count:]))
    if not recipes:
        return graph

    def run(*arrays: jax.Array) -> list[jax.Array]:
        known = dict(zip(graph.inputs, arrays, strict=True))
        for equation in graph.equations:
            if equation.outvars and (recipe := recipes.get(equation.outvars[0])):
                known[equation.outvars[0]] = recipe(known)
            else:
                evaluate_in(equation, known)
        return [lookup(known, atom) for atom in graph.outputs]

    return trace_closed(run, types_of(graph.inputs))


def _recipes(graph: Graph, tangents: set[Atom]) -> dict[Atom, _Recipe]:
    producers, earlier = graph.producers(), dict[tuple[Atom, _Axes], Atom]()

    def sum_of(var: Atom, axes: _Axes, steps: int) -> _Recipe | None:
        if var not in tangents:
            return lambda known: lookup(known, var).sum(axes)
        if (var, axes) in earlier:
            return lambda known: known[earlier[var, axes]]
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
            return lambda known: _LINEAR[name](*(part(known) for part in parts))
        (factor,) = (atom for atom in operands if atom is not whole[0])
        own = axes if factor.aval.shape else ()
        if any(factor.aval.shape[axis] != 1 for axis in own):
            return None
        scale = operator.mul if name == "mul" else operator.truediv
        return lambda known: scale(parts[0](known), jnp.squeeze(lookup(known, factor), own))

    recipes = {}
    for equation in filter(is_column_sum, graph.equations):
        (var,), (out,), axes = equation.invars, equation.outvars, tuple(equation.params["axes"])
        if var in tangents and (recipe := sum_of(var, axes, _MOST_STEPS)):
            recipes[out] = recipe
        earlier.setdefault((var, axes), out)
    return recipes
