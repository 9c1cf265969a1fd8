"""Amounts of memory: reading them, writing them, and estimating what a graph needs."""

import collections
import functools
import numbers
import re
from typing import Any

from hvp._compiler.config import Target
from hvp._compiler.ir.graph import Atom, Graph, bodies, size_of, variables
from hvp._compiler.ir.primitives import (
    ATTENTION,
    FUSIBLE,
    REDUCTIONS,
    SATURATING,
    TRANSCENDENTALS,
    VIEWS,
    consists_of,
)
from hvp._compiler.kernels.attention import scratch_bytes
from hvp._compiler.regions.parts import has_blocks, parts_of

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


# Factors on `working_bytes`, which cover what XLA was seen to allocate.
SAFETY_IN_ORDER = 1.15
SAFETY_WHEN_OVERLAPPING = 3.5
_CUBLAS_WORKSPACE = 32 * 2**20

RECOMPUTED_SHARES = tuple(eighths / 8 for eighths in range(1, 9))  # of a run of blocks


def workspace_bytes(graph: Graph) -> int:
    """What cuBLAS takes at most when kernels overlap, since each matmul then has its own."""
    return _CUBLAS_WORKSPACE * sum(step.primitive.name == "dot_general" for step in graph.walk())


def read_bytes(amount: Any) -> int | None:
    """`memory_limit` as a number of bytes."""
    if amount is None:
        return None
    expected = "memory_limit must be a positive number of bytes, or text such as '6GiB' or '500MB'"
    if isinstance(amount, bool) or not isinstance(amount, numbers.Real | str):
        raise TypeError(f"{expected}, but is a {type(amount).__name__}.")
    if isinstance(amount, str):
        match = re.fullmatch(r"\s*([0-9]*\.?[0-9]+(?:e\+?[0-9]+)?)\s*([a-z]*)\s*", amount.lower())
        count = float(match[1]) * _UNITS.get(match[2], 0) if match else 0
    else:
        count = float(amount)
    if not 1 <= count < float("inf"):
        raise ValueError(f"{expected}, but is {amount!r}.")
    return int(count)


def show_bytes(count: float) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{count / 2**power:.2f} {unit}"
    return f"{count:.0f} bytes"


def working_bytes(graph: Graph, target: Target, safety: float = 1.0, is_added: bool = False) -> int:
    """The most that running a graph holds at once on a device, outputs included and inputs not.

    What lies between the parts of a graph with blocks is known exactly, and needs no `safety`.
    `is_added` says that each of its outputs is added to another array at once.
    """
    if not has_blocks(graph):
        return int(safety * _in_one_program(graph, target))
    held, peak, bytes_of = 0, 0, target.shares.bytes_of
    inside = functools.cache(lambda part: _in_one_program(part, target, has_updates_in_place=True))
    parts, outputs = parts_of(graph)
    added = set(outputs if is_added else ())
    for part in parts:
        made = sum(map(bytes_of, part.results))
        updated = sum(bytes_of(part.operands[place]) for place in part.consumed)
        scratch = max(0, inside(part.graph) - (made - updated))
        peak = max(peak, held + made - updated + int(safety * scratch))
        held += made - sum(map(bytes_of, [*part.freed, *added.intersection(part.results)]))
    return peak


def _in_one_program(graph: Graph, target: Target, has_updates_in_place: bool = False) -> int:
    """This imitates XLA without compiling. An elementwise value has no buffer unless an unfused
    operation reads it, so it keeps the buffers that it is computed from alive instead.
    """
    shares = target.shares
    is_fused = [consists_of(equation, FUSIBLE) for equation in graph.equations]
    stored = set(variables(graph.outputs))
    # A costly function with several readers is stored, not evaluated again for each. Sigmoid
    # and its kin are the exception on a GPU, where they cost less than the traffic.
    names = TRANSCENDENTALS - ({SATURATING} if target.platform == "gpu" else set())
    readers = collections.Counter(var for step in graph.equations for var in variables(step.invars))
    costly = (step for step in graph.equations if step.primitive.name in names)
    stored.update(var for step in costly for var in step.outvars if readers[var] > 1)
    for equation, fused in zip(reversed(graph.equations), reversed(is_fused), strict=True):
        name = equation.primitive.name
        is_stored_view = name in VIEWS and equation.outvars[0] in stored
        if is_stored_view or not (fused or name in REDUCTIONS):
            stored.update(variables(equation.invars))

    buffers: dict[Atom, frozenset[Atom]] = dict.fromkeys(graph.inputs, frozenset())
    born: dict[Atom, int] = {}
    last_read: dict[Atom, int] = {}
    scratch = collections.Counter[int]()
    for time, (equation, fused) in enumerate(zip(graph.equations, is_fused, strict=True)):
        name = equation.primitive.name
        read = frozenset().union(*(buffers[var] for var in variables(equation.invars)))
        for position, var in enumerate(equation.outvars):
            if name == "optimization_barrier":
                buffers[var] = next(
                    (buffers[x] for x in variables([equation.invars[position]])), read
                )
            elif name == "dynamic_update_slice" and has_updates_in_place:
                buffers[var] = buffers.get(next(variables(equation.invars[:1]), None), frozenset())
                last_read.update(dict.fromkeys(read, time))
            elif name in VIEWS or (fused and var not in stored and _is_light(read, var)):
                buffers[var] = read
            else:
                buffers[var], born[var], last_read[var] = frozenset([var]), time, time
                last_read.update(dict.fromkeys(read, time))
        if name == ATTENTION:
            scratch[time] = scratch_bytes(equation, shares.bytes_of(equation.invars[0]))
        elif not fused:
            scratch[time] = max((working_bytes(x, target) for x in bodies(equation)), default=0)
    for var in variables(graph.outputs):
        last_read.update(dict.fromkeys(buffers[var], len(graph.equations)))

    change = collections.Counter[int]()
    for var, time in born.items():
        change[time] += shares.bytes_of(var)
        change[last_read[var] + 1] -= shares.bytes_of(var)
    held = peak = 0
    for time in range(len(graph.equations)):
        held += change[time]
        peak = max(peak, held + scratch[time])
    return peak


def _is_light(sources: frozenset[Atom], var: Atom) -> bool:
    """XLA stops fusing once recomputing a value reads much more than storing it would."""
    return sum(map(size_of, sources)) <= 4 * size_of(var)
