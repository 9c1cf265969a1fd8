"""One product in one program, with nothing kept."""

from dataclasses import replace

import jax

from hvp._compiler import pipeline
from hvp._compiler.backend import Program
from hvp._compiler.config import Target
from hvp._compiler.frontend.call import Call
from hvp._compiler.frontend.objective import Ends, Objective, Results
from hvp._compiler.ir.graph import Graph, Name
from hvp._compiler.kernels.trust import beside_checks
from hvp._compiler.options import Options
from hvp._compiler.plan.memory import (
    RECOMPUTED_SHARES,
    SAFETY_WHEN_OVERLAPPING,
    working_bytes,
    workspace_bytes,
)
from hvp._params.space import Vector, rebuild
from hvp._runtime.devices import tied_sharding, to_device
from hvp._runtime.scheduler import Job
from hvp._runtime.tensors import in_the_form_of
from hvp._runtime.types import PyTree
from hvp._runtime.xla import is_top_level

_SAFETY_AS_XLA_ORDERS = 2.0  # a factor on the estimate, since no barrier holds XLA to an order


def single_product(call: Call, v: PyTree, options: Options) -> PyTree:
    """The product with a vector, both in the caller's form."""
    space = call.space
    vector, form = space.accept(v, "v")

    def finish(value: jax.Array, gradient: list[jax.Array], product: list[jax.Array]) -> Results:
        leaves = space.leaves_to_form(form, product)
        is_array[:] = [leaf is not None for leaf in leaves]
        return {"product": [leaf for leaf in leaves if leaf is not None]}

    def build() -> tuple[tuple[Program, list[bool]], list[jax.Array]]:
        ends = Ends(types, lambda arrays: space.form_to_leaves(form, arrays), finish)
        program, data = _compiled(call, options, ends)
        return (program, is_array), data

    types, is_array = tuple(map(jax.typeof, vector)), list[bool]()
    (program, flags), data = call.recall((form, types, options), build)
    results = iter(program(*data, *call.arrays, *vector))
    return in_the_form_of(v, rebuild(form, [next(results) if flag else None for flag in flags]))


def evaluate(
    call: Call, vector: Vector, options: Options, only: Name | None = None
) -> tuple[jax.Array, list[Vector]]:
    """The value, with the gradient and the product with a vector, or with `only` one of them."""
    ends = Ends.of(call.space)._replace(vector_types=tuple(map(jax.typeof, vector)))

    def build() -> tuple[Program, list[jax.Array]]:
        if only is None:
            return _compiled(call, options, ends)
        whole, data = call.recall((None, *key), lambda: _compiled(call, options, ends))
        return whole.only("value", only), data

    key, count = (ends.vector_types, options), len(vector)
    program, data = call.recall((only, *key), build)
    value, *pieces = program(*data, *call.arrays, *vector)
    return value, [tuple(pieces[i : i + count]) for i in range(0, len(pieces), count)]


def _compiled(call: Call, options: Options, ends: Ends) -> tuple[Program, list[jax.Array]]:
    def jobs_of(found: tuple[Program, list[jax.Array]]) -> list[Job]:
        arrays, is_called = [*found[1], *call.arrays], is_top_level() and call.target.devices == 1
        return found[0].jobs(arrays, tied_sharding(arrays)) if is_called else []

    return beside_checks(lambda: _planned(Objective(call, options), ends), jobs_of)


def _planned(objective: Objective, ends: Ends) -> tuple[Program, list[jax.Array]]:
    for saves_memory in (False, True):
        context = objective.context(saves_memory=saves_memory)
        graph, target = objective.product(ends, context)[0], context.target
        if not context.findings.holds_large_matrices or _fits(graph, target, _SAFETY_AS_XLA_ORDERS):
            break
    if context.findings.called_blocks:
        for share in (0.0, *RECOMPUTED_SHARES):
            context = replace(context, recomputed_share=share, is_ordered=share > 0)
            hoisted = pipeline.run(pipeline.LOOPS + pipeline.ORDER, graph, context)
            if _fits(hoisted, target, _SAFETY_AS_XLA_ORDERS):
                break
        else:
            # Only as one program does the rest of the network follow the user's checkpoints.
            objective.keep_in_one_program()
            return _planned(objective, ends)
        graph = hoisted
    elif (hoisted := pipeline.run(pipeline.LOOPS, graph, context)) is not graph:
        graph = hoisted if _fits(hoisted, target) else graph
    is_small = working_bytes(graph, target) <= target.tuned.largest_overlapping_bytes
    program = Program(graph, context, overlaps_kernels=is_small and _fits(graph, target))
    return program, [to_device(item) for item in graph.closure]


def _fits(graph: Graph, target: Target, safety: float = SAFETY_WHEN_OVERLAPPING) -> bool:
    held = sum(map(target.shares.bytes_of, graph.inputs)) + workspace_bytes(graph)
    return held + working_bytes(graph, target, safety) <= target.memory
