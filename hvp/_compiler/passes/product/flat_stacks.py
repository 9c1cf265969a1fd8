"""Moving a stack of equal leaves out of the flat vector, and into the flat product, in one step.

XLA would compile a kernel for each leaf, so that the wait would still grow with the depth.
"""

import collections
import itertools

import jax.numpy as jnp
import numpy as np
from jax import lax

from hvp._compiler.ir.editor import Draft, Editor
from hvp._compiler.ir.graph import Atom, Equation, Graph, Operand, size_of, variables
from hvp._compiler.passes.context import Context

_ROWS_OUT = lax.GatherDimensionNumbers((1,), (), (0,))


def move_at_once(graph: Graph, context: Context) -> Graph:
    fewest = context.target.tuned.fewest_equal_blocks
    steps = (x for x in graph.equations if x.primitive.name in ("stack", "unstack"))
    if context.target.devices > 1 or all(len(x.invars) + len(x.outvars) <= fewest for x in steps):
        return graph
    return _Mover(graph, fewest).edit(graph)


class _Mover(Editor):
    enters_bodies = False

    def __init__(self, graph: Graph, fewest: float) -> None:
        self._producers, self._fewest = graph.producers(), fewest

    def write(self, draft: Draft) -> None:
        moves = {"stack": self._gathered, "concatenate": self._scattered}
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

    def _scattered(self, joining: Equation) -> list[Operand]:
        (out,), parts = joining.outvars, joining.invars
        sources = [self._source(part, "unstack") for part in parts]
        starts = list(itertools.accumulate(map(size_of, parts), initial=0))
        counts = collections.Counter(found[0] for found in sources if found)
        start_of = {found[0]: x for found, x in zip(sources, starts, strict=False) if found}
        stacks = {
            step.invars[0]: step.outvars
            for _, step in filter(None, sources)
            if not step.params["axis"] and all(counts[row] == 1 for row in step.outvars)
        }
        if not stacks or not _is_flat(out):
            return []
        moved = {row for rows in stacks.values() for row in rows}
        pieces: list[Operand] = []
        pairs = zip(parts, sources, strict=True)
        for is_moved, group in itertools.groupby(pairs, lambda x: bool(x[1] and x[1][0] in moved)):
            atoms = [part for part, _ in group]
            gap = [jnp.zeros(sum(map(size_of, atoms)), out.aval.dtype)] if is_moved else []
            pieces += gap or self.draft.arrays(atoms)
        flat = lax.concatenate(pieces, 0)
        for stack, rows in stacks.items():
            places = np.array([start_of[row] for row in rows], np.int32)
            values = self.draft[stack].reshape(len(rows), -1)
            flat, _ = lax.scan(_put_row, flat, (values, places))
        return [flat]


def _put_row(flat: Operand, row: tuple[Operand, Operand]) -> tuple[Operand, None]:
    """A scatter would do this an entry at a time on a CPU."""
    return lax.dynamic_update_slice(flat, row[0], row[1:], allow_negative_indices=False), None


def _is_flat(atom: Atom) -> bool:
    return atom.aval.ndim == 1 and 0 < size_of(atom) < 2**31
