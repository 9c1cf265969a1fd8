"""`ragged_dot` in tiles. XLA would multiply every row by every group's matrix.

What leads from one grouped matmul to the next row by row, as a SwiGLU does, stays in the tiles.

Left to JAX are batch axes, sizes with several axes, a contracted ragged axis, `out_sharding` and
`group_offset`.
"""

from collections.abc import Callable, Hashable, Mapping

import jax
import jax.numpy as jnp

from hvp._compiler.config import Target
from hvp._compiler.ir.calls import library_function
from hvp._compiler.ir.editor import Draft, Editor
from hvp._compiler.ir.graph import (
    Atom,
    Equation,
    Graph,
    Operand,
    is_inexact,
    size_of,
    trace,
    variables,
)
from hvp._compiler.ir.interpreter import Interpreter, bind
from hvp._compiler.ir.primitives import FUSIBLE, MATMULS
from hvp._compiler.ir.structure import kind_of
from hvp._compiler.passes.context import Context
from hvp._compiler.passes.loss.row_blocks import Rows, evaluate_rows, rows_read
from hvp._compiler.passes.loss.tiles import Tiles, tile_length

_RAGGED_DOT = "ragged_dot_general"
_NOT_IN_TILES = MATMULS | {"gather"}  # Spare rows would cost work, or repeat unique indices.
_DEEPEST_FORMULA = 4  # equations

Function = Callable[[list[jax.Array]], jax.Array]
Grouping = Hashable
"""Equal for grouped matmuls that have the same rows in the same groups."""


def tile_experts(graph: Graph, context: Context) -> Graph:
    if not any(map(_can_be_tiled, graph.walk())):
        return graph
    return Interpreter().traced(_Tiler(context).edit(graph))


def with_tiles(function: Function) -> Function:
    """The same function, for `vmap`, which has no rule for a `ragged_dot` with shared matrices."""

    def tiled(arrays: list[jax.Array]) -> jax.Array:
        graph = trace(lambda *traced: [function(list(traced))], arrays)
        return Interpreter()(tile_experts(graph, Context(Target.of())), arrays)[0]

    return tiled


def _can_be_tiled(equation: Equation) -> bool:
    """Whether it multiplies runs of rows by a matrix each, with no batch axes and no sharding."""
    if equation.primitive.name != _RAGGED_DOT or len(equation.invars) != 3:
        return False
    params, (rows, matrices, sizes) = equation.params, equation.invars
    numbers = params["ragged_dot_dimension_numbers"]
    contracted, batch = numbers.dot_dimension_numbers
    return (
        params.get("group_offset") is None
        and params.get("out_sharding") is None
        and sizes.aval.ndim == len(numbers.rhs_group_dimensions) == 1
        and not batch[0]
        and _row_axis(equation) not in contracted[0]
        and all(is_inexact(x) and size_of(x) for x in (rows, matrices))
    )


def _row_axis(matmul: Equation) -> int:
    return matmul.params["ragged_dot_dimension_numbers"].lhs_ragged_dimensions[0]


def _grouping(matmul: Equation, producers: Mapping[Atom, Equation]) -> Grouping:
    def formula(atom: Atom, depth: int) -> Hashable:
        """PyTorch's matmuls each compute the sizes anew."""
        if not any(variables([atom])):
            return id(atom)
        step = producers.get(atom)
        if step is None or not depth or step.primitive.name not in FUSIBLE:
            return atom
        operands = tuple(formula(var, depth - 1) for var in variables(step.invars))
        return kind_of(step), step.outvars.index(atom), operands

    rows, _, sizes = matmul.invars
    return formula(sizes, _DEEPEST_FORMULA), rows.aval.shape[_row_axis(matmul)]


def _operands_by_row(equation: Equation) -> list[bool] | None:
    """Which operands have the results' rows. None unless each row is computed by itself."""
    name, shape = equation.primitive.name, getattr(equation.outvars[0].aval, "shape", ())
    if name == "split":
        return [True] if equation.params["axis"] else None
    if library_function(equation) == "jax.relu":
        return [True]
    if name in _NOT_IN_TILES or equation.outvars[1:] or not shape or 0 in shape:
        return None
    rows = Rows(0, shape[0])
    read = rows_read(equation, rows)
    if read is None or not {*read} <= {rows, None}:
        return None
    pairs = list(zip(equation.invars, read, strict=True))
    if any(x.aval.shape[0] != rows.length for x, found in pairs if found):
        return None
    return [found is not None for found in read]


def _in_tiles(graph: Graph, matmuls: Mapping[Equation, Grouping]) -> dict[Atom, Grouping]:
    """The values that come from grouped matmuls, and lead only to others with the same groups."""
    excluded = set(variables(graph.outputs))
    while True:
        found: dict[Atom, Grouping] = {}
        misread: set[Atom] = set()
        for step in graph.equations:
            tiled = [var for var in variables(step.invars) if var in found]
            grouping, by_row = None, None
            if step in matmuls and _row_axis(step) == 0:
                grouping, by_row = matmuls[step], [True, False, False]
            elif tiled and step.outvars and excluded.isdisjoint(step.outvars):
                grouping, by_row = found[tiled[0]], _operands_by_row(step)
            for place, atom in enumerate(step.invars):
                if any(atom is x for x in tiled) and not (
                    by_row and by_row[place] and found[atom] == grouping
                ):
                    misread.add(atom)
            if by_row:
                found.update((var, grouping) for var in step.outvars if var not in excluded)
        if not misread:
            return found
        excluded |= misread


class _Tiler(Editor):
    def __init__(self, context: Context) -> None:
        self._context = context

    def write(self, draft: Draft) -> None:
        writer = _Writer(draft, self._context)
        for equation in draft.graph.equations:
            writer.add(equation)


class _Writer:
    """It writes one graph or body. A value that is made in tiles has no other form."""

    def __init__(self, draft: Draft, context: Context) -> None:
        self._draft, self._context, self._producers = draft, context, draft.graph.producers()
        matmuls = filter(_can_be_tiled, draft.graph.equations)
        self._matmuls = {step: _grouping(step, self._producers) for step in matmuls}
        self._groupings = _in_tiles(draft.graph, self._matmuls)
        self._tiles: dict[Grouping, Tiles] = {}
        self._slots: dict[tuple[int, Grouping], jax.Array] = {}  # by the id of an atom

    def add(self, equation: Equation) -> None:
        with equation.ctx.manager:
            if equation in self._matmuls:
                self._add_matmul(equation, self._matmuls[equation])
            elif equation.outvars and equation.outvars[0] in self._groupings:
                self._add_by_row(equation, self._groupings[equation.outvars[0]])
            else:
                self._draft.add(equation)

    def _add_matmul(self, equation: Equation, grouping: Grouping) -> None:
        (rows, matrices, sizes), (out,), params = equation.invars, equation.outvars, equation.params
        axis, numbers = _row_axis(equation), params["ragged_dot_dimension_numbers"]
        if grouping not in self._tiles:
            count, tuned = rows.aval.shape[axis], self._context.target.tuned
            length = tile_length(count, size_of(sizes), tuned.rows_for_a_matrix)
            self._tiles[grouping] = Tiles(jnp.asarray(self._draft[sizes]), count, length)
        tiles, (left, right) = self._tiles[grouping], numbers.dot_dimension_numbers[0]
        slots = tiles.multiply(
            tiles.pack(jnp.moveaxis(self._draft[rows], axis, 0))
            if axis
            else self._packed(rows, grouping),
            jnp.asarray(self._draft[matrices]),
            ([i + (i < axis) for i in left], right),
            numbers.rhs_group_dimensions[0],
            precision=params["precision"],
            preferred_element_type=out.aval.dtype,
        )
        self._context.note("grouped matmul in tiles", out)
        if out in self._groupings:
            self._slots[id(out), grouping] = slots
        else:
            place = axis - sum(i < axis for i in left)
            self._draft.define([out], [jnp.moveaxis(tiles.unpack(slots), 0, place)])

    def _add_by_row(self, equation: Equation, grouping: Grouping) -> None:
        pairs = zip(equation.invars, _operands_by_row(equation) or (), strict=True)
        operands = [self._packed(x, grouping) if by_row else self._draft[x] for x, by_row in pairs]
        results: list[Operand]
        if equation.primitive.name == "split":
            results = bind(equation, operands)
        elif library_function(equation):
            results = [jax.nn.relu(*operands)]
        else:
            rows = Rows(0, equation.outvars[0].aval.shape[0])
            results = [evaluate_rows(equation, rows, operands, 0, self._tiles[grouping].slots)]
        for var, result in zip(equation.outvars, results, strict=True):
            self._slots[id(var), grouping] = result

    def _packed(self, atom: Atom, grouping: Grouping) -> jax.Array:
        if (id(atom), grouping) not in self._slots:
            step = next(map(self._producers.get, variables([atom])), None)
            is_spread = step and step.primitive.name == "broadcast_in_dim"
            if is_spread and _operands_by_row(step):  # Other passes look for such constants.
                self._add_by_row(step, grouping)
            else:
                array = jnp.asarray(self._draft[atom])
                self._slots[id(atom), grouping] = self._tiles[grouping].pack(array)
        return self._slots[id(atom), grouping]
