"""Moving the matmuls that need not wait for a recurrence out of its loop, as one large matmul each.

Three kinds can go. A matmul of shared weights with something that does not depend on the carry runs
before the loop. One whose result the carry does not need runs after it. And the gradient of shared
weights, which is a sum of one matmul a step, is a single matmul that also sums over the steps.
"""

import functools
from collections.abc import Iterable, Sequence

import jax
from jax import lax
from jax.extend.core import Literal

from hvp._compiler.ir.dependence import among, downstream, scan_counts
from hvp._compiler.ir.editor import Editor
from hvp._compiler.ir.graph import (
    Atom,
    Equation,
    Graph,
    Operand,
    from_jaxpr,
    is_real,
    size_of,
    variables,
)
from hvp._compiler.ir.interpreter import Interpreter, Known, Value, arrays_of, bind
from hvp._compiler.ir.primitives import ARITHMETIC, FUSIBLE, MATMULS, MOVES, VIEWS, consists_of
from hvp._compiler.ir.structure import eliminate_common_subexpressions
from hvp._compiler.passes.context import Context
from hvp._runtime.types import PyTree

_SUMS = frozenset({"add", "add_any"})
_LINEAR = _SUMS | (MOVES - {"iota", "pad"}) | {"sub", "neg", "reduce_sum"}


def hoist_matmuls(graph: Graph, context: Context) -> Graph:
    if not any(_Recurrence.of(equation) for equation in graph.walk()):
        return graph
    hoisted = eliminate_common_subexpressions(_Hoister().edit(graph))
    context.note("matmuls moved out of recurrences")
    return hoisted


class _Hoister(Editor):
    def step(self, equation: Equation, operands: list[Value]) -> list[Value]:
        if recurrence := _Recurrence.of(equation):
            with equation.ctx.manager:
                return list(map(Value, recurrence.run(self, arrays_of(operands))))
        return super().step(equation, operands)


class _Recurrence:
    """A scan, with the values of its body that are computed before and after it."""

    @staticmethod
    def of(equation: Equation) -> "_Recurrence | None":
        if equation.primitive.name != "scan" or equation.effects:
            return None
        body, counts = from_jaxpr(equation.params["jaxpr"]), scan_counts(equation)
        names = {step.primitive.name for step in body.equations}
        # A barrier is what is left of a checkpoint, which is there to hold only one step at a time.
        if body.closure or counts is None or "optimization_barrier" in names:
            return None
        if names.isdisjoint(MATMULS):
            return None
        recurrence = _Recurrence(equation, body, *counts)
        return recurrence if recurrence._moves_a_matmul() else None

    def __init__(self, scan: Equation, body: Graph, fixed: int, carried: int) -> None:
        self._params, self._body, self._producers = scan.params, body, body.producers()
        self._fixed, self._slices = body.inputs[:fixed], body.inputs[fixed + carried :]
        self._next = dict(zip(body.inputs[fixed : fixed + carried], body.outputs, strict=False))
        self._written = body.outputs[carried:]
        self._varying = downstream(body, body.inputs[fixed:])
        matmuls = [eq for eq in body.equations if eq.primitive.name in MATMULS]
        operands = [x for eq in matmuls for x in variables(eq.invars) if x in self._varying]
        self._largest_stackable = max(map(size_of, operands), default=0)
        self._readers = body.readers
        self._sums = {var: terms for var in self._next if (terms := self._terms(var))}
        self._carried = [var for var in self._next if var not in self._sums]

        recurrent = downstream(body, self._next)
        awaited = body.between(body.inputs, [self._next[var] for var in self._carried]).used()
        shared = [eq.outvars[0] for eq in matmuls if sum(among(eq.invars, self._varying)) == 1]
        self._before = self._with_sums_of({x for x in shared if x not in recurrent}, recurrent)
        self._after = downstream(body, (x for x in shared if x in recurrent and x not in awaited))

    def _moves_a_matmul(self) -> bool:
        if not any(map(is_real, self._carried)):
            return False  # a map or a sum is a loop only in order to hold one step at a time
        leaves = (leaf for terms in self._sums.values() for leaf in self._leaves(terms))
        return bool(self._before or self._after) or any(map(self._is_contracted, leaves))

    def _terms(self, carry: Atom) -> list[Atom] | None:
        """What each step adds to a carry, if that is all that happens to it."""
        terms, wanted = [], [self._next[carry]]
        while wanted:
            atom = wanted.pop()
            if isinstance(atom, Literal) or atom.aval.shape != carry.aval.shape:
                return None
            if self._name(atom) in _SUMS and self._readers[atom] == 1:
                wanted += self._producers[atom].invars
            else:
                terms.append(atom)
        if carry not in terms or self._readers[carry] != 1 or not is_real(carry):
            return None
        terms.remove(carry)
        is_cheap = all(
            self._is_contracted(leaf) or size_of(leaf) <= self._largest_stackable
            for leaf in self._leaves(terms)
        )
        return terms if is_cheap else None

    def _name(self, var: Atom) -> str | None:
        return self._producers[var].primitive.name if var in self._producers else None

    def _is_contracted(self, var: Atom) -> bool:
        """Whether its sum over the steps is one matmul."""
        is_matmul = self._name(var) == "dot_general"
        return is_matmul and all(among(self._producers[var].invars, self._varying))

    def _summands(self, var: Atom) -> list[Atom]:
        """The operands whose sums over the steps give that of `var`, by the same equation."""
        operands = self._producers[var].invars if var in self._producers else []
        flags, name = among(operands, self._varying), self._name(var)
        is_scaling = name in ("mul", "div") and flags == [True, False]
        if is_scaling or (name == "mul" and flags == [False, True]):
            return [operands[flags.index(True)]]
        return list(operands) if name in _LINEAR and all(flags) else []

    def _leaves(self, atoms: Iterable[Atom]) -> list[Atom]:
        seen, wanted = dict[Atom, None](), list(atoms)
        while wanted:
            if (var := wanted.pop()) not in seen:
                seen[var] = None
                wanted += self._summands(var)
        return [var for var in seen if not self._summands(var)]

    def _with_sums_of(self, results: set[Atom], recurrent: set[Atom]) -> set[Atom]:
        """Adding matmuls' results up front leaves the loop fewer stacks to read."""
        for equation in self._body.equations:
            operands = [size_of(x) for x in variables(equation.invars) if x in results]
            is_light = consists_of(equation, ARITHMETIC | VIEWS)
            if operands and is_light and recurrent.isdisjoint(equation.outvars):
                results.update(x for x in equation.outvars if size_of(x) <= max(operands))
        return results

    def run(self, interpreter: Interpreter, arrays: Sequence[Operand]) -> list[Operand]:
        body, given = self._body, dict(zip(self._body.inputs, arrays, strict=True))
        fixed, length = [given[var] for var in self._fixed], self._params["length"]
        stacks: Known = {var: given[var] for var in self._slices}

        def in_parallel(atoms: Sequence[Atom]) -> list[Operand]:
            graph = body.between([*self._fixed, *stacks], atoms)
            run = jax.vmap(lambda steps: interpreter(graph, [*fixed, *steps]), axis_size=length)
            return run(list(stacks.values()))

        early = [var for var in self._producers if var in self._before]
        stacks |= zip(early, in_parallel(early), strict=True)
        leaves = [x for terms in self._sums.values() for x in self._leaves(terms)]
        factors = [
            x
            for leaf in leaves
            for x in (self._producers[leaf].invars if self._is_contracted(leaf) else [leaf])
        ]
        from_loop = self._left_to_the_loop([*self._written, *factors])
        results = [*(self._next[var] for var in self._carried), *from_loop]
        inner = body.between([*self._fixed, *self._carried, *stacks], results)
        used = inner.used()
        read = {var: stack for var, stack in stacks.items() if var in used}
        inner = inner.between([*self._fixed, *self._carried, *read], results)

        def advance(carry: list[Operand], steps: list[Operand]) -> tuple[list[Operand], PyTree]:
            found = interpreter(inner, [*fixed, *carry, *steps])
            return found[: len(carry)], found[len(carry) :]

        first, order = [given[var] for var in self._carried], ("reverse", "unroll")
        last, written = lax.scan(
            advance, first, list(read.values()), length, *(self._params[x] for x in order)
        )
        stacks |= zip(from_loop, written, strict=True)
        stacked, totals = dict(zip(factors, in_parallel(factors), strict=True)), Known()
        finals = dict(zip(self._carried, last, strict=True))
        for var, terms in self._sums.items():
            summed = [self._total(x, stacked, fixed, totals) for x in terms]
            finals[var] = functools.reduce(lax.add, summed, given[var])
        return [*(finals[var] for var in self._next), *in_parallel(self._written)]

    def _left_to_the_loop(self, wanted: Sequence[Atom]) -> list[Atom]:
        """What the loop must stack, so that `wanted` can be computed after it."""
        outside = {*self._slices, *self._before}
        for equation in self._body.equations:
            operands = (var for var in variables(equation.invars) if var in self._varying)
            if consists_of(equation, FUSIBLE) and outside.issuperset(operands):
                outside.update(equation.outvars)
        found, pending = dict[Atom, bool](), list(variables(wanted))
        while pending:
            var = pending.pop()
            if var in self._varying and var not in outside and var not in found:
                found[var] = var not in self._after and self._name(var) not in VIEWS
                pending += [] if found[var] else variables(self._producers[var].invars)
        return [var for var, is_stacked in found.items() if is_stacked]

    def _total(self, var: Atom, stacks: Known, fixed: Sequence[Operand], totals: Known) -> Operand:
        """The sum of a value over the steps. `totals` holds those that are known already."""
        if var in totals:
            return totals[var]
        if summands := self._summands(var):
            equation = self._producers[var]
            operands = [
                self._total(x, stacks, fixed, totals)
                if x in summands
                else Interpreter()(self._body.between(self._fixed, [x]), fixed)[0]
                for x in equation.invars
            ]
            totals.update(zip(equation.outvars, bind(equation, operands), strict=True))
        elif self._is_contracted(var):
            totals[var] = _summed_over_steps(self._producers[var], stacks)
        else:
            totals[var] = lax.reduce_sum(stacks[var], (0,))
        return totals[var]


def _summed_over_steps(matmul: Equation, stacks: Known) -> Operand:
    contracted, batched = (
        [tuple(axis + 1 for axis in axes) for axes in pair]
        for pair in matmul.params["dimension_numbers"]
    )
    numbers = tuple((0, *axes) for axes in contracted), tuple(batched)
    return bind(matmul, [stacks[var] for var in matmul.invars], dimension_numbers=numbers)[0]
