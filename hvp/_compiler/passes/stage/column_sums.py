"""Giving the sums of long columns, such as a bias's gradient, GPU kernels that suit them.

If the summed value has other readers, XLA writes it from inside the sum's kernel. That kernel has
few threads, and was seen to take ten times as long as two separate ones. XLA also gives a column of
a few thousand entries to a single block of threads, which leaves most of the GPU idle.

The sum of a centred value, which a variance takes to mend its rounding, is needed only much later.
XLA would join it to whatever else reads that value meanwhile, such as a depthwise convolution.
"""

import collections
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from hvp._compiler.config import Thresholds
from hvp._compiler.ir.editor import Draft, Editor
from hvp._compiler.ir.graph import Atom, Equation, Graph, Operand, is_real, size_of, variables
from hvp._compiler.ir.interpreter import Value, arrays_of, bind
from hvp._compiler.passes.context import Context
from hvp._compiler.passes.product.derived_sums import has_long_columns, is_column_sum

_PARTS = 32
_NARROWEST_MATMUL = 8


def set_apart(graph: Graph, context: Context) -> Graph:
    tuned = context.target.tuned
    if any(is_column_sum(x, tuned) or _vector_side(x, tuned) is not None for x in graph.walk()):
        return _SumsApart(tuned).edit(graph)
    return graph


class _SumsApart(Editor):
    def __init__(self, tuned: Thresholds) -> None:
        self._tuned, self._stored, self._centrings = tuned, set[Atom](), dict[Atom, Equation]()

    def write(self, draft: Draft) -> None:
        terms = _terms_to_store(draft.graph, self._tuned)
        self._centrings |= _centrings(draft.graph, terms)
        self._stored |= terms - self._centrings.keys()
        super().write(draft)

    def wants(self, equation: Equation) -> bool:
        is_matmul = _vector_side(equation, self._tuned) is not None
        is_stored = not self._stored.isdisjoint(equation.outvars)
        is_alone = self._centring_under(equation) is not None
        return is_matmul or is_stored or is_alone or _needs_splitting(equation, self._tuned)

    def _centring_under(self, equation: Equation) -> Equation | None:
        is_sum = is_column_sum(equation, self._tuned)
        return self._centrings.get(equation.invars[0]) if is_sum else None

    def apply(self, equation: Equation, operands: list[Value]) -> list[Operand]:
        if centring := self._centring_under(equation):
            # Behind a barrier of their own, the array and its mean have no other reader.
            own = lax.optimization_barrier(self.draft.arrays(centring.invars))
            operands = [Value(bind(centring, own)[0], operands[0].marked)]
        if _needs_splitting(equation, self._tuned):
            arrays = [_in_two_steps(operands[0].array, equation.outvars[0].aval.shape)]
        elif (side := _vector_side(equation, self._tuned)) is not None:
            arrays = [_as_a_matmul(equation, arrays_of(operands), side)]
        else:
            arrays = super().apply(equation, operands)
        # All readers get the stored array, so that XLA can take several sums in one pass.
        results = zip(equation.outvars, arrays, strict=True)
        return [lax.optimization_barrier(x) if var in self._stored else x for var, x in results]


def _needs_splitting(equation: Equation, tuned: Thresholds) -> bool:
    if not is_column_sum(equation, tuned) or not _is_off_any_mesh(equation):
        return False
    axes, length = equation.params["axes"], size_of(*equation.invars) // size_of(*equation.outvars)
    are_leading = max(axes) == len(axes) - 1
    is_single = equation.invars[0].aval.dtype == "float32"
    return (
        is_single
        and are_leading
        and length <= tuned.longest_unsplit_column
        and length % _PARTS == 0
    )


def _terms_to_store(graph: Graph, tuned: Thresholds) -> set[Atom]:
    producers, found = graph.producers(), set()
    readers = collections.Counter(var for x in graph.equations for var in variables(x.invars))
    for equation in (x for x in graph.equations if is_column_sum(x, tuned)):
        var = equation.invars[0]
        # A value that is stored in float16 is summed from there.
        while readers[var] == 1 and var in producers and (source := _rescaled(producers[var])):
            var = source
        if readers[var] > 1:
            found.add(var)
    return found


def _centrings(graph: Graph, terms: set[Atom]) -> dict[Atom, Equation]:
    """The terms that are another less a row. Each kernel rounds that alike, so none is stored."""
    return {
        x.outvars[0]: x
        for x in graph.equations
        if x.primitive.name == "sub"
        and size_of(x.invars[1]) < size_of(x.outvars[0])
        and terms.issuperset(variables([x.invars[0], *x.outvars]))
    }


def _vector_side(equation: Equation, tuned: Thresholds) -> int | None:
    """Where a matmul has a vector, if XLA would turn it into a column sum."""
    if equation.primitive.name != "dot_general" or not _is_off_any_mesh(equation):
        return None
    for side, axes in enumerate(equation.params["dimension_numbers"][0]):
        matrix, other = equation.invars[side], equation.invars[1 - side]
        length = math.prod(matrix.aval.shape[axis] for axis in axes)
        if size_of(other) == length and is_real(matrix) and has_long_columns(matrix, axes, tuned):
            return 1 - side
    return None


def _as_a_matmul(matmul: Equation, arrays: list[Operand], side: int) -> Operand:
    """With columns of zeros beside the vector. A barrier alone would not keep the sum apart."""
    vector = arrays[side]
    padded = jnp.pad(vector[..., None], [(0, 0)] * vector.ndim + [(0, _NARROWEST_MATMUL - 1)])
    arrays[side] = lax.optimization_barrier(padded)
    axis = -1 if side else vector.ndim - len(matmul.params["dimension_numbers"][0][0])
    return lax.index_in_dim(bind(matmul, arrays)[0], 0, axis, keepdims=False)


def _in_two_steps(terms: Operand, shape: Sequence[int]) -> Operand:
    return lax.optimization_barrier(terms.reshape(_PARTS, -1, *shape).sum(1)).sum(0)


def _is_off_any_mesh(equation: Equation) -> bool:
    return all(atom.aval.sharding.mesh.empty for atom in equation.invars)


def _rescaled(equation: Equation) -> Atom | None:
    large = [var for var in variables(equation.invars) if size_of(var) > 1]
    is_light = equation.primitive.name in ("convert_element_type", "mul", "reshape")
    return large[0] if is_light and len(large) == 1 else None
