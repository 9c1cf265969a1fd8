"""Running a graph with the results of matched patterns computed another way."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import source_info_util

from hvp._compiler.ir.calls import has_needless_rule, inline_calls, is_plain_call
from hvp._compiler.ir.dependence import among, dependents
from hvp._compiler.ir.graph import Atom, Equation, Graph, variables
from hvp._compiler.ir.interpreter import Interpreter, Value, bind, read
from hvp._compiler.ir.patterns import Matcher, View
from hvp._compiler.passes.loss.cancellation import Split, branch_to, carry_split, summed_apart
from hvp._compiler.passes.loss.common import describe_failure, require_same_type


class Values:
    """The arrays of a graph that is being run."""

    def __init__(self) -> None:
        self.known: dict[Atom, Value] = {}
        self.branches: dict[Atom, tuple[Atom, list[Equation]]] = {}
        self.forks: dict[Atom, jax.Array] = {}

    def __getitem__(self, atom: Atom) -> jax.Array:
        return jnp.asarray(read(self.known, atom).array, atom.aval.dtype)

    def on_own_branch(self, atom: Atom) -> jax.Array:
        """The same value, but its cotangent is added to the finished sum of all other readers'."""
        if not any(var in self.branches for var in variables([atom])):
            return self[atom]
        fork, equations = self.branches[atom]
        var, array = fork, self.forks[fork]
        for equation in equations:
            operands = [array if x is var else read(self.known, x).array for x in equation.invars]
            var, array = equation.outvars[0], bind(equation, operands)[0]
        return array


class Substitute(NamedTuple):
    description: str | None  # None for what is not worth a line in the plan
    compute: Callable[[Values], jax.Array | Split | None]  # None leaves the equation as it is
    branches: tuple[Atom, ...] = ()  # what `compute` reads with `on_own_branch`
    covers: tuple[View, ...] = ()  # parts of the match that another rule would replace


class PatternRule(NamedTuple):
    primitives: tuple[str, ...]  # in which the pattern can end
    find: Callable[[Matcher, Equation], Substitute | None]
    takes_constants: bool = False  # also what does not depend on the parameters


def matcher_for(interpreter: Interpreter, graph: Graph, inputs: Sequence[Value]) -> Matcher:
    """Over the graph with all calls inlined that leave its derivatives as they are."""

    def is_transparent(equation: Equation) -> bool:
        is_checkpoint = equation.primitive.name == "remat2"
        return not interpreter.keeps(equation) if is_checkpoint else is_plain_call(equation)

    sources = [var for var, value in zip(graph.inputs, inputs, strict=True) if value.marked]
    graph = inline_calls(graph, is_transparent)
    marked = dependents(graph, sources)
    return Matcher(
        graph,
        lambda eq: is_plain_call(eq) or has_needless_rule(eq, among(eq.invars, marked)),
        sources,
    )


class Substituter(Interpreter):
    """Marked values depend on the parameters. What is replaced stays behind as dead code."""

    def __init__(self, rules: Sequence[PatternRule]) -> None:
        self._rules = rules
        self.applied: dict[Hashable, str] = {}

    def run(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        matcher = matcher_for(self, graph, inputs)
        graph, marked = matcher.graph, matcher.marked
        substitutes = self._find(matcher, marked)

        values, splits = Values(), dict[Atom, Split]()
        for substitute in substitutes.values():
            for var in marked.intersection(variables(substitute.branches)):
                values.branches[var] = branch_to(var, matcher, marked)
        forks = {fork for fork, _ in values.branches.values()}

        def define(atoms: Sequence[Atom], results: Sequence[Value]) -> None:
            for var, value in zip(atoms, results, strict=True):
                values.known[var] = value
                if var in forks:
                    values.forks[var] = value.array
                    values.known[var] = Value(summed_apart(value.array), value.marked)

        define(graph.inputs, inputs)
        for equation in graph.equations:
            operands = [read(values.known, atom) for atom in equation.invars]
            result = None
            if equation.outvars and equation.outvars[0] in substitutes:
                result = self._compute(substitutes[equation.outvars[0]], equation, values)
            elif any(var in splits for var in variables(equation.invars)):
                result, split = carry_split(equation, operands, splits)
                if split:
                    splits[equation.outvars[0]] = split
            if isinstance(result, Split):
                splits[equation.outvars[0]], result = result, result.total()
            if result is None:
                define(equation.outvars, self.step(equation, operands))
            else:
                define(equation.outvars, [Value(result, equation.outvars[0] in marked)])
        return [read(values.known, atom) for atom in graph.outputs]

    def _find(self, matcher: Matcher, marked: set[Atom]) -> dict[Atom, Substitute]:
        found = {}
        for equation in matcher.graph.equations:
            is_marked = not marked.isdisjoint(equation.outvars)
            for rule in (rule for rule in self._rules if is_marked or rule.takes_constants):
                try:
                    applies = equation.primitive.name in rule.primitives
                    if applies and (substitute := rule.find(matcher, equation)):
                        found[equation.outvars[0]] = substitute
                        break
                except Exception as error:  # noqa: BLE001
                    self.applied[equation.outvars[0]] = describe_failure(
                        equation.primitive.name, error
                    )
        # A part that nothing else reads is dead, and the plan should not count it.
        for substitute in list(found.values()):
            for view in filter(matcher.has_one_reader, substitute.covers):
                found.pop(view.source, None)
        return found

    def _compute(
        self, substitute: Substitute, equation: Equation, values: Values
    ) -> jax.Array | Split | None:
        out, line = equation.outvars[0], equation.source_info.traceback
        try:
            with equation.ctx.manager, source_info_util.user_context(line):
                result = substitute.compute(values)
                whole = result.total() if isinstance(result, Split) else result
                if whole is not None:
                    require_same_type(whole, equation)
        except Exception as error:  # noqa: BLE001
            self.applied[out] = describe_failure(equation.primitive.name, error)
            return None
        if substitute.description:
            self.applied[out] = substitute.description
        return result
