"""(A·B + C·D)ᵀ as Bᵀ·Aᵀ + Dᵀ·Cᵀ, which a matmul gives for nothing.

JAX computes a weight's gradient transposed, and then turns it. XLA undoes that for one matmul, but
not for the sum of two that the gradient's tangent is.
"""

import collections

from jax.extend.core import Var

from hvp._compiler.ir.graph import Atom, Equation, Graph, renamed, variables

_SUMS = ("add", "add_any")


def fold_transposes(graph: Graph) -> Graph:
    """The graph without the transposes of sums of matmuls. Its bodies are left as they are."""
    producers = graph.producers()
    read = (atom for equation in graph.equations for atom in equation.invars)
    readers = collections.Counter(variables([*read, *graph.outputs]))

    def terms(var: Atom, permutation: tuple[int, ...]) -> list[Atom] | None:
        """All the values of a sum, if its terms can be transposed and nothing else reads any."""
        equation = producers.get(var) if isinstance(var, Var) and readers[var] == 1 else None
        if equation is None or equation.primitive.name not in _SUMS:
            return [var] if equation and _exchange(equation) == permutation else None
        first, second = (terms(atom, permutation) for atom in equation.invars)
        is_whole = all(atom.aval.shape == var.aval.shape for atom in equation.invars)
        return [var, *first, *second] if first and second and is_whole else None

    turned: dict[Atom, Atom] = {}
    for equation in graph.equations:
        is_transpose = equation.primitive.name == "transpose"
        if is_transpose and (found := terms(equation.invars[0], equation.params["permutation"])):
            (out,) = equation.outvars
            turned |= {var: Var(out.aval) for var in found[1:]} | {found[0]: out}

    equations = []
    for equation in graph.equations:
        if not turned.keys().isdisjoint(equation.outvars):
            equations.append(_transposed(equation, turned))
        elif turned.keys().isdisjoint(variables(equation.invars)):
            equations.append(equation)
    return Graph(graph.inputs, tuple(equations), graph.outputs)


def _exchange(equation: Equation) -> tuple[int, ...] | None:
    """The permutation of a matmul's result that exchanging its operands makes."""
    if equation.primitive.name != "dot_general" or equation.params["out_sharding"] is not None:
        return None
    if not isinstance(equation.params["precision"], tuple | None):
        return None  # an algorithm may treat its operands differently
    (contracted, _), (batch, _) = equation.params["dimension_numbers"]
    middle, end = equation.invars[0].aval.ndim - len(contracted), equation.outvars[0].aval.ndim
    return (*range(len(batch)), *range(middle, end), *range(len(batch), middle))


def _transposed(equation: Equation, turned: dict[Atom, Atom]) -> Equation:
    outvars, params = renamed(equation.outvars, turned), equation.params
    if equation.primitive.name in _SUMS:
        return equation.replace(invars=renamed(equation.invars, turned), outvars=outvars)
    numbers = tuple(pair[::-1] for pair in params["dimension_numbers"])
    precision = params["precision"] and params["precision"][::-1]
    params = params | {"dimension_numbers": numbers, "precision": precision}
    return equation.replace(invars=equation.invars[::-1], outvars=outvars, params=params)
