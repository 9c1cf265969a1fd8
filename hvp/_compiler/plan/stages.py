"""Cutting a product's graph in two: what runs once, and what runs for each vector."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax

from hvp._compiler.config import Target
from hvp._compiler.ir.dependence import downstream
from hvp._compiler.ir.graph import Atom, Graph, bytes_of, size_of, trace_closed, types_of, variables
from hvp._compiler.ir.interpreter import Interpreter
from hvp._compiler.ir.primitives import MATMULS, viewed
from hvp._compiler.passes import residuals
from hvp._compiler.passes.stage.order import OrderedRun
from hvp._compiler.plan.report import MemoryPlan

_LARGEST_PACKED = 16 * 2**10  # bytes
_LARGEST_PACK = 64 * 2**10  # from one that outgrows the L1 cache, XLA copies each slice by a kernel


@dataclass(frozen=True)
class Stages:
    once: Graph  # inputs -> the outputs that need no vector, then the computed residuals
    each: Graph  # shared inputs, computed residuals, vector -> product
    shared: tuple[int, ...]  # the inputs that `each` reads without a copy
    residuals: tuple[Atom, ...]  # the last outputs of `once`
    snapshot: tuple[int, ...]  # where the inputs that had to be kept are among those of `each`


def cut(
    graph: Graph,
    vector_count: int,
    memory: MemoryPlan,
    target: Target,
    snapshot: Sequence[Atom] = (),
    *,
    with_value: bool = False,
    owns_inputs: bool = False,
) -> Stages:
    """The graph's last inputs are the vector, and its last outputs the product.

    The inputs in `snapshot` are kept whether `each` reads them or not. `with_value` has `each` give
    the graph's first output too, before the product. `owns_inputs` says that none is the user's.
    """
    inputs, vector = graph.inputs[:-vector_count], graph.inputs[-vector_count:]
    summary = graph.outputs[:-vector_count]
    product = (*summary[:with_value], *graph.outputs[-vector_count:])
    needs_effects = memory == "recompute" and has_mutable_state(graph)
    needed = graph.between(graph.inputs, product, effects=needs_effects)
    tangents = downstream(needed, vector)
    if memory == "recompute":
        used = needed.used()
        kept = [var for var in inputs if var in used]
    elif memory == "lean":
        kept = residuals.leanest(needed, tangents, inputs)
    else:
        kept = residuals.fastest(needed, tangents, (), target)

    # With memory to spare even inputs are copied, so that the caller may donate its own.
    is_copying = memory == "keep" and not owns_inputs
    places = {} if is_copying else {var: i for i, var in enumerate(inputs)}
    whole = set(snapshot)
    shared = sorted(places.keys() & {*kept, *snapshot}, key=places.__getitem__)
    packs = _pack([var for var in kept if var not in places and var not in whole], needed, target)
    packs += [[var] for var in snapshot if var not in places]
    computed = [var for pack in packs for var in pack]
    once = _without_vector(graph, vector, [*summary, *computed], vector_is_needed=needs_effects)
    each = needed.between([*shared, *computed, *vector], product, effects=needs_effects)

    def with_zeros(*arrays: jax.Array) -> list[jax.Array]:
        return [*arrays, *_zeros(once.inputs[len(inputs) :])]

    def pack_up(*arrays: jax.Array) -> list[jax.Array]:
        results = iter(arrays)
        head = list(itertools.islice(results, len(summary)))
        return head + [_join(list(itertools.islice(results, len(pack)))) for pack in packs]

    def unpack(*arrays: jax.Array) -> list[jax.Array]:
        pairs = zip(packs, arrays[len(shared) : -vector_count], strict=True)
        apart = [x for pack, buffer in pairs for x in _split(buffer, pack)]
        return [*arrays[: len(shared)], *apart, *arrays[-vector_count:]]

    first = trace_closed(with_zeros, types_of(inputs)).then(once)
    first = first.then(trace_closed(pack_up, types_of(once.outputs)))
    stored = first.outputs[len(summary) :]
    second = trace_closed(unpack, types_of([*shared, *stored, *vector])).then(each)
    held = {var: i for i, var in enumerate([*shared, *(pack[0] for pack in packs)])}
    positions = tuple(places[var] for var in shared)
    return Stages(first, second, positions, stored, tuple(held[var] for var in snapshot))


def scheduled(stage: Graph, vector_count: int, memory: MemoryPlan, ordered: bool) -> Graph:
    """A stage that XLA cannot rearrange to need more memory. `ordered` holds it to its order."""
    is_tied = vector_count and memory != "keep"
    if not (ordered or is_tied):
        return stage

    def run(*arrays: jax.Array) -> list[jax.Array]:
        # Tied to the vector, the recomputation cannot be hoisted out of a solver's loop.
        operands = lax.optimization_barrier(arrays) if is_tied else arrays
        if not ordered:
            return Interpreter()(stage, operands)
        tangents = downstream(stage, stage.inputs[len(stage.inputs) - vector_count :])
        return OrderedRun(stage, tangents, recomputes=memory != "keep")(operands)

    return trace_closed(run, types_of(stage.inputs))


def has_mutable_state(graph: Graph) -> bool:
    """References are read and written in order, so a graph that has them cannot be cut."""
    made = (var for equation in graph.equations for var in (*equation.outvars, *equation.invars))
    return any(isinstance(var.aval, jax.ref.AbstractRef) for var in made)


def _without_vector(
    graph: Graph, vector: Sequence[Atom], outputs: Sequence[Atom], vector_is_needed: bool
) -> Graph:
    """The graph of `outputs`. Where a loop computes them beside tangents, it takes a vector."""
    tangents = downstream(graph, vector)
    if vector_is_needed or not tangents.isdisjoint(variables(outputs)):
        return graph.between(graph.inputs, outputs, effects=True)
    fixed = tuple(eq for eq in graph.equations if tangents.isdisjoint(variables(eq.invars)))
    inputs = graph.inputs[: -len(vector)]
    return Graph(inputs, fixed, ()).between(inputs, outputs, effects=True)


def _zeros(atoms: Sequence[Atom]) -> list[jax.Array]:
    return [lax.full(var.aval.shape, 0, var.aval.dtype, sharding=_sharding(var)) for var in atoms]


def _sharding(var: Atom) -> Any:
    return var.aval.sharding if var.aval.sharding.mesh.explicit_axes else None


def _pack(kept: Sequence[Atom], graph: Graph, target: Target) -> list[list[Atom]]:
    """Group small residuals, since each argument of a call costs time. Matmuls need their own."""
    producers = graph.producers()
    matmuls = (eq for eq in graph.equations if eq.primitive.name in MATMULS)
    operands = {viewed(var, producers) for eq in matmuls for var in variables(eq.invars)}
    packs: list[list[Atom]] = []
    unfilled: dict[Any, list[Atom]] = {}  # by dtype
    for var in kept:
        aval = var.aval
        is_plain = 0 < bytes_of(var) <= _LARGEST_PACKED and not aval.weak_type
        is_plain = is_plain and not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
        is_packed = is_plain and var not in operands and target.devices == 1 and not _sharding(var)
        pack = unfilled.get(aval.dtype) if is_packed else None
        if pack is None or sum(map(bytes_of, (*pack, var))) > _LARGEST_PACK:
            packs.append(pack := [])
        pack.append(var)
        if is_packed:
            unfilled[aval.dtype] = pack
    return packs


def _join(arrays: list[jax.Array]) -> jax.Array:
    return arrays[0] if len(arrays) == 1 else lax.concatenate([x.ravel() for x in arrays], 0)


def _split(buffer: jax.Array, pack: Sequence[Atom]) -> list[jax.Array]:
    if len(pack) == 1:
        return [buffer]
    stops = itertools.accumulate(map(size_of, pack))
    return [
        lax.slice(buffer, (stop - size_of(var),), (stop,)).reshape(var.aval.shape)
        for var, stop in zip(pack, stops, strict=True)
    ]
