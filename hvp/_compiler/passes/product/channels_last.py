"""The elementwise steps of a channels-first network, done with channels last.

A GPU convolves with channels last, and XLA moves the steps between convolutions to that order. It
cannot move what they read from the linearization, so every one of them would also transpose.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from hvp._compiler.ir.editor import Editor
from hvp._compiler.ir.graph import Equation, Graph, Operand, variables
from hvp._compiler.ir.interpreter import Value, arrays_of, bind
from hvp._compiler.ir.patterns import strides_after
from hvp._compiler.ir.primitives import ELEMENTWISE, REARRANGING
from hvp._compiler.ir.strides import Strides, first_channel_axis
from hvp._compiler.ir.structure import eliminate_common_subexpressions
from hvp._compiler.passes.context import Context

Order = tuple[int, ...]


def with_channels_last(graph: Graph, context: Context) -> Graph:
    if not graph.contains("conv_general_dilated") or not any(
        map(_puts_channels_first, graph.walk())
    ):
        return graph
    moved = eliminate_common_subexpressions(_InMemoryOrder().edit(graph))
    context.note("activations kept with channels last")
    return moved


def _puts_channels_first(equation: Equation) -> bool:
    if equation.primitive.name != "transpose":
        return False
    order = equation.params["permutation"]
    channel, last = first_channel_axis(equation.outvars[0].aval.shape), len(order) - 1
    return channel is not None and order == (*range(channel), last, *range(channel, last))


class _View(NamedTuple):
    array: Operand  # held, so that its id stays its own
    source: Operand
    strides: Strides


class _InMemoryOrder(Editor):
    def __init__(self) -> None:
        self._views: dict[int, _View] = {}

    def wants(self, equation: Equation) -> bool:
        arrays = map(self.draft.known.get, variables(equation.invars))
        return _puts_channels_first(equation) or any(id(x) in self._views for x in arrays)

    def apply(self, equation: Equation, operands: list[Value]) -> list[Operand]:
        name, arrays = equation.primitive.name, arrays_of(operands)
        if name in ELEMENTWISE and (
            order := self._memory_order(arrays, equation.outvars[0].aval.shape)
        ):
            (source,) = bind(equation, [self._transposed(array, order) for array in arrays])
            back = np.argsort(order).tolist()
            strides = Strides.of(source.shape).transposed(back)
            return [self._noted(lax.transpose(source, back), source, strides)]
        if name == "reduce_sum" and (order := self._memory_order(arrays, arrays[0].shape)):
            summed = equation.params["axes"]
            kept = [axis for axis in order if axis not in summed]
            if kept == sorted(kept):
                axes = tuple(sorted(map(order.index, summed)))
                return bind(equation, [self._transposed(arrays[0], order)], axes=axes)
        results = bind(equation, arrays)
        view = self._views.get(id(arrays[0])) if name in REARRANGING else None
        if view is None and _puts_channels_first(equation):
            view = _View(arrays[0], arrays[0], Strides.of(arrays[0].shape))
        if view and (moved := strides_after(equation, view.strides)):
            return [self._noted(results[0], view.source, moved)]
        return results

    def _noted(self, array: jax.Array, source: Operand, strides: Strides) -> Operand:
        if strides == Strides.of(source.shape) and jax.typeof(array) == jax.typeof(source):
            return source
        self._views[id(array)] = _View(array, source, strides)
        return array

    def _memory_order(self, arrays: Sequence[Operand], shape: Order) -> Order | None:
        """That of the first view with this shape, unless its axes are in that order."""
        views = (self._views.get(id(array)) for array in arrays if np.shape(array) == shape)
        order = next((x for view in views if view and (x := view.strides.memory_order())), None)
        return None if order == tuple(range(len(shape))) else order

    def _transposed(self, array: Operand, order: Order) -> Operand:
        if not np.ndim(array):
            return array
        result, view = lax.transpose(array, order), self._views.get(id(array))
        return self._noted(result, view.source, view.strides.transposed(order)) if view else result
