"""(A·B + C·D)ᵀ as Bᵀ·Aᵀ + Dᵀ·Cᵀ, which a matmul gives for nothing.

JAX computes a weight's gradient transposed, and then turns it. XLA undoes that for one matmul, but
not for the sum of two that the gradient's tangent is.
"""

from hvp._compiler.ir.editor import Draft, Editor
from hvp._compiler.ir.graph import Atom, Equation, Graph, Operand
from hvp._compiler.ir.interpreter import Value, arrays_of, bind
from hvp._compiler.passes.context import Context

_SUMS = ("add", "add_any")


def fold_transposes(graph: Graph, context: Context) -> Graph:
    return _Folder().edit(graph)


class _Folder(Editor):
    """The array of each matmul and sum that it wants is the transpose of what the graph had."""

    def __init__(self) -> None:
        self._turned: set[Atom] = set()

    def write(self, draft: Draft) -> None:
        producers = draft.graph.producers()

        def terms(atom: Atom, permutation: tuple[int, ...]) -> list[Atom] | None:
            """All the values of a sum, if its terms can be transposed and have no other reader."""
            equation = producers.get(atom) if self.has_one_reader(atom) else None
            if equation is None or equation.primitive.name not in _SUMS:
                return [atom] if equation and _exchange(equation) == permutation else None
            first, second = (terms(x, permutation) for x in equation.invars)
            is_whole = all(x.aval.shape == atom.aval.shape for x in equation.invars)
            return [atom, *first, *second] if first and second and is_whole else None

        for step in draft.graph.equations:
            is_transpose = step.primitive.name == "transpose"
            if is_transpose and (found := terms(step.invars[0], step.params["permutation"])):
                self._turned.update(found, step.outvars)
        super().write(draft)

    def wants(self, equation: Equation) -> bool:
        return not self._turned.isdisjoint(equation.outvars)

    def apply(self, equation: Equation, operands: list[Value]) -> list[Operand]:
        name, params, arrays = equation.primitive.name, equation.params, arrays_of(operands)
        if name in _SUMS or not self.wants(equation):
            return bind(equation, arrays)
        if name == "transpose":
            return arrays
        numbers = tuple(pair[::-1] for pair in params["dimension_numbers"])
        precision = params["precision"] and params["precision"][::-1]
        return bind(equation, arrays[::-1], dimension_numbers=numbers, precision=precision)


def _exchange(equation: Equation) -> tuple[int, ...] | None:
    """The permutation of a matmul's result that exchanging its operands makes."""
    if equation.primitive.name != "dot_general" or equation.params["out_sharding"] is not None:
        return None
    if not isinstance(equation.params["precision"], tuple | None):
        return None  # an algorithm may treat its operands differently
    (contracted, _), (batch, _) = equation.params["dimension_numbers"]
    middle, end = equation.invars[0].aval.ndim - len(contracted), equation.outvars[0].aval.ndim
    return (*range(len(batch)), *range(middle, end), *range(len(batch), middle))
