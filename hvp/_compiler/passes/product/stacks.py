"""Which values the scans of a product hand to each other in stacks.

JAX stacks every value that a later loop reads, often several times over. Here the bodies of all
loops are joined into the graph of one step. Then each loop, from the last to the first, takes from
the earlier ones a minimum cut of what it needs, and computes the rest again, just as a network
without loops does with its residuals.
"""

import collections
import itertools
from collections.abc import Hashable
from dataclasses import replace
from typing import cast

from jax.extend.core import Literal, gensym

from hvp._compiler.config import Thresholds
from hvp._compiler.ir.dependence import among, downstream, scan_counts
from hvp._compiler.ir.graph import Atom, Equation, Graph, bytes_of, from_jaxpr, variables
from hvp._compiler.ir.loops import Carry, Loop, Stacked, can_open, close, has_scans
from hvp._compiler.ir.primitives import FUSIBLE, consists_of
from hvp._compiler.ir.structure import value_key
from hvp._compiler.passes import residuals
from hvp._compiler.passes.context import Context


def stack_the_least(graph: Graph, context: Context) -> Graph:
    if not has_scans(graph):
        return graph
    opened, may_unroll = restack(graph, context), context.memory == "keep" and context.is_gpu
    lengths = _lengths_to_unroll(opened, context.target.tuned) if may_unroll else []
    closed = close(opened, lengths)
    for length in lengths:
        context.note(f"scans of {length} large steps unrolled")
    return closed


def restack(graph: Graph, context: Context) -> Graph:
    """The graph with its outermost scans as open loops, which stack only what the plan keeps."""
    joined = _Joined(graph, downstream(graph, graph.vector), context.findings.called_blocks)
    live = set(variables(graph.outputs))
    equations = []
    for equation in reversed(joined.equations):
        planned = joined.plan(equation, live, context) if isinstance(equation, Loop) else equation
        if planned.effects or not live.isdisjoint(planned.outvars):
            equations.append(planned)
            live.update(variables(planned.invars))
    return replace(graph, equations=tuple(reversed(equations)))


def _lengths_to_unroll(graph: Graph, tuned: Thresholds) -> list[int]:
    """Of loops with a few large steps. A matmul cannot read or write a step's place in a stack, so
    each operand is copied, which costs such loops more than compiling every step does.
    """
    equations, copied = collections.Counter[int](), collections.Counter[int]()
    for loop in graph.equations:
        if isinstance(loop, Loop):
            equations[loop.length] += loop.length * len(loop.equations)
            copied[loop.length] += sum(bytes_of(x.step) for x in loop.reads)
    return [
        length
        for length, count in equations.items()
        if length <= tuned.longest_unrolled
        and count <= tuned.most_unrolled_equations
        and copied[length] >= tuned.fewest_unrolled_bytes
    ]


class _Joined:
    """A graph whose loops have given up their bodies to one graph of a step.

    Each equation of a body gets a home. That is outside all loops if it is the same in every step.
    If a product's loop computes it cheaply without the vector, its home is a parallel loop just
    before that one, which the linearization can run once for all products.
    """

    def __init__(self, graph: Graph, tangents: set[Atom], called: frozenset[int]) -> None:
        self._tangents = tangents  # those of a step join them
        self._called = called
        self._new_variable = gensym()
        self._step_equations: list[Equation] = []
        self._computed: dict[Hashable, list[Atom]] = {}
        self._varying: set[Atom] = set()  # from step to step
        self._steps: dict[Atom, Atom] = {}  # by stack
        self._stacks: dict[Atom, Atom] = {}  # by step
        self._own: dict[Loop, list[Atom]] = {}
        self._stacked_for_products: set[Atom] = set()
        self._stacked_for_any: set[Atom] = set()
        self.equations = [
            part for eq in graph.equations for part in (self._open(eq) if can_open(eq) else [eq])
        ]

    def _open(self, scan: Equation) -> list[Equation]:
        """The equations that are the same in every step, then two loops with no bodies yet."""
        params, body = scan.params, from_jaxpr(scan.params["jaxpr"])
        fixed, carried = cast(tuple[int, int], scan_counts(scan))
        whole, is_linear = fixed + carried, scan.outvars[0] in self._tangents
        current = [self._new_variable(var.aval) for var in body.inputs[fixed:whole]]
        slices = map(self._step_of, scan.invars[whole:], body.inputs[whole:])
        names = dict(zip(body.inputs, [*scan.invars[:fixed], *current, *slices], strict=True))
        own, parallel, invariant = list(current), list[Atom](), []
        self._varying.update(current)
        self._tangents.update(current * is_linear)

        for equation in self._add_steps(body, names):
            operands = list(variables(equation.invars))
            is_tangent = not self._tangents.isdisjoint(operands)
            if self._varying.isdisjoint(operands):
                invariant.append(equation)
            elif is_linear and not is_tangent and consists_of(equation, FUSIBLE):
                parallel += equation.outvars
                self._varying.update(equation.outvars)
            else:
                own += equation.outvars
                self._varying.update(equation.outvars)
                is_tangent = is_linear
            self._tangents.update(equation.outvars * is_tangent)

        results = [x if isinstance(x, Literal) else names[x] for x in body.outputs]
        carries = map(Carry, scan.invars[fixed:whole], current, results, scan.outvars)
        writes = tuple(map(Stacked, results[carried:], scan.outvars[carried:]))
        self._steps.update({stack: step for step, stack in writes})
        is_own = among(results[carried:], set(own))
        self._stacks.update(itertools.compress(writes, is_own))
        length, order = params["length"], (params["reverse"], params["unroll"])
        before = Loop((), (), (), (), (), length, is_parallel=True)
        loop = Loop((), (), tuple(carries), (), writes, length, *order)
        self._own |= {before: parallel, loop: own}
        return [*invariant, before, loop]

    def _step_of(self, stack: Atom, like: Atom) -> Atom:
        if stack not in self._steps:
            self._steps[stack] = step = self._new_variable(like.aval)
            self._stacks[step] = stack
            self._varying.add(step)
            self._tangents.update([step] * (stack in self._tangents))
            if stack.aval.shape[0] in self._called:  # Each call reads its block's weights in place.
                self._stacked_for_products.add(step)
                self._stacked_for_any.add(step)
        return self._steps[stack]

    def _add_steps(self, body: Graph, names: dict[Atom, Atom]) -> list[Equation]:
        """Add a body's equations to the step's graph, but for those that it has already."""
        start = len(self._step_equations)
        for equation in body.equations:
            renamed = equation.replace(
                invars=[x if isinstance(x, Literal) else names[x] for x in equation.invars],
                outvars=[self._new_variable(var.aval) for var in equation.outvars],
            )
            results = self._computed.setdefault(value_key(renamed), renamed.outvars)
            if results is renamed.outvars:
                self._step_equations.append(renamed)
            names.update(zip(equation.outvars, results, strict=True))
        return self._step_equations[start:]

    def plan(self, loop: Loop, live: set[Atom], context: Context) -> Loop:
        """The loop with a body, given all that is read after it."""
        own = self._own[loop]
        passed_on = [Stacked(var, self._stacks[var]) for var in own if var in self._stacks]
        by_stack = {x.stack: x for x in (*loop.writes, *passed_on) if x.stack in live}
        loop = replace(loop, writes=tuple(by_stack.values()))
        if live.isdisjoint(loop.outvars):
            return loop
        results = [*(x.next for x in loop.carries), *(x.step for x in loop.writes)]
        needed = Graph((), tuple(self._step_equations), ()).between((), results)
        is_linear = not self._tangents.isdisjoint(own)
        free = self._stacked_for_products if is_linear else self._stacked_for_any
        kept = residuals.choose(needed, set(own), free, context)
        sliced = [var for var in kept if var in self._varying]
        self._stacked_for_any.update(sliced)
        self._stacked_for_products.update(sliced * is_linear)
        return replace(
            loop,
            equations=needed.between([*loop.step_inputs, *kept], results).equations,
            fixed=tuple(var for var in kept if var not in self._varying),
            reads=tuple(Stacked(var, self._stacks.setdefault(var, object())) for var in sliced),
        )
