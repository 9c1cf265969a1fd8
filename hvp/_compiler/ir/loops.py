"""Open loops: scans whose bodies share their variables with the graph around them.

Differentiation turns one scan into several, which hand each other their steps' values in stacks.
Once they are opened, such a value is one variable in all of them, so a pass can treat it as it
would in a network without loops.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax

from hvp._compiler.ir.dependence import among, output_flags, scan_counts
from hvp._compiler.ir.editor import Draft, Editor
from hvp._compiler.ir.graph import (
    Atom,
    Equation,
    Graph,
    Operand,
    from_jaxpr,
    renamed,
    variables,
)
from hvp._compiler.ir.interpreter import Known, evaluate_in, lookup
from hvp._compiler.ir.structure import eliminate_common_subexpressions
from hvp._runtime.types import PyTree


class Carry(NamedTuple):
    first: Atom
    current: Atom  # as a step finds it
    next: Atom  # as a step leaves it
    last: Atom


class Stacked(NamedTuple):
    step: Atom
    stack: Atom  # with one more axis in front, for the steps


@dataclass(frozen=True, eq=False)
class Loop:
    """It stands among a graph's equations, which ask only for `invars`, `outvars` and `effects`."""

    equations: tuple[Equation, ...]
    fixed: tuple[Atom, ...]
    carries: tuple[Carry, ...]
    reads: tuple[Stacked, ...]
    writes: tuple[Stacked, ...]
    length: int
    reverse: bool = False
    unroll: int = 1
    is_parallel: bool = False  # all steps at once, which needs a loop without carries
    effects = ()

    @property
    def invars(self) -> list[Atom]:
        return [*self.fixed, *(x.first for x in self.carries), *(x.stack for x in self.reads)]

    @property
    def outvars(self) -> list[Atom]:
        return [*(x.last for x in self.carries), *(x.stack for x in self.writes)]

    @property
    def step_inputs(self) -> list[Atom]:
        return [*(x.current for x in self.carries), *(x.step for x in self.reads)]

    def run(
        self,
        known: Known,
        run_body: Callable[[Known], PyTree],
        to_array: Callable[[PyTree], Operand] = lambda value: value,
    ) -> PyTree:
        """Add the loop's results to `known`, and return the stack of what `run_body` returns.

        `run_body` adds the results of the loop's equations to the values that it is given. Those
        may be pytrees, but what is carried goes through `to_array`.
        """

        def step(carry: list[Operand], slices: list[PyTree]) -> tuple[list[Operand], PyTree]:
            inner = known | dict(zip(self.step_inputs, [*carry, *slices], strict=True))
            extra = run_body(inner)
            carry = [to_array(lookup(inner, x.next)) for x in self.carries]
            return carry, ([lookup(inner, x.step) for x in self.writes], extra)

        first = [to_array(lookup(known, x.first)) for x in self.carries]
        given = [known[x.stack] for x in self.reads]
        if self.is_parallel:
            last, (stacks, extra) = jax.vmap(step, axis_size=self.length)(first, given)
        else:
            last, (stacks, extra) = lax.scan(
                step, first, given, self.length, self.reverse, self.unroll
            )
        known.update(zip(self.outvars, [*last, *stacks], strict=True))
        return extra


def flat_equations(equations: Iterable[Equation]) -> Iterator[Equation]:
    """With each open loop replaced by its body. A value that two loops compute comes twice."""
    for equation in equations:
        yield from equation.equations if isinstance(equation, Loop) else (equation,)


def can_open(equation: Equation) -> bool:
    if equation.primitive.name != "scan" or equation.effects or not equation.params["length"]:
        return False
    is_understood = bool(equation.outvars) and scan_counts(equation) is not None
    return is_understood and not from_jaxpr(equation.params["jaxpr"]).closure


def has_scans(graph: Graph) -> bool:
    return any(map(can_open, graph.equations))


def open_as_written(graph: Graph) -> Graph:
    """The graph with its outermost scans as open loops, each with a body of its own."""
    equations = (_opened(eq) if can_open(eq) else eq for eq in graph.equations)
    return replace(graph, equations=tuple(equations))


def _opened(scan: Equation) -> Loop:
    params, body = scan.params, from_jaxpr(scan.params["jaxpr"])
    fixed, carried = cast(tuple[int, int], scan_counts(scan))
    whole, outer = fixed + carried, dict(zip(body.inputs[:fixed], scan.invars, strict=False))
    results = renamed(body.outputs, outer)
    return Loop(
        tuple(eq.replace(invars=renamed(eq.invars, outer)) for eq in body.equations),
        tuple(scan.invars[:fixed]),
        tuple(map(Carry, scan.invars[fixed:], body.inputs[fixed:whole], results, scan.outvars)),
        tuple(map(Stacked, body.inputs[whole:], scan.invars[whole:])),
        tuple(map(Stacked, results[carried:], scan.outvars[carried:])),
        params["length"],
        params["reverse"],
        params["unroll"],
    )


def dependents_in_loops(equations: Sequence[Equation], sources: Iterable[Atom]) -> set[Atom]:
    """The variables that can change with `sources`, those of a step in open loops included."""
    reached = set(sources)

    def spread(pairs: Iterable[tuple[Atom, Atom]]) -> bool:
        size = len(reached)
        reached.update([goal for source, goal in pairs if any(among([source], reached))])
        return len(reached) > size

    def follow(equation: Equation) -> None:
        if not isinstance(equation, Loop):
            flags = output_flags(equation, among(equation.invars, reached))
            reached.update(itertools.compress(equation.outvars, flags))
            return
        spread((x.stack, x.step) for x in equation.reads)
        spread((x.first, x.current) for x in equation.carries)
        while True:
            for step in equation.equations:
                follow(step)
            if not spread((x.next, x.current) for x in equation.carries):
                break
        spread([*((x.current, x.last) for x in equation.carries), *equation.writes])

    for equation in equations:
        follow(equation)
    return reached


def run_all(equations: Iterable[Equation], known: Known) -> None:
    for equation in equations:
        if isinstance(equation, Loop):
            equation.run(known, lambda inner, body=equation.equations: run_all(body, inner))  # type: ignore[misc]
        else:
            evaluate_in(equation, known)


def close(graph: Graph, unrolled: Sequence[int] = ()) -> Graph:
    """The graph with scans for its open loops. Those of the lengths `unrolled` are written out."""
    return eliminate_common_subexpressions(_Closer(unrolled).edit(graph))


class _Closer(Editor):
    enters_bodies = False

    def __init__(self, unrolled: Sequence[int]) -> None:
        self._unrolled = unrolled

    def write(self, draft: Draft) -> None:
        steps: dict[Atom, list[Operand]] = {}
        for equation in draft.graph.equations:
            if not isinstance(equation, Loop):
                draft.add(equation)
                continue
            known = {var: draft[var] for var in variables(equation.invars)}
            if equation.length in self._unrolled:
                _write_out(equation, known, steps)
            else:
                run_all([equation], known)
            draft.define(equation.outvars, [known[var] for var in equation.outvars])


def _write_out(loop: Loop, known: Known, steps: dict[Atom, list[Operand]]) -> None:
    """`steps` holds stacks as lists, so that one that only passes between loops is never built."""
    for _, stack in loop.reads:
        if stack not in steps:
            steps[stack] = list(jnp.unstack(known[stack]))
    steps.update({stack: [None] * loop.length for _, stack in loop.writes})
    carry = [lookup(known, x.first) for x in loop.carries]
    for index in range(loop.length)[:: -1 if loop.reverse else 1]:
        slices = [steps[stack][index] for _, stack in loop.reads]
        inner = known | dict(zip(loop.step_inputs, [*carry, *slices], strict=True))
        run_all(loop.equations, inner)
        carry = [lookup(inner, x.next) for x in loop.carries]
        for atom, stack in loop.writes:
            steps[stack][index] = lookup(inner, atom)
    stacks = [jnp.stack(steps[stack]) for _, stack in loop.writes]
    known.update(zip(loop.outvars, [*carry, *stacks], strict=True))
