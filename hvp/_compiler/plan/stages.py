"""Cutting a product's graph in two: what runs once, and what runs for each vector."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
from jax import lax

from hvp._compiler.config import Target
from hvp._compiler.ir.calls import is_block
from hvp._compiler.ir.dependence import among, downstream
from hvp._compiler.ir.graph import (
    Atom,
    Graph,
    Name,
    bytes_of,
    size_of,
    trace,
    types_of,
    variables,
)
from hvp._compiler.ir.primitives import MATMULS, viewed
from hvp._compiler.passes import residuals
from hvp._compiler.passes.context import Context


@dataclass(frozen=True)
class Stages:
    once: Graph  # inputs -> the outputs that need no vector, then the computed residuals
    each: Graph  # shared inputs, computed residuals, vector -> product
    shared: tuple[int, ...]  # the inputs that `each` reads without a copy
    snapshot: tuple[int, ...]  # where the inputs that had to be kept are among those of `each`

    @property
    def residuals(self) -> tuple[Atom, ...]:
        return self.once.outputs_named("residuals")

    def keeping(self, varying: Sequence[bool], target: Target) -> "Keeping":
        """`varying` says which inputs of `once` differ from batch to batch."""
        reached = downstream(self.once, list(itertools.compress(self.once.inputs, varying)))
        flags = among(self.residuals, reached)
        sizes = list(map(target.shares.bytes_of, self.residuals))
        own = sum(itertools.compress(sizes, flags))
        return Keeping((*(varying[i] for i in self.shared), *flags), sum(sizes) - own, own)


class Keeping(NamedTuple):
    """What it takes to keep the linearizations of several batches."""

    varying: tuple[bool, ...]  # for each residual of `each`, whether it depends on the batch
    common_bytes: int  # These two leave out the inputs.
    own_bytes: int


def cut(
    graph: Graph,
    context: Context,
    snapshot: Sequence[Atom] = (),
    *,
    owns_inputs: bool = False,
) -> Stages:
    """The inputs in `snapshot` are kept whether `each` reads them or not.

    `owns_inputs` says that the caller holds on to the inputs, which then need no copy.
    """
    memory, vector = context.memory, graph.vector
    inputs = graph.inputs[: -len(vector)]
    summary: dict[Name, Sequence[Atom]] = {
        "value": graph.outputs_named("value"),
        "gradient": graph.outputs_named("gradient"),
    }
    results: dict[Name, Sequence[Atom]] = {"product": graph.product}
    needs_effects = memory == "recompute" and graph.has_mutable_state
    needed = graph.between(graph.inputs, results, effects=needs_effects)
    if memory == "recompute":
        kept = [var for var in inputs if var in needed.readers]
    else:
        kept = residuals.choose(
            needed, downstream(needed, vector), inputs if memory == "lean" else (), context
        )

    # With memory to spare even inputs are copied, so that the caller may donate its own.
    is_copying = memory == "keep" and not owns_inputs
    places = {} if is_copying else {var: i for i, var in enumerate(inputs)}
    whole = set(snapshot)
    shared = sorted(places.keys() & {*kept, *snapshot}, key=places.__getitem__)
    packs = _pack(
        [var for var in kept if var not in places and var not in whole], needed, context.target
    )
    packs += [[var] for var in snapshot if var not in places]
    computed = [var for pack in packs for var in pack]
    once = _without_vector(graph, summary | {"residuals": computed}, needs_effects)
    each = needed.between([*shared, *computed, *vector], results, effects=needs_effects)

    def with_zeros(*arrays: jax.Array) -> list[jax.Array]:
        return [*arrays, *_zeros(once.vector)]

    def pack_up(*arrays: jax.Array) -> dict[Name, list[jax.Array]]:
        given = iter(arrays)
        head = {name: [next(given) for _ in atoms] for name, atoms in summary.items()}
        return head | {"residuals": [_join([next(given) for _ in pack]) for pack in packs]}

    def unpack(*arrays: jax.Array) -> list[jax.Array]:
        pairs = zip(packs, arrays[len(shared) : -len(vector)], strict=True)
        apart = [x for pack, buffer in pairs for x in _split(buffer, pack)]
        return [*arrays[: len(shared)], *apart, *arrays[-len(vector) :]]

    first = trace(with_zeros, types_of(inputs), graph.input_names[: len(inputs)]).then(once)
    first = first.then(trace(pack_up, types_of(once.outputs)))
    stored = first.outputs_named("residuals")
    names = list(each.input_names)
    names[len(shared) : -len(vector)] = ["residuals" for _ in stored]
    second = trace(unpack, types_of([*shared, *stored, *vector]), names).pruned().then(each)
    held = {var: i for i, var in enumerate([*shared, *(pack[0] for pack in packs)])}
    positions = tuple(places[var] for var in shared)
    return Stages(first, second, positions, tuple(held[var] for var in snapshot))


def _without_vector(
    graph: Graph, outputs: dict[Name, Sequence[Atom]], is_vector_needed: bool
) -> Graph:
    """The graph of `outputs`. Where a loop computes them beside tangents, it takes a vector."""
    tangents = downstream(graph, graph.vector)
    if is_vector_needed or not tangents.isdisjoint(variables(itertools.chain(*outputs.values()))):
        return graph.between(graph.inputs, outputs, effects=True)
    fixed = tuple(eq for eq in graph.equations if tangents.isdisjoint(variables(eq.invars)))
    inputs = graph.inputs[: -len(graph.vector)]
    return replace(graph, equations=fixed).between(inputs, outputs, effects=True)


def _zeros(atoms: Sequence[Atom]) -> list[jax.Array]:
    return [lax.full(var.aval.shape, 0, var.aval.dtype, sharding=_sharding(var)) for var in atoms]


def _sharding(var: Atom) -> Any:
    return var.aval.sharding if var.aval.sharding.mesh.explicit_axes else None


def _pack(kept: Sequence[Atom], graph: Graph, target: Target) -> list[list[Atom]]:
    """Group small residuals, since each argument costs time. Matmuls and blocks need their own."""
    producers = graph.producers()
    matmuls = (eq for eq in graph.equations if eq.primitive.name in MATMULS or is_block(eq))
    operands = {viewed(var, producers) for eq in matmuls for var in variables(eq.invars)}
    packs: list[list[Atom]] = []
    unfilled: dict[Any, list[Atom]] = {}  # by dtype
    for var in kept:
        aval = var.aval
        is_plain = 0 < bytes_of(var) <= target.tuned.largest_packed_bytes and not aval.weak_type
        is_plain = is_plain and not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
        is_packed = is_plain and var not in operands and target.devices == 1 and not _sharding(var)
        pack = unfilled.get(aval.dtype) if is_packed else None
        if pack is None or sum(map(bytes_of, (*pack, var))) > target.tuned.largest_pack_bytes:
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
