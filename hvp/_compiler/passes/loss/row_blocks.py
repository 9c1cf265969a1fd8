"""Computing a large softmax, from the matmul that feeds it, a block of rows at a time.

This is how cross-entropy avoids its logits, and an attention that stays as written its scores. The
*region* is the matmul and all that follows it until the values are small again. Each derivative
computes a block anew, so only the region's inputs are kept.
"""

import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import jax

from hvp._compiler.ir.blocks import Arrays, block_size, in_blocks
from hvp._compiler.ir.editor import Draft, Editor
from hvp._compiler.ir.graph import Atom, Equation, Graph, Operand, bytes_of, size_of, variables
from hvp._compiler.ir.patterns import Matcher
from hvp._compiler.ir.primitives import ELEMENTWISE, FUSIBLE
from hvp._compiler.passes.context import Context
from hvp._compiler.passes.loss.rows import Rows, block_term, evaluate_rows, rows_read, summed_axes
from hvp._compiler.passes.loss.substitution import Search

_TRAILING = ELEMENTWISE | {"reshape", "squeeze", "broadcast_in_dim"}
"""Taken in on small values too, so that logsumexp and the label's logit still meet in one graph."""


@dataclass
class _Region:
    matcher: Matcher
    inside: dict[Atom, Equation]
    wide: set[Atom]
    later: list[Equation]  # all outside it that depends on it

    def cuts(self, var: Atom, rows: Rows | None) -> list[Rows | None] | None:
        """The rows of the operands, if a block of `var` is computed and not sliced from it."""
        if rows is None or not (var in self.inside or self._is_spread(var)):
            return None
        return rows_read(self.matcher.producers[var], rows)

    def allows(self, atom: Atom, rows: Rows | None, seen: set[Hashable]) -> bool:
        if not any(var in self.inside for var in variables([atom])) or (atom, rows) in seen:
            return True
        seen.add((atom, rows))
        cuts = self.cuts(atom, rows)
        pairs = zip(self.inside[atom].invars, cuts or (), strict=False)
        return cuts is not None and all(self.allows(*pair, seen) for pair in pairs)

    def ways(self, result: Atom) -> Iterator[tuple[Atom, Rows]]:
        """The value whose rows give a result: itself, or the terms that it sums."""
        equation = self.inside[result]
        lengths = {extent for var in self.wide for extent in var.aval.shape if extent > 1}
        summed = summed_axes(equation)
        # An entry that is picked from the logits must meet their logsumexp in the same block.
        is_shared = self.matcher.readers[equation.invars[0]] > 1 if summed else False
        if equation.primitive.name == "gather" and (is_shared or equation.invars[1] in self.inside):
            summed = ()
        for var in [result, *equation.invars[: bool(summed)]]:
            for length in sorted(lengths, reverse=True):
                for axis, extent in enumerate(var.aval.shape):
                    is_summed = var is result or axis in summed
                    for inner in {1, extent // length} if is_summed and not extent % length else ():
                        if self.allows(var, Rows(axis, length, inner), set()):
                            yield var, Rows(axis, length, inner)

    def _is_spread(self, var: Atom) -> bool:
        """Whether it is made from smaller values, as a mask or one-hot labels are."""
        equation = self.matcher.producer(var)
        if equation is None or equation.primitive.name not in FUSIBLE:
            return False
        return all(size_of(x) < size_of(var) or self._is_spread(x) for x in equation.invars)


def compute_in_blocks(graph: Graph, context: Context) -> Graph:
    return _RowBlocks(context).edit(graph) if has_large_softmax(graph, context) else graph


def has_large_softmax(graph: Graph, context: Context) -> bool:
    return any(x.primitive.name == "exp" and _is_large(x, context) for x in graph.walk())


def _is_large(equation: Equation, context: Context) -> bool:
    return bytes_of(equation.outvars[0]) > 2 * context.softmax_block_bytes


class _RowBlocks(Editor):
    def __init__(self, context: Context) -> None:
        self._context = context

    def write(self, draft: Draft) -> None:
        search = Search(draft, self._context)
        self._add_all(search, list(search.graph.pruned().equations), search.graph.outputs)

    def _add_all(self, matcher: Matcher, waiting: list[Equation], wanted: Sequence[Atom]) -> None:
        while waiting:
            equation = waiting[0]
            region = _grown(matcher, waiting) if self._may_start_a_region(equation) else None
            if region is None or not (results := _results(region, wanted)):
                self.draft.add(equation)
                del waiting[0]
                continue
            postponed = {id(x): x for x in (*region.inside.values(), *region.later)}
            needed = [*wanted, *(atom for x in postponed.values() for atom in x.invars)]
            self._add_all(matcher, [x for x in waiting if id(x) not in postponed], needed)
            self._add_in_blocks(region, results, equation.outvars[0])
            waiting = region.later

    def _may_start_a_region(self, equation: Equation) -> bool:
        if equation.primitive.name != "dot_general" or not _is_large(equation, self._context):
            return False
        return not equation.outvars[0].aval.sharding.mesh.explicit_axes

    def _add_in_blocks(
        self, region: _Region, results: dict[Atom, tuple[Atom, Rows]], seed: Atom
    ) -> None:
        draft = self.draft
        length = next(iter(results.values()))[1].length
        size = block_size(length, self._context.softmax_block_bytes * length // bytes_of(seed))
        by_row = [var for var, (source, _) in results.items() if source is var]
        summed = [var for var in results if var not in by_row]

        def block(first: Operand, size: int) -> tuple[Arrays, Arrays]:
            @functools.cache
            def of_variable(var: Atom, rows: Rows | None) -> Operand:
                if rows is None:
                    return draft[var]
                if (cuts := region.cuts(var, rows)) is None:
                    return rows.taken(draft[var], first, size)
                equation = region.matcher.producers[var]
                pairs = zip(equation.invars, cuts, strict=True)
                operands = [
                    of_variable(x, cut) if any(variables([x])) else draft[x] for x, cut in pairs
                ]
                return evaluate_rows(equation, rows, operands, first, size)

            def with_rows_apart(var: Atom, rows: Rows) -> jax.Array:
                before, _, after = rows.around(var.aval.shape)
                return of_variable(var, rows).reshape(before, size, after)

            def term(var: Atom) -> jax.Array:
                equation, rows = region.inside[var], results[var][1]
                others = draft.arrays(equation.invars[1:])
                return block_term(
                    equation, rows, [of_variable(*results[var]), *others], first, size
                )

            return (
                [with_rows_apart(*results[var]) for var in by_row],
                list(map(term, summed)),
            )

        # Each derivative uses up one checkpoint, and would otherwise keep every block.
        twice = jax.checkpoint(jax.checkpoint(block, static_argnums=1), static_argnums=1)
        rows, sums = in_blocks(twice, length, size)
        self._context.note(f"softmax of {seed.aval.shape} computed in blocks of {size} rows", seed)
        arrays = [x.reshape(var.aval.shape) for x, var in zip(rows, by_row, strict=True)]
        draft.define([*by_row, *summed], [*arrays, *sums])


def _grown(matcher: Matcher, equations: Sequence[Equation]) -> _Region | None:
    """The region of the first equation."""
    (seed,) = equations[0].outvars
    region, behind = _Region(matcher, {seed: equations[0]}, {seed}, []), set[Atom]()
    totals: set[Atom] = set()  # which may exist only once all blocks are done
    for equation in equations[1:]:
        operands = set(variables(equation.invars))
        is_behind = not operands.isdisjoint(behind | totals) or bool(equation.effects)
        is_trailing = equation.primitive.name in _TRAILING and not is_behind
        if operands & region.wide or (is_trailing and not operands.isdisjoint(region.inside)):
            if is_behind or len(equation.outvars) != 1:
                return None
            (out,) = equation.outvars
            region.inside[out] = equation
            region.wide |= {out} if 2 * size_of(out) >= size_of(seed) else set()
            is_indexed = equation.primitive.name == "gather" and not (
                equation.params["dimension_numbers"].operand_batching_dims
            )
            totals |= {out} if is_indexed or size_of(out) == 1 else set()
        elif is_behind or not operands.isdisjoint(region.inside):
            region.later.append(equation)
            behind.update(equation.outvars)
    has_softmax = any(region.inside[var].primitive.name == "exp" for var in region.wide)
    return region if has_softmax else None


def _results(region: _Region, outputs: Sequence[Atom]) -> dict[Atom, tuple[Atom, Rows]] | None:
    """How to get each value that is read outside, with the same number of rows for all."""
    outside = [*(atom for equation in region.later for atom in equation.invars), *outputs]
    results = list(dict.fromkeys(var for var in variables(outside) if var in region.inside))
    if not results or not region.wide.isdisjoint(results):
        return None
    ways = [
        {rows.length: (x, rows) for x, rows in reversed(list(region.ways(var)))} for var in results
    ]
    length = max(set(ways[0]).intersection(*ways), default=None)
    return (
        None if length is None else {var: x[length] for var, x in zip(results, ways, strict=True)}
    )
