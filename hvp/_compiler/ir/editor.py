"""The way to edit a graph: write the new parts in JAX, and keep the other equations untraced."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, Primitive, find_top_trace, set_current_trace

from hvp._compiler.ir.dependence import among, dependents
from hvp._compiler.ir.graph import (
    Atom,
    Equation,
    Graph,
    Name,
    Operand,
    reading,
    renamed,
    trace,
    variables,
)
from hvp._compiler.ir.interpreter import Interpreter, Value, arrays_of, is_entered, mark, own_copy


class Editor(Interpreter):
    """A subclass says which equations it `wants`, and gives their new results in `apply`.

    In the body of a loop, a branch or a call, `apply` gets every equation. An editor that looks at
    several equations at once, or changes their order, overrides `write`.
    """

    enters_bodies = True
    draft: "Draft"  # of the graph or the body that is being written

    def edit(self, graph: Graph) -> Graph:
        def write_all() -> list[Operand]:
            self.draft = outermost = _Outermost(self, graph)
            self.write(outermost)
            drafts.append(outermost)
            return outermost.results

        drafts: list[_Outermost] = []
        with jax.check_tracer_leaks(False):  # The draft outlives its trace, and is only read then.
            traced = trace(write_all, [])
        return drafts[0].joined_with(traced).pruned()

    def wants(self, equation: Equation) -> bool:
        return False

    def write(self, draft: "Draft") -> None:
        for equation in draft.graph.equations:
            draft.add(equation)

    def run(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        sources = list(itertools.compress(graph.arguments, (x.marked for x in arguments)))
        outer, self.draft = self.draft, Draft(self, graph, sources)
        try:
            self.draft.define(graph.inputs, [*graph.closure, *arrays_of(arguments)])
            self.write(self.draft)
            return self.draft.values(self.draft.graph.outputs)
        finally:
            self.draft = outer

    def has_one_reader(self, atom: Atom) -> bool:
        return any(self.draft.graph.readers[var] == 1 for var in variables([atom]))


class Draft:
    """The new version of a graph or a body. It has an array for each atom of the old one."""

    def __init__(self, editor: Editor, graph: Graph, sources: Sequence[Atom]) -> None:
        self._editor, self.graph, self.sources = editor, graph, sources
        self.known: dict[Atom, Operand] = {}

    @functools.cached_property
    def marked(self) -> set[Atom]:
        """All that depends on the `sources`."""
        return dependents(self.graph, self.sources)

    def __getitem__(self, atom: Atom) -> Operand:
        return own_copy(atom) if isinstance(atom, Literal) else self.known[atom]

    def arrays(self, atoms: Iterable[Atom]) -> list[Operand]:
        return [self[atom] for atom in atoms]

    def values(self, atoms: Sequence[Atom]) -> list[Value]:
        return mark(self.arrays(atoms), among(atoms, self.marked))

    def define(self, atoms: Sequence[Atom], arrays: Sequence[Operand]) -> None:
        """From here on, these arrays stand for those variables."""
        self.known.update(zip(atoms, arrays, strict=True))

    def add(self, equation: Equation) -> None:
        results = self._editor.step(equation, self.values(equation.invars))
        self.define(equation.outvars, arrays_of(results))


# In the trace of the new parts, this stands wherever they meet the untraced ones.
_seam = Primitive("hvp_seam")
_seam.multiple_results = True
_seam.def_abstract_eval(lambda *, types: list(types))


class _Seam(NamedTuple):
    read: Sequence[Atom] = ()  # by the new parts
    defined: Sequence[Atom] = ()  # by the trace's next results


class _Outermost(Draft):
    """It traces only the equations that its editor wants, and makes arrays only for those."""

    def __init__(self, editor: Editor, graph: Graph) -> None:
        super().__init__(editor, graph, graph.moving)
        self._trace = find_top_trace(())
        self._steps: list[Equation | _Seam] = []
        self._constants: set[Atom] = set()
        self._may_have_traced = False  # since the last seam
        self.results: list[Operand] = []

    def __getitem__(self, atom: Atom) -> Operand:
        if not isinstance(atom, Literal) and atom not in self.known:
            (self.known[atom],) = self._add_seam(_Seam(read=[atom]))
        self._may_have_traced = True
        return super().__getitem__(atom)

    def define(self, atoms: Sequence[Atom], arrays: Sequence[Operand]) -> None:
        super().define(atoms, arrays)
        self._add_seam(_Seam(defined=atoms))
        self.results += arrays
        self._constants.update(x for x in atoms if not isinstance(self[x], jax.core.Tracer))

    def add(self, equation: Equation) -> None:
        is_wanted = self._editor.wants(equation) or (
            self._editor.enters_bodies and is_entered(equation)
        )
        # Tracing folds the cast of what has become a constant.
        if is_wanted or not self._constants.isdisjoint(variables(equation.invars)):
            super().add(equation)
            return
        if self._may_have_traced:
            self._add_seam(_Seam())
        self._steps.append(_with_own_literals(equation))

    def _add_seam(self, seam: _Seam) -> list[Operand]:
        self._steps.append(seam)
        self._may_have_traced = False
        with set_current_trace(self._trace):  # The editor may be inside a loop of its own.
            return _seam.bind(types=tuple(var.aval for var in seam.read))

    def joined_with(self, traced: Graph) -> Graph:
        graph, new_parts, results = self.graph, iter(traced.equations), iter(traced.outputs)
        held = {id(array): var for array, var in zip(graph.closure, graph.inputs, strict=False)}
        closed = list(zip(traced.inputs, traced.closure, strict=True))
        names = {var: held[id(array)] for var, array in closed if id(array) in held}
        added = {var: array for var, array in closed if var not in names}
        equations = []
        for step in self._steps:
            if not isinstance(step, _Seam):
                equations.append(reading(step, names))
                continue
            while (equation := next(new_parts)).primitive is not _seam:
                equations.append(reading(equation, names))
            names.update(zip(equation.outvars, renamed(step.read, names), strict=True))
            defined = renamed(itertools.islice(results, len(step.defined)), names)
            names.update(zip(step.defined, defined, strict=True))
        data: list[Name] = ["data" for _ in added if graph.input_names]
        return replace(
            graph,
            inputs=(*added, *graph.inputs),
            equations=tuple(equations),
            outputs=tuple(renamed(graph.outputs, names)),
            input_names=(*data, *graph.input_names),
            closure=(*added.values(), *graph.closure),
        )


def _with_own_literals(equation: Equation) -> Equation:
    shared = [isinstance(getattr(x, "val", None), np.ndarray) for x in equation.invars]
    if not any(shared):
        return equation
    pairs = zip(equation.invars, shared, strict=True)
    return equation.replace(invars=[Literal(own_copy(x), x.aval) if y else x for x, y in pairs])
