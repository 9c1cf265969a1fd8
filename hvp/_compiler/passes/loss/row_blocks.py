"""Computing a large softmax, from the matmul that feeds it, a block of rows at a time.

This is how cross-entropy avoids its logits, and an attention that stays as written its scores. The
*region* is the matmul and all that follows it until the values are small again. Each derivative
computes a block anew, so only the region's inputs are kept.
"""

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hvp._compiler.ir.blocks import Arrays, block_size, in_blocks
from hvp._compiler.ir.editor import Draft, Editor
from hvp._compiler.ir.graph import Atom, Equation, Graph, Operand, bytes_of, size_of, variables
from hvp._compiler.ir.interpreter import bind
from hvp._compiler.ir.patterns import IDENTITIES, Matcher
from hvp._compiler.ir.primitives import ELEMENTWISE, FUSIBLE, REDUCTIONS
from hvp._compiler.passes.context import Context
from hvp._compiler.passes.loss.substitution import Search


class Rows(NamedTuple):
    """Where a block of rows lies in an array. Its axis is cut into (outer, `length`, `inner`)."""

    axis: int
    length: int
    inner: int = 1
    offset: int = 0  # of the first block

    def around(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        """The array's shape as (before, rows, after)."""
        after = self.inner * math.prod(shape[self.axis + 1 :])
        return math.prod(shape) // (self.length * after), self.length, after

    def resized(self, shape: tuple[int, ...], size: int) -> tuple[int, ...]:
        extent = shape[self.axis] // self.length * size
        return (*shape[: self.axis], extent, *shape[self.axis + 1 :])

    def apart(self, shape: tuple[int, ...], size: int) -> tuple[int, ...]:
        """A block's shape with the rows on an axis of their own, which is `axis + 1`."""
        outer = shape[self.axis] // (self.length * self.inner)
        return (*shape[: self.axis], outer, size, self.inner, *shape[self.axis + 1 :])

    def taken(self, array: jax.Array, first: Operand, size: int) -> jax.Array:
        apart = array.reshape(self.apart(array.shape, self.length))
        block = lax.dynamic_slice_in_dim(apart, first + self.offset, size, self.axis + 1)
        return block.reshape(self.resized(array.shape, size))


def rows_read(equation: Equation, rows: Rows) -> list[Rows | None] | None:
    """The rows of each operand, or None for all of it. None if the equation cannot be cut so."""
    name, params, operands = equation.primitive.name, equation.params, equation.invars
    shape, axis = equation.outvars[0].aval.shape, rows.axis

    def along(*axes: int | None) -> list[Rows | None]:
        pairs = zip(operands, axes, strict=True)
        return [
            None if i is None or x.aval.shape[i] != shape[axis] else rows._replace(axis=i)
            for x, i in pairs
        ]

    if name in ELEMENTWISE or name in IDENTITIES - {"sharding_constraint", "reshard"}:
        return along(*(axis if x.aval.ndim else None for x in operands))
    if name == "iota":
        return []
    if name == "transpose":
        return along(params["permutation"][axis])
    if name == "broadcast_in_dim":
        places = list(params["broadcast_dimensions"])
        return along(places.index(axis) if axis in places else None)
    if name in REDUCTIONS or name in ("argmax", "argmin"):
        return along(_without(operands[0], params["axes"])[axis])
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        found = _reshaped(rows, shape, operands[0].aval.shape)
        return None if found is None else [found]
    if name == "slice":
        extent = operands[0].aval.shape[axis]
        if extent == shape[axis]:
            return [rows]
        is_plain = rows.length == shape[axis] and (params["strides"] or {axis: 1})[axis] == 1
        return (
            [Rows(axis, extent, 1, rows.offset + params["start_indices"][axis])]
            if is_plain
            else None
        )
    if name == "dot_general":
        contracted, batch = params["dimension_numbers"]
        left, right = (_without(x, (*contracted[i], *batch[i])) for i, x in enumerate(operands))
        sources = [
            *zip(*batch, strict=True),
            *((i, None) for i in left),
            *((None, i) for i in right),
        ]
        return along(*sources[axis])
    if name == "gather":
        numbers = params["dimension_numbers"]
        if axis in numbers.offset_dims:
            return None
        index_axis = _without(equation.outvars[0], numbers.offset_dims).index(axis)
        pairs = zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
        return along(dict(pairs).get(index_axis), index_axis)
    return None


def evaluate_rows(
    equation: Equation, rows: Rows, operands: list[Operand], first: Operand, size: int
) -> jax.Array:
    """A block of the result, from the blocks that `rows_read` names."""
    name, params, out = equation.primitive.name, equation.params, equation.outvars[0].aval
    shape = rows.resized(out.shape, size)
    changes: dict[str, Any] = {}
    if name == "iota" and params["dimension"] == rows.axis:
        positions = jnp.arange(out.shape[rows.axis], dtype=out.dtype)
        return lax.broadcast_in_dim(
            rows._replace(axis=0).taken(positions, first, size), shape, [rows.axis]
        )
    if name in ("reshape", "squeeze"):
        return lax.reshape(operands[0], shape)
    if name in ("iota", "broadcast_in_dim"):
        changes = {"shape": shape}
    elif name == "slice":
        for key, edge in (("start_indices", 0), ("limit_indices", shape[rows.axis])):
            changes[key] = (*params[key][: rows.axis], edge, *params[key][rows.axis + 1 :])
    return bind(equation, operands, **changes)[0]


def summed_axes(equation: Equation) -> tuple[int, ...]:
    """The axes of the first operand over whose blocks the result is a sum of `block_term`s."""
    if equation.primitive.name == "gather":
        indexed = equation.params["dimension_numbers"].start_index_map
        return tuple(axis for axis in indexed if equation.params["slice_sizes"][axis] == 1)
    return tuple(equation.params["axes"]) if equation.primitive.name == "reduce_sum" else ()


def block_term(
    equation: Equation, rows: Rows, operands: list[Operand], first: Operand, size: int
) -> jax.Array:
    if equation.primitive.name == "reduce_sum":
        return bind(equation, operands)[0]
    block, indices = operands
    whole, numbers = equation.invars[0].aval.shape, equation.params["dimension_numbers"]
    limits = jnp.iinfo(equation.invars[1].aval.dtype)
    # Any integer type then fits int32, and what was out of bounds still is.
    indices = jnp.clip(indices, max(limits.min, -1), min(limits.max, max(whole))).astype(jnp.int32)
    column = numbers.start_index_map.index(rows.axis)
    nearest = jnp.clip(indices[..., column], 0, whole[rows.axis] - 1)
    outer, within = jnp.divmod(nearest, rows.length * rows.inner)
    within = within - jnp.asarray(first, within.dtype) * rows.inner
    is_here = (within >= 0) & (within < size * rows.inner)
    # An index beyond the array lies as far beyond the nearest block, so the gather's mode decides.
    index = outer * (size * rows.inner) + within + (indices[..., column] - nearest)
    indices = indices.at[..., column].set(jnp.where(is_here, index, 0))
    (found,) = bind(equation, [block, indices], unique_indices=False, indices_are_sorted=False)
    places = _without(equation.outvars[0], numbers.offset_dims)
    is_here = lax.broadcast_in_dim(is_here, found.shape, places)
    return lax.select(is_here, found, jnp.zeros_like(found))


def _without(atom: Atom, axes: Any) -> list[int]:
    return [axis for axis in range(atom.aval.ndim) if axis not in axes]


def _reshaped(rows: Rows, shape: tuple[int, ...], other: tuple[int, ...]) -> Rows | None:
    stride = rows.around(shape)[2]
    for axis, extent in enumerate(other):
        inner, left = divmod(stride, math.prod(other[axis + 1 :]))
        if inner and not left and extent % (inner * rows.length) == 0:
            return rows._replace(axis=axis, inner=inner)
    return None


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
