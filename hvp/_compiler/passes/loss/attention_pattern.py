"""Recognizing softmax(q·kᵀ)·v, whatever its layout, scale, masks and bias.

Everything is first described by its strides in the *frame*: the weights, as the last matmul reads
them. The frame is then rearranged to (leading axes, queries, keys).
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from hvp._compiler.ir.graph import Atom, Equation, is_real, size_of, variables
from hvp._compiler.ir.interpreter import Known, lookup
from hvp._compiler.ir.patterns import Matcher, View, constant, through
from hvp._compiler.ir.primitives import ELEMENTWISE
from hvp._compiler.ir.strides import Strides
from hvp._compiler.kernels.operands import ALWAYS, HIDDEN, OPERATIONS, ZERO, Formula, Mask
from hvp._compiler.passes.loss.exponentials import ExponentialSum, find_softmax

Views = tuple[View, ...]
"""From the frame down to a value, through elementwise operations."""

_MOST_STEPS_AFTER, _MOST_STEPS_BEFORE = 3, 8  # between the softmax and each matmul
_LONGEST_FORMULA = 16  # in depth


class Obstacle(Exception):
    """Why an attention has to stay as it was written."""


class Placed(NamedTuple):
    """An array in the final arrangement. A number stands for that many positions, 0, 1, 2…"""

    source: Atom | int
    strides: Strides
    dtype: np.dtype

    def read(self, values: Known, real: np.dtype) -> jax.Array:
        source = self.source
        array = jnp.arange(source) if isinstance(source, int) else lookup(values, source)
        array = jnp.asarray(array, self.dtype)
        is_floating = jnp.issubdtype(self.dtype, jnp.floating)
        return self.strides.arrange(array.astype(real) if is_floating else array)


@dataclass
class Attention:
    scores: Equation
    weights: View
    q: Placed
    k: Placed
    v: Placed
    restore: Callable[[jax.Array], jax.Array]  # to the arrangement of the last matmul's result
    factors: list[tuple[Placed, bool]] = field(default_factory=list)  # and whether each divides
    mask: Mask = field(default_factory=Mask)
    leaves: list[Placed] = field(default_factory=list)
    if_empty: float = np.nan  # what a row gives that is masked whole, by −∞

    @property
    def sources(self) -> list[Atom]:
        arrays = [self.q, self.k, self.v, *self.leaves, *(factor for factor, _ in self.factors)]
        return list(variables(x.source for x in arrays if not isinstance(x.source, int)))


class _Step(NamedTuple):
    equation: Equation
    position: int  # of the operand that the path takes
    operands: list[Views]


def find_attention(matcher: Matcher, last: Equation) -> Attention | Obstacle | None:
    """The attention that ends in this matmul."""
    obstacle = None
    for side in (0, 1):
        start = (matcher.view(last.invars[side]),)
        for after, weights in _paths(matcher, start, _MOST_STEPS_AFTER):
            if not (softmax := find_softmax(matcher, weights[-1])):
                continue
            for before, scores in _paths(
                matcher, _logits(matcher, weights, softmax[0]), _MOST_STEPS_BEFORE
            ):
                first = scores[-1].equation
                if first is None or first.primitive.name != "dot_general":
                    continue
                try:
                    reader = _Reader(matcher, last, side, weights[-1], scores)
                    for step in reversed(before):
                        reader.apply(step)
                    reader.normalize(weights, *softmax, after)
                    return reader.finished()
                except Obstacle as found:
                    obstacle = obstacle or found
    return obstacle


def _paths(matcher: Matcher, views: Views, depth: int) -> Iterator[tuple[list[_Step], Views]]:
    """Every way down through elementwise operations on values of the full size."""
    yield [], views
    equation = views[-1].equation
    if not depth or equation is None or equation.primitive.name not in ELEMENTWISE:
        return
    operands = [(*views, view) for view in matcher.operands(equation)]
    for position, below in enumerate(operands):
        source = below[-1].source
        if is_real(source) and size_of(source) == size_of(views[0].atom):
            for steps, end in _paths(matcher, below, depth - 1):
                yield [_Step(equation, position, operands), *steps], end


def _into_sum(weights: Views, found: ExponentialSum) -> Views:
    """On to the frame of the sum, which the quotient has up to a reshape."""
    quotient, total = weights[-1].source, found.match["term"].atom
    return (*weights, _Reshaped(quotient, total, None, (), Strides.of(quotient.aval.shape)))


class _Reshaped(View):
    def restride(self, strides: Strides) -> Strides | None:
        return strides.reshaped(self.strides.shape)


def _logits(matcher: Matcher, weights: Views, found: ExponentialSum) -> Views:
    """What the softmax is taken of, before any shift."""
    shifted = found.shift_in(matcher)
    views = (*_into_sum(weights, found), *found.match.all("term"), found.exponent)
    return (*views, shifted[0]) if shifted else views


class _Reader:
    """Follows the scores from the first matmul to the last, and raises `Obstacle` if it cannot."""

    def __init__(
        self, matcher: Matcher, last: Equation, side: int, weights: View, scores: Views
    ) -> None:
        self._matcher, self._last = matcher, last
        first, frame = scores[-1].equation, last.invars[side].aval.shape
        contracted, batch = last.params["dimension_numbers"]
        self._key_axes = contracted[side]

        operands = [_operand_in_result(first, i) for i in (0, 1)]
        q, k = ((atom, _required(through(scores, own)), rest) for atom, own, rest in operands)
        if not q[1].is_constant_along(self._key_axes):
            q, k = k, q
        if not q[1].is_constant_along(self._key_axes):
            raise Obstacle("its softmax mixes queries")
        own = Strides.of(last.invars[1 - side].aval.shape)
        shared = (*batch[1 - side], *contracted[1 - side])
        places = (*batch[side], *contracted[side])
        features = own.transposed([i for i in range(len(own.axes)) if i not in shared])
        v = last.invars[1 - side], own.transposed(shared).broadcast(frame, places), features

        # A reshape may have merged heads with batch or with queries, so axes are cut into digits.
        digits = [
            (axis, outer // inner)
            for axis in range(len(frame))
            for outer, inner in itertools.pairwise(
                sorted(q[1].borders(axis) | k[1].borders(axis), reverse=True)
            )
        ]
        self._lengths = [length for _, length in digits]
        keys = [i for i, (axis, _) in enumerate(digits) if axis in self._key_axes]
        others = [i for i in range(len(digits)) if i not in keys]
        by_digit = [_required(x[1].reshaped(self._lengths)) for x in (k, v)]
        rows = [i for i in others if all(x.is_constant_along([i]) for x in by_digit)]
        rows = sorted(rows, key=self._lengths.__getitem__)[-1:]
        lead = [i for i in others if i not in rows]
        self._order = [*lead, *rows, *keys]
        self._shape = [math.prod(self._lengths[i] for i in x) for x in (*zip(lead), rows, keys)]

        def restore(mixed: jax.Array) -> jax.Array:
            held = [*lead, *rows]
            batched = [i for axis in batch[side] for i in others if digits[i][0] == axis]
            free = [held.index(i) for i in others if i not in batched]
            order = [
                *map(held.index, batched),
                *([len(held), *free] if side else [*free, len(held)]),
            ]
            mixed = mixed.reshape(*(self._lengths[i] for i in held), -1).transpose(order)
            return mixed.reshape(last.outvars[0].aval.shape).astype(last.outvars[0].aval.dtype)

        matrices = (
            self._matrix(*q, along=-2),
            self._matrix(*k, along=-1),
            self._matrix(*v, along=-1),
        )
        self._found = Attention(first, weights, *matrices, restore)

    def apply(self, step: _Step) -> None:
        name, (keep, bias) = step.equation.primitive.name, self._found.mask
        others = [views for i, views in enumerate(step.operands) if i != step.position]
        other = others[-1] if others else ()
        if name == "add" or (name == "sub" and step.position == 0):
            self._found.mask = Mask(keep, (name, bias, self._formula(other)))
        elif name == "select_n" and _is_choice(step.equation):
            self._select(self._formula(step.operands[0]), step.position == 2, self._formula(other))
        elif name == "mul" or (name == "div" and step.position == 0):
            factor = self._placed(other)
            if not factor.strides.is_constant_along([-1]):
                raise Obstacle("its scores are scaled by key")
            self._found.factors.append((factor, name == "div"))
            if bias != ZERO:
                self._found.mask = Mask(keep, (name, bias, self._formula(other)))
        else:
            raise Obstacle(f"its scores pass through {name}")

    def normalize(
        self, weights: Views, found: ExponentialSum, is_masked: bool, after: Sequence[_Step]
    ) -> None:
        above = _into_sum(weights, found)
        kept = [axis for axis in range(len(found.frame)) if axis not in found.axes]
        sums = Strides.of([found.frame[axis] for axis in kept]).broadcast(found.frame, kept)
        has_all_keys = math.prod(found.frame[axis] for axis in found.axes) == self._shape[-1]
        if not (has_all_keys and _required(through(above, sums)).is_constant_along(self._key_axes)):
            raise Obstacle("its softmax is not over the keys")
        if "weight" in found.match or "extra" in found.match:
            raise Obstacle("its softmax has weights or an extra term")
        in_sum = {
            (self._formula((*above, *reversed(terms), view)), name == "keep")
            for name, view, terms in found.factors()
            if name != "exponent"
        }
        in_result = set()
        for equation, position, operands in after:
            is_mask = equation.primitive.name == "select_n" and _is_choice(equation)
            if not (is_mask and self._matcher.match(constant(0), operands[3 - position][-1])):
                raise Obstacle("its weights are changed after the softmax, as by dropout")
            in_result.add((self._formula(operands[0]), position == 2))
        if in_result != in_sum and (in_result or not is_masked):
            raise Obstacle("its weights are changed after the softmax, as by dropout")
        for test, keeps in sorted(in_sum, key=repr):
            self._select(test, keeps, HIDDEN)
        if in_result:
            self._found.if_empty = 0.0

    def finished(self) -> Attention:
        graph, scores = self._matcher.graph, self._found.scores.outvars[0]
        rest = graph.between([*graph.inputs, *self._last.outvars], graph.outputs, effects=True)
        if scores in rest.used():
            raise Obstacle("its weights or scores are also used elsewhere")
        return self._found

    def _select(self, test: Formula, keeps: bool, fill: Formula) -> None:
        keep, bias = self._found.mask
        test = test if keeps else ("not", test)
        if bias[:3] == ("select_n", test, fill):
            return  # softmax(where=) masks its terms twice
        keep = test if keep == ALWAYS else ("and", keep, test)
        self._found.mask = Mask(keep, ("select_n", test, fill, bias))

    def _formula(self, views: Views, depth: int = _LONGEST_FORMULA) -> Formula:
        source, equation = views[-1].source, views[-1].equation
        if not self._matcher.marked.isdisjoint(variables([source])):
            raise Obstacle("its bias or mask depends on the parameters")
        kind = "real" if is_real(source) else source.aval.dtype.name
        if size_of(source) == 1 and isinstance(source, Literal):
            return "constant", np.asarray(source.val).item(), kind
        placed = self._placed(views)
        is_matrix = not any(placed.strides.is_constant_along([axis]) for axis in (-2, -1))
        if is_matrix and depth and equation is not None and _is_formula(equation):
            operands = (
                self._formula((*views, x), depth - 1) for x in self._matcher.operands(equation)
            )
            name = equation.primitive.name
            return (name, *operands) if name in OPERATIONS else ("convert", *operands, kind)
        if placed not in self._found.leaves:
            self._found.leaves.append(placed)
        return "leaf", self._found.leaves.index(placed)

    def _placed(self, views: Views) -> Placed:
        source, equation = views[-1].source, views[-1].equation
        shape, dtype = source.aval.shape, source.aval.dtype
        if equation is None or equation.primitive.name != "iota":
            return Placed(source, self._arranged(through(views)), dtype)
        axis = equation.params["dimension"]
        positions = Strides.of([shape[axis]]).broadcast(shape, [axis])
        return Placed(shape[axis], self._arranged(through(views, positions)), dtype)

    def _arranged(self, in_frame: Strides | None) -> Strides:
        by_digit = _required(_required(in_frame).reshaped(self._lengths))
        return _required(by_digit.transposed(self._order).reshaped(self._shape))

    def _matrix(self, atom: Atom, in_frame: Strides, features: Strides, along: int) -> Placed:
        axes = self._arranged(in_frame).axes
        (merged,) = _required(features.reshaped([math.prod(features.shape)])).axes
        return Placed(atom, Strides((*axes[:-2], axes[along], merged)), atom.aval.dtype)


def _operand_in_result(matmul: Equation, side: int) -> tuple[Atom, Strides, Strides]:
    """An operand, its strides along the result's axes, and those along the contracted ones."""
    atom, shape = matmul.invars[side], matmul.outvars[0].aval.shape
    contracted, batch = (axes[side] for axes in matmul.params["dimension_numbers"])
    own = Strides.of(atom.aval.shape)
    free = [axis for axis in range(atom.aval.ndim) if axis not in (*contracted, *batch)]
    start = len(shape) - len(free) if side else len(batch)
    places = [*range(len(batch)), *range(start, start + len(free))]
    return (
        atom,
        own.transposed([*batch, *free]).broadcast(shape, places),
        own.transposed(contracted),
    )


def _required(strides: Strides | None) -> Strides:
    if strides is None:
        raise Obstacle("a reshape mixes its axes")
    return strides


def _is_choice(select: Equation) -> bool:
    return len(select.invars) == 3 and select.invars[0].aval.dtype == bool


def _is_formula(equation: Equation) -> bool:
    name, out = equation.primitive.name, equation.outvars[0]
    if name not in OPERATIONS and name != "convert_element_type":
        return False
    if not all(
        is_real(x) or x.aval.dtype in ("bool", "int32", "int64") for x in (*equation.invars, out)
    ):
        return False
    if name == "convert_element_type":
        return bool(out.aval.dtype.itemsize > 1 or out.aval.dtype == bool)  # as for a view
    return _is_choice(equation) if name == "select_n" else name != "div" or is_real(out)
