"""A graph network's matmuls, moved from its edges to its nodes, which are far fewer.

Picking rows commutes with a matmul: x[i]·W = (x·W)[i]. So does adding them up by an index.

JAX clamps an index that is out of range in the value of x[i], but drops that row in the gradient.
After this pass, the derivatives are those of the clamped value.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hvp._compiler.ir.graph import Atom, Equation, size_of
from hvp._compiler.ir.interpreter import bind
from hvp._compiler.ir.patterns import View
from hvp._compiler.passes.loss.substitution import PatternRule, Search, Substitute, Values

_ROW_GATHER = lax.GatherDimensionNumbers((1,), (0,), (0,))
_ROW_SCATTER = lax.ScatterDimensionNumbers((1,), (0,), (0,))
_FEWEST_EDGES_FOR_A_NODE = 2


def _matmul_of_gathered(search: Search, matmul: Equation) -> Substitute | None:
    if not _is_dense(matmul):
        return None
    rows, width = matmul.invars[0], matmul.outvars[0].aval.shape[1]
    join = search.producer(rows)
    is_joined = join and join.primitive.name == "concatenate" and join.params["dimension"] == 1
    parts = join.invars if join and is_joined else [rows]
    gathers = [_row_gather(search, part, width) for part in parts]
    if not any(gathers):
        return None

    def compute(values: Values) -> jax.Array:
        axis = matmul.params["dimension_numbers"][0][1][0]
        weights = lax.split(values[matmul.invars[1]], [x.aval.shape[1] for x in parts], axis)
        terms = [
            _on_nodes(gather, matmul, weight, values)
            if gather
            else bind(matmul, [values[part], weight])[0]
            for part, gather, weight in zip(parts, gathers, weights, strict=True)
        ]
        return sum(terms[1:], terms[0])

    return Substitute("matmul of gathered rows done before the gather", compute)


def _row_gather(search: Search, atom: Atom, width: int) -> Equation | None:
    """The gather that made `atom`, if it repeats whole rows of at least this width."""
    gather = search.producer(atom)
    if gather is None or gather.primitive.name != "gather":
        return None
    if gather.params["dimension_numbers"] != _ROW_GATHER or not _are_edges(search, gather, atom):
        return None
    # A matmul turns a row of any other filling into something else.
    fill = gather.params["fill_value"]
    is_kept = fill is None or fill == 0 or np.isnan(fill)
    return gather if is_kept and atom.aval.shape[1] >= width else None


def _on_nodes(gather: Equation, matmul: Equation, weight: jax.Array, values: Values) -> jax.Array:
    nodes, index = (values[atom] for atom in gather.invars)
    mode = gather.params["mode"]
    if mode != lax.GatherScatterMode.FILL_OR_DROP:
        mode = lax.GatherScatterMode.CLIP  # A broken promise of bounds clips too.
    # A row that is never picked may hold NaN, which must not reach the weight's gradient.
    marks = jnp.zeros((len(nodes), 1), np.int32), index, jnp.ones((len(index), 1), np.int32)
    is_picked = lax.scatter_add(*marks, _ROW_SCATTER, mode=mode) > 0
    (product,) = bind(matmul, [jnp.where(is_picked, nodes, 0), weight])
    return bind(gather, [product, index], slice_sizes=(1, product.shape[1]), mode=mode)[0]


def _sum_of_matmul(search: Search, scatter: Equation) -> Substitute | None:
    base, index, messages = scatter.invars
    is_of_rows = scatter.params["dimension_numbers"] == _ROW_SCATTER
    if not is_of_rows or not _are_edges(search, scatter, messages):
        return None
    messages, bias = _without_bias(search, messages)
    matmul = _private_producer(search, messages)
    if matmul is None or matmul.primitive.name != "dot_general" or not _is_dense(matmul):
        return None
    if size_of(matmul.invars[0]) > size_of(messages):
        return None  # A wider scatter costs more than the matmul.

    def compute(values: Values) -> jax.Array:
        def summed(rows: jax.Array) -> jax.Array:
            zeros = jnp.zeros((base.aval.shape[0], rows.shape[1]), rows.dtype)
            return bind(scatter, [zeros, values[index], rows])[0]

        rows, weight = (values[atom] for atom in matmul.invars)
        (total,) = bind(matmul, [summed(rows), weight])
        counts = summed(jnp.ones((len(rows), 1), rows.dtype))
        if bias is not None:
            total += counts * values[bias.atom][:1]
        # The cotangent of a node with no edge may be NaN, which must not reach the weight's.
        return values[base] + jnp.where(counts > 0, total, 0)

    description = "matmul of summed rows done after the sum"
    return Substitute(description, compute, covers=(search.view(messages),))


def _are_edges(search: Search, indexing: Equation, edges: Atom) -> bool:
    """Whether a gather or a scatter moves whole rows, and far more of them than it has nodes."""
    nodes, shape = indexing.invars[0].aval.shape, edges.aval.shape
    return (
        len(shape) == 2
        and shape[1:] == nodes[1:]
        and shape[0] >= _FEWEST_EDGES_FOR_A_NODE * nodes[0] > 0
        and size_of(edges) >= search.context.target.tuned.fewest_edge_entries
        and all(atom.aval.sharding.mesh.empty for atom in indexing.invars)
    )


def _without_bias(search: Search, atom: Atom) -> tuple[Atom, View | None]:
    addition = _private_producer(search, atom)
    if addition is not None and addition.primitive.name == "add":
        for term, bias in (addition.invars, addition.invars[::-1]):
            is_whole = term.aval.shape == atom.aval.shape and bias.aval.ndim == 2
            if is_whole and (view := search.view(bias)).strides.is_constant_along([0]):
                return term, view
    return atom, None


def _private_producer(search: Search, atom: Atom) -> Equation | None:
    equation = search.producer(atom)
    return equation if equation is not None and search.readers[atom] == 1 else None


def _is_dense(matmul: Equation) -> bool:
    """Whether it multiplies rows by a matrix, all in one precision of at least float32."""
    (contracted, _), (batch, _) = matmul.params["dimension_numbers"]
    kinds = [atom.aval for atom in (*matmul.invars, *matmul.outvars)]
    is_plain = all(kind.ndim == 2 and kind.sharding.mesh.empty for kind in kinds)
    is_wide = {kind.dtype.name for kind in kinds} in ({"float32"}, {"float64"})
    return is_plain and is_wide and tuple(contracted) == (1,) and not batch


RULES = (
    PatternRule(("dot_general",), _matmul_of_gathered),
    PatternRule(("scatter-add",), _sum_of_matmul),
)
