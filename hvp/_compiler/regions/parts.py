"""A graph with blocks, cut into the parts that the host queues: the calls and what is between."""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import Literal

from hvp._compiler.ir.calls import called, is_block
from hvp._compiler.ir.graph import Atom, Body, Equation, Graph, from_jaxpr, variables


class Part(NamedTuple):
    graph: Graph  # the same object for all calls of a block
    operands: Sequence[Atom]
    results: Sequence[Atom]
    freed: Sequence[Atom] = ()  # what no later part reads
    consumed: tuple[int, ...] = ()  # the places of the operands that it updates in place


class Parts(NamedTuple):
    parts: list[Part]
    outputs: list[Atom]  # Each is a result of a part, and no two are the same.


def has_blocks(graph: Graph) -> bool:
    return any(map(is_block, graph.equations))


def parts_of(graph: Graph) -> Parts:
    steps = _without_dead_results(graph)
    made = {var for step in steps for var in _results(step)}
    # An output needs a buffer of its own, which a last part gives to those that have none.
    outputs, copied = list[Atom](), dict[Atom, Atom]()
    for atom in graph.outputs:
        is_own = not isinstance(atom, Literal) and atom in made
        made.discard(atom if is_own else None)
        outputs.append(atom if is_own else _Copy(atom.aval))
        copied |= {} if is_own else {outputs[-1]: atom}
    parts = [_between((), list(copied), list(copied.values()))] if copied else []
    live = {*outputs, *(var for part in parts for var in part.operands)}
    for is_call, group in itertools.groupby(reversed(steps), lambda x: isinstance(x, Part)):
        found: list[Any] = list(group)
        if not is_call:
            results = [var for x in reversed(found) for var in x.outvars if var in live]
            found = [_between(found[::-1], results, results)]
        parts += found
        live.update(var for part in found for var in part.operands)
    return Parts(_with_lifetimes(parts, graph.inputs, outputs)[::-1], outputs)


class _Copy:
    def __init__(self, aval: object) -> None:
        self.aval = aval


def _results(step: Part | Equation) -> Sequence[Atom]:
    return step.results if isinstance(step, Part) else step.outvars


def _between(equations: Sequence[Equation], results: list[Atom], outputs: list[Atom]) -> Part:
    graph = Graph((), tuple(equations), tuple(outputs))
    inner = graph.producers()
    operands = tuple(var for var in graph.readers if var not in inner)
    return Part(Graph(operands, graph.equations, graph.outputs), operands, results)


def _without_dead_results(graph: Graph) -> list[Part | Equation]:
    """A block gives a result if any of its calls needs that, so that all share one program."""
    wanted = collections.defaultdict[Body, frozenset[int]](frozenset)

    @functools.cache
    def pruned(jaxpr: Body, places: frozenset[int]) -> tuple[Graph, list[bool]]:
        body = from_jaxpr(jaxpr)
        body = body.between(body.inputs, [body.outputs[i] for i in sorted(places)])
        is_read = [var in body.readers for var in body.inputs]
        return body.between(list(itertools.compress(body.inputs, is_read)), body.outputs), is_read

    while True:
        before, live, steps = dict(wanted), set(variables(graph.outputs)), list[Part | Equation]()
        for equation in reversed(graph.equations):
            if live.isdisjoint(equation.outvars) and not equation.effects:
                continue
            if not _is_queued(equation):
                steps.append(equation)
                live.update(variables(equation.invars))
                continue
            jaxpr = called(equation)
            wanted[jaxpr] |= {i for i, var in enumerate(equation.outvars) if var in live}
            body, is_read = pruned(jaxpr, wanted[jaxpr])
            operands = list(itertools.compress(equation.invars, is_read))
            steps.append(Part(body, operands, [equation.outvars[i] for i in sorted(wanted[jaxpr])]))
            live.update(operands)
        if wanted == before:
            return steps[::-1]


def _is_queued(equation: Equation) -> bool:
    is_plain = not any(isinstance(atom, Literal) for atom in equation.invars)
    return is_block(equation) and is_plain and not from_jaxpr(called(equation)).closure


def _with_lifetimes(
    backwards: list[Part], inputs: Sequence[Atom], outputs: Sequence[Atom]
) -> list[Part]:
    needed, found = {*inputs, *outputs}, []
    updated = functools.cache(_updated_in_place)
    for part in backwards:
        freed = [var for var in dict.fromkeys([*part.operands, *part.results]) if var not in needed]
        own = ((i, part.operands[i]) for i in updated(part.graph))
        consumed = tuple(i for i, var in own if var not in needed and part.operands.count(var) == 1)
        found.append(part._replace(freed=freed, consumed=consumed))
        needed.update(freed)
    return found


def _updated_in_place(graph: Graph) -> list[int]:
    """The inputs that become outputs by nothing but updates of slices."""
    origins = {var: place for place, var in enumerate(graph.inputs)}
    for equation in graph.equations:
        if equation.primitive.name == "dynamic_update_slice":
            for var in variables(equation.invars[:1]):
                if var in origins and graph.readers[var] == 1:
                    origins[equation.outvars[0]] = origins.pop(var)
    updated = (var for var in variables(graph.outputs) if var not in graph.inputs)
    return sorted({origins[var] for var in updated if var in origins})
