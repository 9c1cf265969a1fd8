"""One product in one program, with nothing kept."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import jax

from hvp._compiler.backend import Program
from hvp._compiler.config import Target
from hvp._compiler.frontend.call import Call
from hvp._compiler.frontend.objective import Objective
from hvp._compiler.ir.graph import Graph
from hvp._compiler.options import Options
from hvp._compiler.passes.product.precision import set_precision
from hvp._compiler.passes.product.recurrences import hoist_matmuls
from hvp._compiler.plan.memory import (
    LARGEST_OVERLAPPING,
    SAFETY_WHEN_OVERLAPPING,
    working_bytes,
    workspace_bytes,
)
from hvp._params.space import Vector, rebuild
from hvp._runtime.devices import to_device
from hvp._runtime.tensors import in_the_form_of
from hvp._runtime.types import PyTree

_SAFETY_AS_XLA_ORDERS = 2.0  # a factor on the estimate, since no barrier holds XLA to an order


def single_product(call: Call, v: PyTree, options: Options) -> PyTree:
    """The product with a vector, both in the caller's form."""
    space = call.space
    vector, form = space.accept(v, "v")
    leaves = _run(
        call,
        options,
        form,
        vector,
        lambda arrays: space.form_to_leaves(form, arrays),
        lambda value, gradient, product: space.leaves_to_form(form, product),
    )
    return in_the_form_of(v, rebuild(form, leaves))


def evaluate(call: Call, vector: Vector, options: Options) -> tuple[jax.Array, Vector, Vector]:
    """The value, the gradient and the product with a vector."""
    space = call.space

    def choose(value: Any, gradient: list[Any], product: list[Any]) -> list[Any]:
        return [value, *space.from_leaves(gradient), *space.from_leaves(product)]

    value, *pieces = _run(
        call, options, "all", list(vector), lambda arrays: space.to_leaves(tuple(arrays)), choose
    )
    return value, tuple(pieces[: len(vector)]), tuple(pieces[len(vector) :])


def _run(
    call: Call,
    options: Options,
    key: Hashable,
    vector: list[Any],
    to_leaves: Callable[[list[Any]], list[Any]],
    choose: Callable[..., list[Any]],
) -> list[Any]:
    """What is chosen of the value, the gradient and the product. Some of it may be None."""
    vector_types = tuple(map(jax.typeof, vector))

    def build() -> tuple[tuple[Program, list[bool]], list[Any]]:
        target = replace(call.target, memory=options.memory_limit or call.target.memory)
        is_array: list[bool] = []

        def finish(value: Any, gradient: list[Any], product: list[Any]) -> list[Any]:
            leaves = choose(value, gradient, product)
            is_array[:] = [leaf is not None for leaf in leaves]
            return [leaf for leaf in leaves if leaf is not None]

        objective = Objective(call, options)
        for saves_memory in (False, True):
            product = objective.product(
                vector_types,
                to_leaves,
                finish,
                separated=False,
                keeps_checkpoints=True,
                saves_memory=saves_memory,
            )
            graph, data, _ = set_precision(
                product.graph, product.data, len(vector), options.precision, target
            )
            if not product.holds_large_matrices or _fits(graph, target, _SAFETY_AS_XLA_ORDERS):
                break
        graph = _hoisted_if_it_fits(graph, target)
        program = Program(graph, overlaps_kernels=_may_overlap(graph, target))
        return (program, is_array), [to_device(item) for item in data]

    (program, is_array), data = call.recall((key, vector_types, options), build)
    results = iter(program(*data, *call.arrays, *vector))
    return [next(results) if flag else None for flag in is_array]


def _hoisted_if_it_fits(graph: Graph, target: Target) -> Graph:
    try:
        hoisted = hoist_matmuls(graph)
    except Exception:  # noqa: BLE001 (the loops are right as JAX wrote them)
        return graph
    return hoisted if hoisted is graph or _fits(hoisted, target) else graph


def _may_overlap(graph: Graph, target: Target) -> bool:
    is_small = working_bytes(graph, target) <= LARGEST_OVERLAPPING
    return is_small and _fits(graph, target)


def _fits(graph: Graph, target: Target, safety: float = SAFETY_WHEN_OVERLAPPING) -> bool:
    held = sum(map(target.shares.bytes_of, graph.inputs)) + workspace_bytes(graph)
    return held + safety * working_bytes(graph, target) <= target.memory
