"""Replacing the result of a pattern, or of one equation, by an equal one.

A small term is kept apart from a large one until the large one has cancelled. For example,
logsumexp(x) is the largest logit plus a small remainder, and cross-entropy subtracts the label's
logit from it. For a confident classifier the two logits are the same, so the remainder and its
derivatives survive rounding only if they are added last. Going forward, `carry_split` sees to that.
Going backward, the remainder reads the logits on a branch of its own (`branch_to`), and the
cotangents of all other readers are summed first (`summed_apart`).
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util

from hvp._compiler.config import Target
from hvp._compiler.ir.calls import has_needless_rule, inline_calls, is_plain_call
from hvp._compiler.ir.dependence import among, dependents
from hvp._compiler.ir.editor import Draft, Editor
from hvp._compiler.ir.graph import Atom, Equation, Graph, is_real, size_of, variables
from hvp._compiler.ir.interpreter import Value, bind, evaluate
from hvp._compiler.ir.patterns import Matcher, View
from hvp._compiler.ir.primitives import VIEWS
from hvp._compiler.passes.context import Context

_REARRANGING = VIEWS | {"convert_element_type", "broadcast_in_dim", "sharding_constraint"}
_LINEAR = _REARRANGING | {"neg", "add", "sub", "select_n", "reduce_sum"}
_PIECEWISE_AFFINE = _REARRANGING | {"neg", "abs", "add", "sub", "select_n", "mul", "div"}
_LONGEST_BRANCH = 8  # equations


class Split(NamedTuple):
    """The value large + small."""

    large: jax.Array
    small: jax.Array
    additions: int  # how many more may cancel the large term; each one carried costs a little

    def total(self) -> jax.Array:
        return self.large + self.small


def carry_split(
    equation: Equation, operands: list[Value], splits: dict[Atom, Split]
) -> tuple[jax.Array | None, Split | None]:
    """A better result for an equation that reads a split value, and that result's two terms."""
    name = equation.primitive.name
    parts = [next((splits.get(var) for var in variables([x])), None) for x in equation.invars]
    moving = [i for i, operand in enumerate(operands) if operand.marked]
    is_scaling = (name == "mul" and len(moving) == 1) or (name == "div" and moving == [0])
    if not (name in _LINEAR or is_scaling) or not is_real(equation.outvars[0]):
        return None, None

    larges, smalls = [], []
    for position, (part, operand) in enumerate(zip(parts, operands, strict=True)):
        is_coefficient = is_scaling or (name == "select_n" and position == 0)
        larges.append(part.large if part else operand.array)
        if part:
            smalls.append(part.small)
        else:
            smalls.append(operand.array if is_coefficient else jnp.zeros_like(operand.array))
    may_cancel = name in ("add", "sub") and len(moving) == 2
    additions = min(part.additions for part in parts if part) - may_cancel
    split = Split(evaluate(equation, larges)[0], evaluate(equation, smalls)[0], additions)
    has_grown = any(part and part.small.size < split.small.size for part in parts)
    goes_on = additions > 0 and not (may_cancel and has_grown)
    return split.total() if may_cancel else None, split if goes_on else None


def summed_apart(array: jax.Array) -> jax.Array:
    """The same array, whose readers' cotangents are summed before any other is added.

    XLA would move a label's scatter past the next addition. It fuses this no-op, but keeps it.
    """
    kind = jnp.finfo(array.dtype)
    return lax.reduce_precision(array, kind.nexp, kind.nmant)


def branch_to(var: Atom, matcher: Matcher, marked: set[Atom]) -> tuple[Atom, list[Equation]]:
    """The earliest form of `var` that has other readers, and the equations from there to `var`.

    The label's logit may be read before a mask, a temperature or a cast is applied.
    """
    equations: list[Equation] = []
    best: tuple[Atom, list[Equation]] = var, []
    while len(equations) < _LONGEST_BRANCH:
        equation = matcher.producer(var)
        if equation is None or equation.primitive.name not in _PIECEWISE_AFFINE:
            break
        whole = [
            x
            for x in variables(equation.invars)
            if x in marked and is_real(x) and size_of(matcher.view(x).source) == size_of(var)
        ]
        if len(whole) != 1:
            break
        var, equations = whole[0], [equation, *equations]
        if matcher.readers[var] > 1:
            best = var, equations
    return best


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
