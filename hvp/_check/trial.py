"""The program that `check` runs: a product at one point, and the gradient at a point nearby."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from hvp._check.evaluators import Evaluator, Freezer, Pair, Promoter, run_once
from hvp._compiler import pipeline
from hvp._compiler.backend import Program
from hvp._compiler.frontend.objective import Ends, Objective
from hvp._compiler.ir.dependence import dependents
from hvp._compiler.ir.graph import Graph, trace, variables
from hvp._compiler.ir.interpreter import Value, arrays_of, mark
from hvp._compiler.ir.primitives import callbacks_in
from hvp._compiler.passes.loss.widening import has_narrower
from hvp._runtime import processes
from hvp._runtime.devices import to_device

Leaves = list[np.ndarray]
"""The leaves that count, on the host, in their full shapes and the vectors' dtype."""


class Evaluation(NamedTuple):
    value: float
    gradient: Leaves
    product: Leaves


class Trial:
    """The library's own product, in true float32 or float64 whatever the loss's types.

    Centre and nearby point share one program, so they share every rounding that decides a ReLU.
    """

    def __init__(self, objective: Objective) -> None:
        self._call = call = objective.call
        self._count, dtype = len(call.counted), call.space.dtype
        self._leaf_types = [
            call.types[i].update(dtype=dtype, weak_type=False) for i in call.counted
        ]
        ends = Ends(
            self._leaf_types,
            list,
            lambda value, slope, image: {"value": [value], "gradient": slope, "product": image},
        )
        self._context = objective.context(precision="highest", is_queued=False)
        self._graph, _ = objective.product(ends, self._context)
        self.callbacks = callbacks_in(self._graph)
        self.is_widened = has_narrower(self._graph, dtype)
        self.left_narrow: list[str] = []  # the operations that could not be widened
        self.has_free_kinks = False
        leaves = processes.to_host([call.arrays[i] for i in call.counted])
        self.point: Leaves = [np.array(leaf, dtype) for leaf in leaves]

    def prepare(self) -> None:
        """Build the program. Unlike in the constructor, an error here is not the loss's doing."""
        graph = self._widened() if self.is_widened else self._graph
        call, count, freezer = self._call, self._count, Freezer()

        def run(*arrays: jax.Array) -> list[jax.Array]:
            inputs = arrays[:-count]
            moved = dict(zip(call.counted, arrays[-count:], strict=True))
            if graph.has_mutable_state:
                self.has_free_kinks = True
                there = Evaluator()(graph, [moved.get(*item) for item in enumerate(inputs)])
                return [*Evaluator()(graph, inputs), *there[: 1 + count]]
            values = [
                Value(Pair(x, moved[i]), True) if i in moved else Value(x)
                for i, x in enumerate(inputs)
            ]
            pairs = arrays_of(freezer.run(graph, values))
            self.has_free_kinks = freezer.has_free_kinks
            return [pair.centre for pair in pairs] + [pair.moved for pair in pairs[: 1 + count]]

        self._program, self._lifted = Program.trace(run, [*self._types(), *self._leaf_types])

    def multiply(
        self, v: Leaves, point: Leaves | None = None, arrays: Mapping[int, np.ndarray] | None = None
    ) -> Evaluation:
        """The product at a point, with some of the call's other arrays replaced."""
        at = self._place(point or self.point)
        given = {i: place_like(x, self._call.arrays[i]) for i, x in (arrays or {}).items()}
        results = self._program(*self._inputs(at, given), *self._place(v), *at)
        return self._read(results[: 1 + 2 * self._count])

    def sides(self, centre: Leaves, step: float, v: Leaves, is_frozen: bool) -> list[Evaluation]:
        """A step ahead along `v` and one behind. If `is_frozen`, they have no product."""
        points = shifted(centre, step, v), shifted(centre, -step, v)
        return [self._nearby(centre, x) if is_frozen else self.multiply(v, x) for x in points]

    def _nearby(self, centre: Leaves, moved: Leaves) -> Evaluation:
        """The value and gradient at `moved`, with the discrete decisions of `centre`."""
        at = self._place(centre)
        results = self._program(*self._inputs(at, {}), *at, *self._place(moved))
        return self._read(results[1 + 2 * self._count :])

    def multiply_as_written(self, v: Leaves) -> Evaluation:
        """The product in the loss's own types, which is a second program."""
        return self._read(run_once(self._graph, [*self._call.arrays, *self._place(v)]))

    def constant_gradients(self) -> list[bool]:
        """For each leaf, whether its gradient is the same for all parameters and data."""
        varying = dependents(self._graph, self._graph.inputs)
        outputs = self._graph.outputs_named("gradient")
        return [varying.isdisjoint(variables([output])) for output in outputs]

    def _types(self) -> list[jax.core.ShapedArray]:
        wide = dict(zip(self._call.counted, self._leaf_types, strict=True))
        return [wide.get(*item) for item in enumerate(self._call.types)] + self._leaf_types

    def _widened(self) -> Graph:
        graph, widener = self._graph, Promoter(self._call.space.dtype)
        names = graph.input_names[len(graph.closure) :]

        def run(*arrays: jax.Array) -> list[jax.Array]:
            return arrays_of(widener.run(graph, mark(arrays, [x != "data" for x in names])))

        wide = replace(trace(run, self._types(), names), output_names=graph.output_names)
        self.left_narrow = sorted(widener.left_narrow)
        return pipeline.run(pipeline.PRODUCT, wide, self._context)

    def _inputs(self, point: list[jax.Array], others: dict[int, jax.Array]) -> list[jax.Array]:
        given = others | dict(zip(self._call.counted, point, strict=True))
        return [*self._lifted, *(given.get(*item) for item in enumerate(self._call.arrays))]

    def _place(self, leaves: Leaves) -> list[jax.Array]:
        dtype, counted = self._call.space.dtype, self._call.counted
        return [
            place_like(np.asarray(leaf, dtype), self._call.arrays[position])
            for leaf, position in zip(leaves, counted, strict=True)
        ]

    def _read(self, outputs: Sequence[jax.Array]) -> Evaluation:
        value, *rest = processes.to_host(list(outputs))
        leaves = [np.asarray(leaf, self._call.space.dtype) for leaf in rest]
        return Evaluation(float(value), leaves[: self._count], leaves[self._count :])


def shifted(point: Leaves, step: float, direction: Leaves) -> Leaves:
    return [x + step * v for x, v in zip(point, direction, strict=True)]


def place_like(array: np.ndarray, model: jax.Array) -> jax.Array:
    return jax.device_put(array, model.sharding) if model.committed else to_device(array)
