"""Replacing the result of a pattern, or of one equation, by an equal one."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import source_info_util

from hvp._compiler.config import Target
from hvp._compiler.ir.calls import has_needless_rule, inline_calls, is_plain_call
from hvp._compiler.ir.dependence import among, dependents
from hvp._compiler.ir.editor import Draft, Editor
from hvp._compiler.ir.graph import Atom, Equation, Graph, variables
from hvp._compiler.ir.interpreter import Value, bind
from hvp._compiler.ir.patterns import Matcher, View
from hvp._compiler.passes.context import Context
from hvp._compiler.passes.loss.cancellation import Split, branch_to, carry_split, summed_apart


class Search(Matcher):
    """It enters all calls that leave the derivatives as they are, and so does the draft."""

    def __init__(self, draft: Draft, context: Context) -> None:
        graph = inline_calls(draft.graph, is_plain_call)
        marked = dependents(graph, draft.sources)
        super().__init__(
            graph,
            lambda eq: is_plain_call(eq) or has_needless_rule(eq, among(eq.invars, marked)),
            draft.sources,
        )
        self.context = context
        draft.graph, draft.marked = self.graph, self.marked


class Values:
    """The arrays of a graph that is being edited."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self.branches: dict[Atom, tuple[Atom, list[Equation]]] = {}
        self.forks: dict[Atom, jax.Array] = {}

    def __getitem__(self, atom: Atom) -> jax.Array:
        return jnp.asarray(self._draft[atom], atom.aval.dtype)

    def on_own_branch(self, atom: Atom) -> jax.Array:
        """The same value, but its cotangent is added to the finished sum of all other readers'."""
        if not any(var in self.branches for var in variables([atom])):
            return self[atom]
        fork, equations = self.branches[atom]
        var, array = fork, self.forks[fork]
        for equation in equations:
            operands = [array if x is var else self._draft[x] for x in equation.invars]
            var, array = equation.outvars[0], bind(equation, operands)[0]
        return array


class Substitute(NamedTuple):
    description: str | None  # None for what is not worth a line in the plan
    compute: Callable[[Values], jax.Array | Split | None]  # None leaves the equation as it is
    branches: tuple[Atom, ...] = ()  # what `compute` reads with `on_own_branch`
    covers: tuple[View, ...] = ()  # parts of the match that another rule would replace


class PatternRule(NamedTuple):
    primitives: tuple[str, ...]  # in which the pattern can end
    find: Callable[[Search, Equation], Substitute | None]
    takes_constants: bool = False  # also what does not depend on the parameters


@dataclass(frozen=True)
class Patterns:
    """A pass that consists of pattern rules."""

    rules: Sequence[PatternRule]

    def __call__(self, graph: Graph, context: Context) -> Graph:
        return _Substituter(self.rules, context).edit(graph)


class _Substituter(Editor):
    def __init__(self, rules: Sequence[PatternRule], context: Context) -> None:
        self._rules, self._context = rules, context

    def write(self, draft: Draft) -> None:
        search = Search(draft, self._context)
        substitutes, values, splits = self._find(search), Values(draft), dict[Atom, Split]()
        for substitute in substitutes.values():
            for var in search.marked.intersection(variables(substitute.branches)):
                values.branches[var] = branch_to(var, search, search.marked)
        forks = {fork for fork, _ in values.branches.values()}

        def fork(atoms: Sequence[Atom]) -> None:
            for var in filter(forks.__contains__, atoms):
                values.forks[var] = draft[var]
                draft.define([var], [summed_apart(draft[var])])

        fork(search.graph.inputs)
        for equation in search.graph.equations:
            out, result = next(iter(equation.outvars), None), None
            if out in substitutes:
                result = self._compute(substitutes[out], equation, values)
            elif not splits.keys().isdisjoint(variables(equation.invars)):
                result, split = carry_split(equation, draft.values(equation.invars), splits)
                if split:
                    splits[out] = split
            if isinstance(result, Split):
                splits[out], result = result, result.total()
            if result is None:
                draft.add(equation)
            else:
                draft.define([out], [result])
            fork(equation.outvars)

    def _find(self, search: Search) -> dict[Atom, Substitute]:
        found = {}
        for equation in search.graph.equations:
            name, is_marked = (
                equation.primitive.name,
                not search.marked.isdisjoint(equation.outvars),
            )
            for rule in self._rules:
                if name in rule.primitives and (is_marked or rule.takes_constants):
                    with self._context.optional(name, equation.outvars[0]):
                        if substitute := rule.find(search, equation):
                            found[equation.outvars[0]] = substitute
                            break
        # A part that nothing else reads is dead, and the plan should not count it.
        for substitute in list(found.values()):
            for view in filter(search.has_one_reader, substitute.covers):
                found.pop(view.source, None)
        return found

    def _compute(
        self, substitute: Substitute, equation: Equation, values: Values
    ) -> jax.Array | Split | None:
        (out,), line = equation.outvars, equation.source_info.traceback
        with self._context.optional(equation.primitive.name, out):
            with equation.ctx.manager, source_info_util.user_context(line):
                result = substitute.compute(values)
                whole = result.total() if isinstance(result, Split) else result
            if whole is not None:
                require_same_type(whole, equation)
            if substitute.description:
                self._context.note(substitute.description, out)
            return result
        return None


Rule = Callable[[Equation, list[Value], Target], tuple[jax.Array, str] | None]
"""Gives an equation's result another way, with a description, or None if it does not apply."""


class EachEquation(Editor):
    """Applies a rule to the equations of some primitives that depend on the parameters."""

    def __init__(self, primitives: Collection[str], rule: Rule, context: Context) -> None:
        self._primitives, self._rule, self._context = primitives, rule, context

    def edit(self, graph: Graph) -> Graph:
        return super().edit(graph) if graph.contains(*self._primitives) else graph

    def wants(self, equation: Equation) -> bool:
        return equation.primitive.name in self._primitives

    def apply(self, equation: Equation, operands: list[Value]) -> list[jax.Array]:
        name = equation.primitive.name
        if name in self._primitives and any(operand.marked for operand in operands):
            with self._context.optional(name, equation.outvars[0]):
                if found := self._rule(equation, operands, self._context.target):
                    require_same_type(found[0], equation)
                    self._context.note(found[1], equation.outvars[0])
                    return [found[0]]
        return super().apply(equation, operands)


def require_same_type(result: jax.Array, equation: Equation) -> None:
    found, expected = jax.typeof(result), equation.outvars[0].aval
    specs = zip(found.sharding.spec, expected.sharding.spec, strict=False)
    # The last field says over which axes of a shard_map a value varies. JAX has renamed it.
    fields = ("shape", "dtype", "mat" if hasattr(expected, "mat") else "vma")
    if any(getattr(found, x) != getattr(expected, x) for x in fields) or any(
        a != b for a, b in specs
    ):
        raise TypeError(f"Expected {expected}, got {found}.")
