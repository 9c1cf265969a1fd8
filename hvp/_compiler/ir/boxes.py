"""Following rectangular parts of an array through slices, pads, joins and updates."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax import lax
from jax.extend.core import Literal

from hvp._compiler.ir.graph import Atom, Equation, Graph, size_of, variables

Offset = Sequence[int]
Producers = Mapping[Atom, Equation]

_SAME_NUMBERS = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze")
OVERWRITING = ("scatter", "dynamic_update_slice")


class Box(NamedTuple):
    sides: tuple[range, ...]

    @staticmethod
    def of(atom: Atom) -> "Box":
        return Box(tuple(map(range, atom.aval.shape)))

    def shifted(self, offset: Offset) -> "Box":
        pairs = zip(self.sides, offset, strict=True)
        return Box(tuple(range(side.start + by, side.stop + by) for side, by in pairs))

    def transposed(self, order: Sequence[int]) -> "Box":
        return Box(tuple(self.sides[axis] for axis in order))

    def within(self, other: "Box") -> "Box | None":
        pairs = zip(self.sides, other.sides, strict=True)
        sides = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
        return Box(sides) if all(sides) else None


def placements(equation: Equation, producers: Producers) -> dict[int, Offset] | None:
    """By position, the operands that the result consists of, and where each begins in it.

    The result is zero elsewhere. It is the sum where operands meet, unless it is `OVERWRITING`.
    All other operands are indices, zeros, or a single factor.
    """
    name, params, operands = equation.primitive.name, equation.params, equation.invars
    if len(equation.outvars) != 1 or not (shape := getattr(equation.outvars[0].aval, "shape", ())):
        return None
    origin = [0] * len(shape)
    if name == "slice" and set(params["strides"] or [1]) == {1}:
        return {0: [-start for start in params["start_indices"]]}
    if name == "pad" and is_zero(operands[1], producers):
        lows, _, gaps = zip(*params["padding_config"], strict=True)
        return None if any(gaps) else {0: lows}
    if name == "concatenate":
        axis = params["dimension"]
        starts = itertools.accumulate((x.aval.shape[axis] for x in operands[:-1]), initial=0)
        return {i: [*origin[:axis], x, *origin[axis + 1 :]] for i, x in enumerate(starts)}
    if name in ("scatter-add", *OVERWRITING):
        place = 1 if name == "dynamic_update_slice" else 2
        if (start := _start_of_update(equation, producers)) is None:
            return None
        # Out of bounds, an update is moved or dropped.
        window = Box.of(operands[place]).shifted(start)
        return {0: origin, place: start} if window.within(Box.of(operands[0])) == window else None
    if name in ("add", "mul", "div", "copy", "convert_element_type"):
        whole = {i: origin for i, x in enumerate(operands) if x.aval.shape == shape}
        if name == "add":
            return dict(whole) if len(whole) == 2 else None
        others = [x for i, x in enumerate(operands) if i not in whole]
        is_scaled = len(whole) == 1 and all(size_of(x) == 1 for x in others)
        return dict(whole) if is_scaled and (name != "div" or 0 in whole) else None
    return None


def is_zero(atom: Atom, producers: Producers) -> bool:
    if isinstance(atom, Literal):
        return not np.any(atom.val)
    equation = producers.get(atom)
    is_repeated = equation is not None and equation.primitive.name in _SAME_NUMBERS
    return equation is not None and is_repeated and is_zero(equation.invars[0], producers)


def parts_read(graph: Graph, sources: Sequence[Atom]) -> dict[Atom, set[Box]]:
    """For each source, boxes outside which its entries have no effect."""
    producers, followed, steps = graph.producers(), set(sources), []
    for equation in graph.equations:
        if not followed.isdisjoint(variables(equation.invars)):
            steps.append((equation, places := placements(equation, producers)))
            if places or equation.primitive.name == "transpose":
                followed.update(equation.outvars)

    read: dict[Atom, set[Box]] = {var: set() for var in followed}
    for var in followed.intersection(variables(graph.outputs)):
        read[var].add(Box.of(var))
    for equation, places in reversed(steps):
        for place, var in enumerate(equation.invars):
            if isinstance(var, Literal) or var not in followed:
                continue
            if equation.primitive.name == "transpose":
                back = np.argsort(equation.params["permutation"]).tolist()
                read[var].update(box.transposed(back) for box in read[equation.outvars[0]])
            elif places and place in places:
                back = [-start for start in places[place]]
                boxes = (x.shifted(back).within(Box.of(var)) for x in read[equation.outvars[0]])
                read[var].update(filter(None, boxes))
            else:
                read[var].add(Box.of(var))
    return read


def _start_of_update(equation: Equation, producers: Producers) -> list[int] | None:
    """Where a single window is written, if literals say so."""
    if equation.primitive.name == "dynamic_update_slice":
        return _integers(equation.invars[2:], producers)
    if equation.primitive.name == "scatter" and equation.params["update_jaxpr"] is not None:
        return None  # `.at[].apply` writes what its function gives, and not the updates.
    operand, index, _ = equation.invars
    numbers, axes = equation.params["dimension_numbers"], tuple(range(operand.aval.ndim))
    indexed = tuple(numbers.scatter_dims_to_operand_dims)
    if index.aval.ndim != 1 or numbers != lax.ScatterDimensionNumbers(axes, (), indexed):
        return None
    if (starts := _integers([index], producers)) is None:
        return None
    return [dict(zip(indexed, starts, strict=True)).get(axis, 0) for axis in axes]


def _integers(atoms: Sequence[Atom], producers: Producers) -> list[int] | None:
    """The entries of scalars and vectors, end to end."""
    found: list[int] = []
    for atom in atoms:
        if isinstance(atom, Literal):
            entries = np.ravel(atom.val).tolist()
        elif (equation := producers.get(atom)) is None or atom.aval.ndim > 1:
            return None
        elif equation.primitive.name in ("concatenate", *_SAME_NUMBERS):
            entries = _integers(equation.invars, producers) or []
        else:
            return None
        if len(entries) != size_of(atom) or atom.aval.dtype.kind != "i":
            return None
        found += entries
    return found
