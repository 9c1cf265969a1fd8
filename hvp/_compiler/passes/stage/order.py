"""Writing a stage so that XLA cannot trade memory for freedom of order.

Left alone, XLA starts every convolution whose operands are ready and finishes weight gradients
last, which can double the memory. Barriers hold the matmuls to the graph's own order.
"""

from collections.abc import Container, Sequence

from jax import lax
from jax.extend.core import Literal

from hvp._compiler.ir.dependence import downstream
from hvp._compiler.ir.editor import Draft, Editor
from hvp._compiler.ir.graph import Atom, Equation, Graph, Operand, size_of, variables
from hvp._compiler.ir.interpreter import Interpreter, evaluate
from hvp._compiler.ir.primitives import FUSIBLE, MATMULS, VIEWS, consists_of
from hvp._compiler.passes.context import Context
from hvp._compiler.regions.parts import has_blocks

_LONGEST_RECIPE = 48  # equations


def hold_to_order(graph: Graph, context: Context) -> Graph:
    if has_blocks(graph):
        return graph  # The back end orders each of its parts.
    is_tied = bool(graph.vector) and context.memory != "keep"
    return _Orderer(context, is_tied).edit(graph) if context.is_ordered or is_tied else graph


class _Orderer(Editor):
    """Unless all is kept, a matmul's elementwise operand is made anew for each use, if it is no
    tangent. Otherwise it would be held, beside its source, from the forward to the backward pass.
    """

    enters_bodies = False

    def __init__(self, context: Context, is_tied: bool) -> None:
        self._is_ordered, self._is_tied = context.is_ordered, is_tied
        self._recomputes = context.memory != "keep"
        self._unread: dict[Atom, None] = {}  # results that the next matmul must wait for

    def write(self, draft: Draft) -> None:
        graph = draft.graph
        # Tied to the vector, the recomputation cannot be hoisted out of a solver's loop.
        if self._is_tied:
            draft.define(graph.inputs, lax.optimization_barrier(draft.arrays(graph.inputs)))
        if not self._is_ordered:
            super().write(draft)
            return
        self._tangents = downstream(graph, graph.vector)
        self._inputs, self._ready = set(graph.inputs), set(graph.inputs)
        self._position = {id(equation): i for i, equation in enumerate(graph.equations)}
        self._fusible = {
            var: equation
            for equation in graph.equations
            if consists_of(equation, FUSIBLE) and not equation.effects
            for var in equation.outvars
        }
        for equation in graph.equations:
            if equation.outvars and equation.outvars[0] in self._fusible:
                continue  # It is added when it is needed, so that it reads what a barrier returned.
            has_literal = any(isinstance(atom, Literal) for atom in equation.invars)
            if equation.primitive.name in MATMULS and not has_literal:
                draft.define(equation.outvars, evaluate(equation, self._operands_in_turn(equation)))
            else:
                self._make_ready(equation.invars)
                draft.add(equation)
            self._unread.update(dict.fromkeys(var for var in equation.outvars if size_of(var)))
        self._make_ready(graph.outputs)

    def _make_ready(self, atoms: Sequence[Atom]) -> None:
        for goal in variables(atoms):
            recipe = self._recipe(goal, self._ready)
            for var in recipe.inputs:
                self._unread.pop(var, None)
            for equation in recipe.equations:
                self.draft.add(equation)
                self._ready.update(equation.outvars)

    def _recipe(self, goal: Atom, ready: Container[Atom]) -> Graph:
        """The fusible equations that lead to `goal` from the values that are `ready` or unfused."""
        sources: dict[Atom, None] = {}
        equations: dict[int, Equation] = {}
        wanted = [goal]
        while wanted:
            var = wanted.pop()
            if var in ready or var not in self._fusible:
                sources[var] = None
            elif (position := self._position[id(self._fusible[var])]) not in equations:
                equations[position] = self._fusible[var]
                wanted.extend(variables(self._fusible[var].invars))
        return Graph(tuple(sources), tuple(equations[i] for i in sorted(equations)), (goal,))

    def _operands_in_turn(self, equation: Equation) -> list[Operand]:
        recipes = [self._after_the_barrier(var) for var in equation.invars]
        sources = list(dict.fromkeys(var for recipe in recipes for var in recipe.inputs))
        self._make_ready(sources)
        waiting = list(self._unread)
        tied = lax.optimization_barrier(self.draft.arrays([*sources, *waiting]))
        self.draft.define(waiting, tied[len(sources) :])
        self._unread.clear()
        given = dict(zip(sources, tied, strict=False))
        return [
            Interpreter()(recipe, [given[var] for var in recipe.inputs])[0] for recipe in recipes
        ]

    def _after_the_barrier(self, operand: Atom) -> Graph:
        if self._recomputes and operand not in self._tangents:
            recipe = self._recipe(operand, ())
            held = sum(size_of(var) for var in recipe.inputs if var not in self._inputs)
            if len(recipe.equations) <= _LONGEST_RECIPE and held <= 1.5 * size_of(operand):
                return recipe
        # XLA folds views into the matmul, which a barrier between the two would prevent.
        source = operand
        while source in self._fusible and self._fusible[source].primitive.name in VIEWS:
            if isinstance(self._fusible[source].invars[0], Literal):
                break
            source = self._fusible[source].invars[0]
        return self._recipe(operand, (source,))
