"""Running a graph so that XLA cannot trade memory for freedom of order.

Left alone, XLA starts every convolution whose operands are ready and finishes weight gradients
last, which can double the memory. Barriers hold the matmuls to the graph's own order.
"""

from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.extend.core import Literal

from hvp._compiler.ir.graph import Atom, Equation, Graph, size_of, variables
from hvp._compiler.ir.interpreter import Interpreter, evaluate, evaluate_in
from hvp._compiler.ir.primitives import FUSIBLE, MATMULS, VIEWS, consists_of

_LONGEST_RECIPE = 48  # equations


class OrderedRun:
    """With `recomputes`, a matmul's elementwise operand is made anew for each use, unless it is a
    tangent. Otherwise it would be held, beside its source, from the forward to the backward pass.
    """

    def __init__(self, graph: Graph, tangents: set[Atom], recomputes: bool) -> None:
        self._graph, self._tangents, self._recomputes = graph, tangents, recomputes
        self._inputs = set(graph.inputs)
        self._position = {id(equation): i for i, equation in enumerate(graph.equations)}
        self._fusible = {
            var: equation
            for equation in graph.equations
            if consists_of(equation, FUSIBLE) and not equation.effects
            for var in equation.outvars
        }
        self._known: dict[Atom, Any] = {}
        self._unread: dict[Atom, None] = {}  # results that the next matmul must wait for

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        self._known = dict(zip(self._graph.inputs, arrays, strict=True))
        for equation in self._graph.equations:
            if equation.outvars and equation.outvars[0] in self._fusible:
                continue  # computed when it is needed, so that it reads what a barrier returned
            if equation.primitive.name in MATMULS:
                operands = self._operands_in_turn(equation)
            else:
                operands = [self._read(atom) for atom in equation.invars]
            self._known.update(zip(equation.outvars, evaluate(equation, operands), strict=True))
            self._unread.update(dict.fromkeys(var for var in equation.outvars if size_of(var)))
        return [self._read(atom) for atom in self._graph.outputs]

    def _read(self, atom: Atom) -> Any:
        if isinstance(atom, Literal):
            return atom.val
        recipe = self._recipe(atom, self._known)
        for var in recipe.inputs:
            self._unread.pop(var, None)
        for equation in recipe.equations:
            evaluate_in(equation, self._known)
        return self._known[atom]

    def _recipe(self, goal: Atom, ready: Any) -> Graph:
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

    def _operands_in_turn(self, equation: Equation) -> list[Any]:
        if any(isinstance(atom, Literal) for atom in equation.invars):
            return [self._read(atom) for atom in equation.invars]
        recipes = [self._after_the_barrier(var) for var in equation.invars]
        sources = list(dict.fromkeys(var for recipe in recipes for var in recipe.inputs))
        arrays = [self._read(var) for var in sources]
        waiting = list(self._unread)
        tied = lax.optimization_barrier([*arrays, *(self._known[var] for var in waiting)])
        self._known.update(zip(waiting, tied[len(sources) :], strict=True))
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
