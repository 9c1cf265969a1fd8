"""The loops over large equal blocks as one call for each block, which the host can queue.

A scan copies every weight and residual into a stack and out of it. A call reads its block's own
arrays. It cuts its leaves out of the flat vector, widens 16-bit weights, and writes its leaves into
the flat product, so that none of these is ever held twice.
"""

import collections
import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from hvp._compiler.ir.calls import as_block
from hvp._compiler.ir.editor import Draft, Editor
from hvp._compiler.ir.graph import Atom, Equation, Graph, Operand, size_of, variables
from hvp._compiler.ir.interpreter import Interpreter, Known, evaluate, lookup
from hvp._compiler.ir.loops import Loop, flat_equations, run_all
from hvp._compiler.ir.structure import kind_of
from hvp._compiler.passes.context import Context
from hvp._compiler.passes.product.stacks import restack

_CHEAP = ("reshape", "convert_element_type")


def call_each_block(graph: Graph, context: Context) -> Graph:
    share = context.recomputed_share or context.target.config.recomputed_share
    context = replace(context, recomputed_share=share)
    opened = restack(
        graph, replace(context, memory="lean") if context.recomputed_share else context
    )
    called = _Caller(opened, context).edit(opened)
    if context.recomputed_share:
        for count in sorted(context.findings.called_blocks):
            context.note(f"{_recomputed(count, context)} of {count} blocks computed again")
    return called


def _recomputed(count: int, context: Context) -> int:
    return round(context.recomputed_share * count)


class _Column(NamedTuple):
    """Where each block finds its entry of a stack."""

    sources: list[Operand]
    steps: Sequence[Equation] = ()  # from a source to the entry
    starts: Sequence[int] = ()  # if the sources are a flat vector, of which it takes `size` entries
    size: int = 0


class _Goal(NamedTuple):
    """Where each block's entry of a stack ends up."""

    joining: Equation
    starts: list[int]


class _Caller(Editor):
    enters_bodies = False

    def __init__(self, graph: Graph, context: Context) -> None:
        self._context = context
        self._producers = graph.producers()
        self._readers = collections.defaultdict[Atom, list[Equation]](list)
        for equation in graph.equations:
            for var in variables(equation.invars):
                self._readers[var].append(equation)
        self._outputs = set(variables(graph.outputs))
        self._rows: dict[Atom, list[Operand]] = {}  # by stack, for as long as that is not built
        self._columns: dict[Atom, _Column] = {}  # by step, for what comes from outside the loops
        self._earlier = collections.defaultdict[int, list[Loop]](list)  # by length
        self._given: dict[Atom, list[Operand]] = {}  # those sources, and the carries, by block
        self._filling: dict[Equation, Operand] = {}  # flat arrays, by the equation that joins each
        self._placed: set[Atom] = set()  # the parts of those that are in place

    def write(self, draft: Draft) -> None:
        for equation in draft.graph.equations:
            if self._is_called(equation):
                self._call(equation)
            elif isinstance(equation, Loop):
                known = {var: draft[var] for var in variables(equation.invars)}
                run_all([equation], known)
                draft.define(equation.outvars, [known[var] for var in equation.outvars])
            elif equation in self._filling:
                draft.define(equation.outvars, [self._filled(equation)])
            elif _is_along_rows(equation, "unstack") and equation.invars[0] in self._rows:
                draft.define(equation.outvars, self._rows[equation.invars[0]])
            else:
                draft.add(equation)

    def _is_called(self, equation: Equation) -> bool:
        """Derivatives keep only a loop's length, so a user's loop of that length counts too."""
        return (
            isinstance(equation, Loop) and equation.length in self._context.findings.called_blocks
        )

    def _call(self, loop: Loop) -> None:
        for step, stack in loop.writes:
            if isinstance(step, Literal):
                self.draft.define([stack], [jnp.full_like(stack.aval, self.draft[step])])
        loop = replace(
            loop, writes=tuple(x for x in loop.writes if not isinstance(x.step, Literal))
        )
        earlier = self._earlier[loop.length]
        written = {x.stack for other in earlier for x in other.writes}
        rows = {step: self._rows[stack] for step, stack in loop.reads if stack in written}
        for step, stack in loop.reads:
            if stack not in written and step not in self._columns:
                self._columns[step] = self._column(stack)
                self._given[step] = self._columns[step].sources
        goals = {x: goal for x in loop.writes if (goal := self._goal(x.stack))}
        currents = [x.current for x in loop.carries]
        self._given |= {var: [None] * loop.length for var in currents}
        # What a block only hands on needs no copy.
        made = {x.step: [None] * loop.length for x in loop.writes if x not in goals}
        made = {step: found for step, found in made.items() if step not in currents}
        results = [*(x.next for x in loop.carries), *made, *(x.step for x in goals)]

        @functools.cache
        def variant(is_recomputed: bool) -> _Block:
            loops = [*earlier, loop] if is_recomputed else [loop]
            return _Block(loops, results, self._columns, list(goals.values()))

        carry = [_as_variable(self.draft[x.first]) for x in loop.carries]
        for index in range(loop.length)[:: -1 if loop.reverse else 1]:
            for var, value in zip(currents, carry, strict=True):
                self._given[var][index] = value
            block = variant(index < _recomputed(loop.length, self._context))
            columns = ((var, self._given.get(var) or rows.get(var)) for var in block.graph.inputs)
            operands = [column[index] if column else self.draft[var] for var, column in columns]
            found = block.call(index, self._filling, operands)
            carry = found[: len(carry)]
            for column, value in zip(made.values(), found[len(carry) :], strict=True):
                column[index] = value
        earlier.append(loop)
        self.draft.define([x.last for x in loop.carries], carry)
        for step, stack in (x for x in loop.writes if x not in goals):
            self._rows[stack] = made.get(step) or self._given[step]
            readers = self._readers[stack]
            if stack in self._outputs or not all(self._takes_rows(x, stack) for x in readers):
                self.draft.define([stack], [jnp.stack(self._rows[stack])])

    def _takes_rows(self, reader: Equation, stack: Atom) -> bool:
        if not self._is_called(reader):
            return _is_along_rows(reader, "unstack")
        return all(x is not stack for x in (*reader.fixed, *(y.first for y in reader.carries)))

    def _column(self, stack: Atom) -> _Column:
        if not _is_along_rows(self._producers.get(stack), "stack"):
            return _Column(list(jnp.unstack(self.draft[stack])))
        atoms, steps = self._producers[stack].invars, list[Equation]()
        while (found := self._makers(atoms, *_CHEAP)) and len(set(map(kind_of, found))) == 1:
            atoms, steps = [x.invars[0] for x in found], [found[0], *steps]
        found = self._makers(atoms, "slice")
        flats = {x.invars[0] for x in found}
        if len(flats) == 1 and _is_flat(*flats) and not any(x.params["strides"] for x in found):
            starts = [x.params["start_indices"][0] for x in found]
            return _Column(self.draft.arrays(flats) * len(found), steps, starts, size_of(atoms[0]))
        return _Column([_as_variable(x) for x in self.draft.arrays(atoms)], steps)

    def _makers(self, atoms: Sequence[Atom], *names: str) -> list[Equation]:
        """The equations that give the atoms from one variable each, if all have these names."""
        found = [self._producers[var] for var in variables(atoms) if var in self._producers]
        fitting = [x for x in found if _name_of(x) in names and len([*variables(x.invars)]) == 1]
        return fitting if len(fitting) == len(atoms) else []

    def _goal(self, stack: Atom) -> _Goal | None:
        """None unless the rows are only flattened and joined."""
        if not _is_along_rows(unstacking := self._only_reader(stack), "unstack"):
            return None
        parts = []
        for part in unstacking.outvars:
            reader = self._only_reader(part)
            while _name_of(reader) == "reshape" and reader.params["dimensions"] is None:
                reader = self._only_reader(part := reader.outvars[0])
            parts.append((part, reader))
        joining = parts[0][1]
        if _name_of(joining) != "concatenate" or any(x is not joining for _, x in parts):
            return None
        if not _is_flat(joining.outvars[0]):
            return None
        starts = dict(zip(map(id, joining.invars), _starts(joining), strict=False))
        self._placed.update(part for part, _ in parts)
        return _Goal(joining, [starts[id(part)] for part, _ in parts])

    def _only_reader(self, var: Atom) -> Equation:
        readers = self._readers[var]
        return readers[0] if len(readers) == 1 and var not in self._outputs else None

    def _filled(self, joining: Equation) -> Operand:
        flat, pairs = self._filling[joining], zip(joining.invars, _starts(joining), strict=False)
        for is_placed, group in itertools.groupby(pairs, lambda x: x[0] in self._placed):
            parts, starts = zip(*group, strict=True)
            if not is_placed:
                joined = lax.concatenate(self.draft.arrays(parts), 0)
                flat = lax.dynamic_update_slice(flat, joined, starts[:1])
        return flat


class _Block:
    """The last loop's body. It computes again whatever it needs from the bodies of the others."""

    def __init__(
        self,
        loops: Sequence[Loop],
        results: Sequence[Atom],
        columns: dict[Atom, _Column],
        goals: Sequence[_Goal],
    ) -> None:
        equations, met = [], set[Atom]()
        for equation in flat_equations(loops):
            # An earlier loop may have computed the same, or have been handed it.
            if met.isdisjoint(equation.outvars):
                equations.append(equation)
                met.update(variables([*equation.invars, *equation.outvars]))
        body = Graph((), tuple(equations), tuple(results)).between((), results)
        inner = body.producers()
        self.graph = body.between([x for x in body.readers if x not in inner], results)
        self._columns = {x: columns[x] for x in self.graph.inputs if x in columns}
        self._joinings = list(dict.fromkeys(goal.joining for goal in goals))
        self._goals = [self._joinings.index(goal.joining) for goal in goals]
        starts = [x.starts for x in self._columns.values() if x.starts] + [x.starts for x in goals]
        self._starts = jnp.unstack(np.array(starts, np.int32).T) if starts else None
        self._jitted = as_block(self._run)

    def call(
        self, index: int, filling: dict[Equation, Operand], operands: list[Operand]
    ) -> list[Operand]:
        """It writes the results that have a goal into `filling`, and returns the others."""
        for joining in self._joinings:
            if joining not in filling:
                filling[joining] = jnp.zeros_like(joining.outvars[0].aval)
        flats = [filling[joining] for joining in self._joinings]
        flats, found = self._jitted(self._starts and self._starts[index], flats, operands)
        filling.update(zip(self._joinings, flats, strict=True))
        return found

    def _run(
        self, starts: Operand, flats: list[Operand], operands: list[Operand]
    ) -> tuple[list[Operand], list[Operand]]:
        known: Known = dict(zip(self.graph.inputs, operands, strict=True))
        remaining = iter(() if starts is None else jnp.unstack(starts))
        unwrapped = {"allow_negative_indices": False}
        for var, column in self._columns.items():
            if column.starts:
                known[var] = lax.dynamic_slice(
                    known[var], [next(remaining)], [column.size], **unwrapped
                )
            for step in column.steps:
                (known[var],) = evaluate(step, [known[var]])
        found = Interpreter()(self.graph, [lookup(known, var) for var in self.graph.inputs])
        flats, count = list(flats), len(found) - len(self._goals)
        for place, leaf, start in zip(self._goals, found[count:], remaining, strict=True):
            flats[place] = lax.dynamic_update_slice(
                flats[place], jnp.ravel(leaf), [start], **unwrapped
            )
        return flats, found[:count]


def _name_of(equation: Equation) -> str | None:
    return None if equation is None or isinstance(equation, Loop) else equation.primitive.name


def _is_along_rows(equation: Equation, name: str) -> bool:
    return _name_of(equation) == name and equation.params["axis"] == 0


def _is_flat(atom: Atom) -> bool:
    return atom.aval.ndim == 1 and 0 < size_of(atom) < 2**31


def _starts(joining: Equation) -> list[int]:
    return list(itertools.accumulate(map(size_of, joining.invars), initial=0))


def _as_variable(value: Operand) -> Operand:
    """A program cannot be handed a literal."""
    return value if isinstance(value, jax.core.Tracer) else lax.optimization_barrier(value)
