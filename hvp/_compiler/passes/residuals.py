"""Which values to keep from the linearization, and which to compute again in each product.

The values that do not depend on the vector form a graph. Keeping the fewest bytes from which the
rest is cheap to recompute is a minimum cut in it. Values that are `free` are in memory anyway.
"""

from collections.abc import Callable, Iterable

import numpy as np

from hvp._compiler.ir.graph import Atom, Equation, Graph, bytes_of, size_of, variables
from hvp._compiler.ir.primitives import (
    FUSIBLE,
    REDUCTIONS,
    TRANSCENDENTALS,
    consists_of,
    viewed,
)
from hvp._compiler.passes.context import Context

_COST_OF_A_BUFFER = 16 * 2**10  # bytes; each one is also an argument to pass on every call
_UNCUTTABLE = 2**30
_SHARE_OF_NARROW = 0.56  # so that three float16 arrays, but not four, replace one in float32


def choose(graph: Graph, tangents: set[Atom], free: Iterable[Atom], context: Context) -> list[Atom]:
    """The "lean" plan computes all again but convolutions, matmuls and loops. The "keep" plan does
    so only with what XLA fuses into a kernel that the product runs anyway.
    """
    if context.memory == "lean":
        light = FUSIBLE | REDUCTIONS
        return _minimum_cut(graph, tangents, lambda eq: consists_of(eq, light), free, bytes_of)
    cheap = FUSIBLE - {"concatenate", "stack", "pad"}
    if context.target.platform == "cpu":
        cheap -= TRANSCENDENTALS
    producers = graph.producers()

    pinned: set[Atom] = set()
    for equation in _linear_part(graph, tangents):
        if not consists_of(equation, FUSIBLE | REDUCTIONS):
            operands = (var for var in variables(equation.invars) if var not in tangents)
            pinned.update(viewed(var, producers) for var in operands)

    def is_recomputable(equation: Equation) -> bool:
        if equation.primitive.name == "broadcast_in_dim" and not any(variables(equation.invars)):
            return True  # a constant
        return pinned.isdisjoint(equation.outvars) and consists_of(equation, cheap)

    return _minimum_cut(graph, tangents, is_recomputable, pinned.union(free), _bytes_read)


def _bytes_read(var: Atom) -> int:
    """A narrow value serves one kernel, where its float32 source would be read by several."""
    is_narrow = bytes_of(var) < 4 * size_of(var)
    return int(bytes_of(var) * (_SHARE_OF_NARROW if is_narrow else 1))


def _linear_part(graph: Graph, tangents: set[Atom]) -> list[Equation]:
    return [equation for equation in graph.equations if not tangents.isdisjoint(equation.outvars)]


def _minimum_cut(
    graph: Graph,
    tangents: set[Atom],
    is_recomputable: Callable[[Equation], bool],
    free: Iterable[Atom],
    cost_of: Callable[[Atom], int],
) -> list[Atom]:
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import breadth_first_order, maximum_flow

    producers = graph.producers()
    read = [atom for equation in _linear_part(graph, tangents) for atom in equation.invars]
    wanted = dict.fromkeys(var for var in variables([*read, *graph.outputs]) if var not in tangents)

    # Value i is the edge from node 2i + 2 to node 2i + 3, and cutting it keeps the value.
    source, sink = 0, 1
    values = list(wanted)
    number = {var: index for index, var in enumerate(values)}
    edges = {(2 * index + 3, sink): _UNCUTTABLE for index in range(len(values))}
    for index, var in enumerate(values):  # grows as it goes
        if var not in producers or not is_recomputable(producers[var]):
            edges[source, 2 * index + 2] = _UNCUTTABLE
            continue
        for parent in variables(producers[var].invars):
            if parent not in number:
                number[parent] = len(values)
                values.append(parent)
            edges[2 * number[parent] + 3, 2 * index + 2] = _UNCUTTABLE
    if not values:
        return []

    free = set(free)
    costs = [0 if var in free else cost_of(var) + _COST_OF_A_BUFFER for var in values]
    unit = sum(costs) // (_UNCUTTABLE // 2) + 1  # SciPy counts flow in int32
    edges.update({(2 * i + 2, 2 * i + 3): cost // unit + 1 for i, cost in enumerate(costs)})
    nodes = 2 * len(values) + 2
    ends = np.array(list(edges), np.int32).T
    capacity = csr_array((np.array(list(edges.values()), np.int32), tuple(ends)), (nodes, nodes))
    slack = capacity - maximum_flow(capacity, source, sink).flow
    slack.eliminate_zeros()
    # Of all the minimum cuts, the one nearest the product leaves the least to recompute.
    late = set(breadth_first_order(slack.T, sink, return_predecessors=False).tolist())
    return [var for i, var in enumerate(values) if 2 * i + 3 in late and 2 * i + 2 not in late]
