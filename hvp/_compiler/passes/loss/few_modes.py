"""An FFT with only a few modes that are read, or that are not zero, as matmuls with its matrix.

A Fourier operator keeps a few corners of each spectrum. The matmuls compute only those, and need
neither the whole spectrum nor the transposes around an FFT.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from hvp._compiler.ir.boxes import OVERWRITING, Box, is_zero, parts_read, placements
from hvp._compiler.ir.dependence import among, dependents
from hvp._compiler.ir.editor import Draft, Editor
from hvp._compiler.ir.graph import Atom, Equation, Graph, is_inexact, is_real, size_of, variables
from hvp._compiler.ir.interpreter import bind_some
from hvp._compiler.ir.primitives import MATMULS
from hvp._compiler.passes.context import Context

_LONGEST_AXIS = math.isqrt(2**31)  # A mode times a position must fit in int32.
_MOST_PIECES = 64  # Each sum could double their number.

_Precision = lax.Precision | None
Runs = list[range]
"""Some positions along an axis, in ascending order."""


class _Piece(NamedTuple):
    """An array is the sum of its pieces, each of which is zero outside its box."""

    box: Box
    array: jax.Array


def transform_by_matmuls(graph: Graph, context: Context) -> Graph:
    if not graph.contains("fft"):
        return graph
    whole = _WholeScalings().edit(graph) if graph.contains("complex") else graph
    edited = (editor := _Transformer(context)).edit(whole)
    return edited if editor.has_gained else graph


class _WholeScalings(Editor):
    """From 0.12, JAX scales the two parts of a spectrum apart, which would hide what is read."""

    def write(self, draft: Draft) -> None:
        producers = draft.graph.producers()

        def operands(atom: Atom, name: str) -> Sequence[Atom]:
            found = next((producers.get(var) for var in variables([atom])), None)
            return found.invars if found is not None and found.primitive.name == name else ()

        def scaled(real: Atom, imaginary: Atom) -> jax.Array | None:
            for name, scale, place in (
                ("div", lax.div, 0),
                ("mul", lax.mul, 0),
                ("mul", lax.mul, 1),
            ):
                if not ((first := operands(real, name)) and (second := operands(imaginary, name))):
                    continue
                whole, other = operands(first[place], "real"), operands(second[place], "imag")
                by, twin = first[1 - place], second[1 - place]
                are_literals = isinstance(by, Literal) and isinstance(twin, Literal)
                is_same = np.array_equal(by.val, twin.val) if are_literals else by is twin
                if whole and other and whole[0] is other[0] and is_same:
                    dtype = whole[0].aval.dtype
                    return scale(*(jnp.asarray(draft[x]).astype(dtype) for x in (whole[0], by)))
            return None

        for equation in draft.graph.equations:
            found = scaled(*equation.invars) if equation.primitive.name == "complex" else None
            if found is None:
                draft.add(equation)
            else:
                draft.define(equation.outvars, [found])


class _Transformer(Editor):
    def __init__(self, context: Context) -> None:
        self.context, self.has_gained = context, False

    def write(self, draft: Draft) -> None:
        spectra = _Spectra(draft, self.context)
        for equation in draft.graph.equations:
            if equation.primitive.name == "fft" and spectra.transform(equation):
                self.context.note("FFT of a few modes done by matmuls", equation.outvars[0])
                self.has_gained = True
            elif not spectra.move(equation):
                draft.add(equation)


class _Spectra:
    """The pieces of a graph's complex arrays. Those that are never read whole are pruned."""

    def __init__(self, draft: Draft, context: Context) -> None:
        self._draft, self._tuned = draft, context.target.tuned
        self._producers, self._pieces = draft.graph.producers(), dict[Atom, list[_Piece]]()
        ffts = (x.outvars[0] for x in draft.graph.equations if x.primitive.name == "fft")
        self._read = parts_read(draft.graph, list(filter(_is_spectrum, ffts)))

    def move(self, equation: Equation) -> bool:
        """Follows the pieces through an equation, and says whether that defined its result."""
        if len(equation.outvars) != 1 or not _is_spectrum(out := equation.outvars[0]):
            return False
        if (pieces := self._moved(equation)) is None:
            return False
        if len(pieces) <= _MOST_PIECES and all(x.box != Box.of(out) for x in pieces):
            self._pieces[out] = pieces
        is_cut = equation.primitive.name == "slice" and equation.invars[0] in self._pieces
        if is_cut:
            self._draft.define([out], [_joined(pieces, _all_of(out), out.aval.dtype)])
        return is_cut

    def _moved(self, equation: Equation) -> list[_Piece] | None:
        name, operands, (out,) = equation.primitive.name, equation.invars, equation.outvars
        if name == "transpose":
            order, pieces = equation.params["permutation"], self._of(operands[0])
            return [_Piece(x.box.transposed(order), x.array.transpose(order)) for x in pieces]
        if (places := placements(equation, self._producers)) is None:
            return None
        found: list[_Piece] = []
        for place, offset in places.items():
            if name in OVERWRITING and place:
                window = Box.of(operands[place]).shifted(offset)
                if any(x.box.within(window) not in (None, x.box) for x in found):
                    return None
                found = [x for x in found if not x.box.within(window)]
            for piece in self._of(operands[place]):
                box, array = piece.box.shifted(offset), piece.array
                if name in ("mul", "div", "convert_element_type"):
                    (array,) = bind_some(equation, self._draft.arrays(operands))({place: array})
                if kept := box.within(Box.of(out)):
                    found.append(_Piece(kept, _cut(array, box, kept)))
        return found

    def _of(self, atom: Atom) -> list[_Piece]:
        if is_zero(atom, self._producers) or not size_of(atom):
            return []
        if any(var in self._pieces for var in variables([atom])):
            return self._pieces[atom]
        return [_Piece(Box.of(atom), jnp.asarray(self._draft[atom], atom.aval.dtype))]

    def transform(self, fft: Equation) -> bool:
        """Defines the result by matmuls, if they are the cheaper way."""
        (operand,), (out,), lengths = fft.invars, fft.outvars, fft.params["fft_lengths"]
        size = max(size_of(operand), size_of(out))
        if size < self._tuned.fewest_fourier_entries or not out.aval.sharding.mesh.empty:
            return False
        pieces, read = self._of(operand), self._read.get(out, [Box.of(out)])
        if not pieces or not read or max(lengths) > _LONGEST_AXIS:
            return False
        given, wanted, first = _all_of(operand), _all_of(out), out.aval.ndim - len(lengths)
        axes, share = range(first, out.aval.ndim), 1.0
        for axis, length in zip(axes, lengths, strict=True):
            given[axis] = _runs(x.box.sides[axis] for x in pieces)
            wanted[axis] = _runs(box.sides[axis] for box in read)
            modes = min(_count(given[axis]), _count(wanted[axis]))
            # A matrix that outgrows the data would take longer to make than the FFT.
            if modes > min(self._tuned.most_fourier_modes, size // length):
                return False
            share *= modes / min(operand.aval.shape[axis], out.aval.shape[axis])
        if share > 1 / 2:
            return False

        order = self._order_in_memory(out)
        back = np.argsort(order).tolist()
        steps = [_Axis(back[i], n, given[i], wanted[i]) for i, n in zip(axes, lengths, strict=True)]
        precision = None if any(among([operand], self._rounded)) else lax.Precision.HIGHEST
        array = _joined(pieces, given, operand.aval.dtype).transpose(order)
        array = _transformed(array, fft.params["fft_type"], steps, precision).transpose(back)
        pieces = [
            _Piece(box, _cut(array, Box(tuple(map(range, array.shape))), _among(box, wanted)))
            for box in map(Box, itertools.product(*wanted))
        ]
        self._pieces[out] = pieces
        self._draft.define([out], [_joined(pieces, _all_of(out), out.aval.dtype)])
        return True

    def _order_in_memory(self, result: Atom) -> Sequence[int]:
        """JAX moves the axes to the end for an FFT, and back after it."""
        readers = (x for x in self._draft.graph.equations if result in variables(x.invars))
        orders = (x.params["permutation"] for x in readers if x.primitive.name == "transpose")
        return next(orders, tuple(range(result.aval.ndim)))

    @functools.cached_property
    def _rounded(self) -> set[Atom]:
        """What a matmul may have rounded to TF32. Only its transforms may round so too."""
        graph = self._draft.graph
        matmuls = (x for x in graph.equations if x.primitive.name in MATMULS)
        return dependents(graph, [x.outvars[0] for x in matmuls if x.params["precision"] is None])


def _is_spectrum(atom: Atom) -> bool:
    return is_inexact(atom) and not is_real(atom) and atom.aval.sharding.mesh.empty


def _all_of(atom: Atom) -> list[Runs]:
    return [[side] for side in Box.of(atom).sides]


def _runs(sides: Iterable[range]) -> Runs:
    runs: Runs = []
    for side in sorted(sides, key=lambda x: x.start):
        if runs and side.start <= runs[-1].stop:
            runs[-1] = range(runs[-1].start, max(side.stop, runs[-1].stop))
        else:
            runs.append(side)
    return runs


def _count(runs: Runs) -> int:
    return sum(map(len, runs))


def _among(box: Box, grid: Sequence[Runs]) -> Box:
    """Where a box lies in an array that has only the grid's positions."""
    skipped = (
        side.start - sum(len(range(x.start, min(x.stop, side.start))) for x in runs)
        for side, runs in zip(box.sides, grid, strict=True)
    )
    return box.shifted([-count for count in skipped])


def _cut(array: jax.Array, box: Box, part: Box) -> jax.Array:
    pairs = zip(box.sides, part.sides, strict=True)
    return array[tuple(slice(y.start - x.start, y.stop - x.start) for x, y in pairs)]


def _joined(pieces: Sequence[_Piece], grid: Sequence[Runs], dtype: np.dtype) -> jax.Array:
    shape, terms = list(map(_count, grid)), []
    for box, array in pieces:
        pairs = zip(_among(box, grid).sides, shape, strict=True)
        edges = [(side.start, length - side.stop, 0) for side, length in pairs]
        terms.append(lax.pad(array, np.zeros((), dtype), edges) if np.any(edges) else array)
    return sum(terms[1:], terms[0]) if terms else jnp.zeros(shape, dtype)


class _Axis(NamedTuple):
    place: int
    length: int
    given: Runs
    wanted: Runs


def _transformed(
    array: jax.Array, kind: lax.FftType, axes: Sequence[_Axis], precision: _Precision
) -> jax.Array:
    """Real data meet real matrices, so the large matmul can use float16."""
    dtype, last = jnp.finfo(array.dtype).dtype, axes[-1]
    is_inverse = kind in (lax.FftType.IFFT, lax.FftType.IRFFT)
    if kind == lax.FftType.IRFFT:
        # A mode stands for its mirror image too, unless it is its own.
        copies = jnp.where(2 * _positions(last.given) % last.length == 0, 1, 2).astype(array.dtype)
        array = array * lax.broadcast_in_dim(copies, array.shape, [last.place])
    if is_inverse:
        array = array / math.prod(axis.length for axis in axes)

    for axis in axes if is_inverse else axes[::-1]:
        turns = _positions(axis.given)[:, None] * _positions(axis.wanted)[None]
        centred = (turns + axis.length // 2) % axis.length - axis.length // 2
        angles = centred.astype(dtype) * (2 * math.pi / axis.length * (1 if is_inverse else -1))
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        if axis is last and kind == lax.FftType.RFFT:
            both = _along(array, jnp.concatenate([cos, sin], 1), axis.place, precision)
            array = lax.complex(*jnp.split(both, 2, axis.place))
        elif axis is last and kind == lax.FftType.IRFFT:
            both = jnp.concatenate([array.real, array.imag], axis.place)
            array = _along(both, jnp.concatenate([cos, -sin]), axis.place, precision)
        else:
            array = _along(array, lax.complex(cos, sin), axis.place, precision)
    return array


def _positions(runs: Runs) -> jax.Array:
    return jnp.concatenate([run.start + lax.iota(np.int32, len(run)) for run in runs])


def _along(array: jax.Array, matrix: jax.Array, axis: int, precision: _Precision) -> jax.Array:
    if jnp.iscomplexobj(array) or math.prod(array.shape[axis + 1 :]) < min(matrix.shape):
        return jnp.moveaxis(jnp.tensordot(array, matrix, (axis, 0), precision=precision), -1, axis)
    # Copies of the matrix cost less than moving the axis to the end and back.
    copies, leading = lax.broadcast(matrix.T, array.shape[:axis]), tuple(range(axis))
    numbers = ((axis + 1,), (axis,)), (leading, leading)
    return lax.dot_general(copies, array, numbers, precision=precision)
