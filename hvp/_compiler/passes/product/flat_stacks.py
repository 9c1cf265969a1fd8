"""Moving a stack of equal leaves out of the flat vector, and into the flat product, in one step.

XLA would compile a kernel for each leaf, so that the wait would still grow with the depth.
"""

import itertools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from hvp._compiler.ir.editor import Draft, Editor
from hvp._compiler.ir.graph import Atom, Equation, Graph, Operand, size_of, variables
from hvp._compiler.passes.context import Context

_ROWS_OUT = lax.GatherDimensionNumbers((1,), (), (0,))
_SHORTEST_CHUNK = 4  # entries, each of which needs an index


def move_at_once(graph: Graph, context: Context) -> Graph:
    fewest = context.target.tuned.fewest_scanned_blocks
    steps = (x for x in graph.equations if x.primitive.name in ("stack", "unstack"))
    if context.target.devices > 1 or all(len(x.invars) + len(x.outvars) <= fewest for x in steps):
        return graph
    return _Mover(graph, fewest).edit(graph)


class _Mover(Editor):
    enters_bodies = False

    def __init__(self, graph: Graph, fewest: float) -> None:
        self._producers, self._fewest = graph.producers(), fewest

    def write(self, draft: Draft) -> None:
        moves = {"stack": self._gathered, "concatenate": self._joined}
        for equation in draft.graph.equations:
            move = moves.get(equation.primitive.name)
            if move and len(equation.invars) >= self._fewest and (found := move(equation)):
                draft.define(equation.outvars, found)
            else:
                draft.add(equation)

    def _source(self, atom: Atom, primitive: str) -> tuple[Atom, Equation] | None:
        """The result of that primitive which an atom is, but for its shape."""
        while (step := self._producers.get(next(variables([atom]), None))) is not None:
            if step.primitive.name == primitive:
                return atom, step
            if step.primitive.name != "reshape" or step.params["dimensions"] is not None:
                break
            atom = step.invars[0]
        return None

    def _gathered(self, stack: Equation) -> list[Operand]:
        slices = [found[1] for x in stack.invars if (found := self._source(x, "slice"))]
        if stack.params["axis"] or len(slices) < len(stack.invars):
            return []
        (flat,), size = slices[0].invars, size_of(stack.invars[0])
        if not _is_flat(flat) or any(
            x.invars[0] is not flat or x.params["strides"] for x in slices
        ):
            return []
        starts = np.array([x.params["start_indices"] for x in slices], np.int32)
        rows = lax.gather(self.draft[flat], starts, _ROWS_OUT, (size,), mode="promise_in_bounds")
        return [rows.reshape(stack.outvars[0].aval.shape)]

    def _joined(self, joining: Equation) -> list[Operand]:
        """The stacks are joined as they are, and then put in order in chunks of equal length."""
        parts = joining.invars
        found = (self._source(part, "unstack") for part in parts)
        sources = [x if x and not x[1].params["axis"] else None for x in found]
        stacks = {step.invars[0]: step.outvars for _, step in filter(None, sources)}
        rows = [row for own in stacks.values() for row in own]
        chunk = math.gcd(*map(size_of, rows))
        if chunk < _SHORTEST_CHUNK or not _is_flat(joining.outvars[0]):
            return []
        stops = itertools.accumulate(size_of(row) // chunk for row in rows)
        places = {
            x: np.arange(y - size_of(x) // chunk, y) for x, y in zip(rows, stops, strict=True)
        }
        pool = jnp.concatenate([self.draft[x].reshape(size_of(x) // chunk, chunk) for x in stacks])
        pieces: list[Operand] = []
        for is_row, group in itertools.groupby(range(len(parts)), lambda i: bool(sources[i])):
            if not is_row:
                pieces += self.draft.arrays(parts[i] for i in group)
                continue
            order = np.concatenate([places[x[0]] for i in group if (x := sources[i])])
            taken = pool.at[order.astype(np.int32)].get(
                mode="promise_in_bounds", wrap_negative_indices=False
            )
            pieces.append(taken.ravel())
        # On a CPU, XLA would fuse a concatenation of few pieces into one very slow kernel.
        flat, start = jnp.zeros_like(joining.outvars[0].aval), 0
        for piece in pieces:
            flat, start = lax.dynamic_update_slice(flat, piece, [start]), start + piece.size
        return [flat]


def _is_flat(atom: Atom) -> bool:
    return atom.aval.ndim == 1 and 0 < size_of(atom) < 2**31
