"""Values that must be computed only once, because they are compared with one of their own entries.

JAX differentiates max(x) by testing x == max(x), and models test x >= the kth largest of x. Such a
test holds by equality. It fails if x is computed a second time and rounded another way, which a
product would otherwise do to save memory, and XLA to save a kernel.
"""

import collections
from collections.abc import Callable, Iterable

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from hvp._compiler.ir.editor import Editor
from hvp._compiler.ir.graph import Atom, Equation, Graph, bodies, is_real, variables
from hvp._compiler.ir.interpreter import Value
from hvp._compiler.ir.patterns import IDENTITIES
from hvp._compiler.ir.primitives import (
    COMPARISONS,
    CUSTOM_CALLS,
    FIXED_ROUNDING,
    FUSIBLE,
    MATMULS,
    MOVES,
    consists_of,
    runs_a_body,
)
from hvp._compiler.passes.context import Context

_DESCRIPTION = "value computed only once, for a test against one of its own entries"

_TESTS = COMPARISONS | {"sign"}
_EXTREMES = frozenset("reduce_max reduce_min cummax cummin scatter-max scatter-min".split())
_DIFFERENTIATED_BY_A_TEST = _EXTREMES | (
    {"max", "min"} if jax.__version_info__ < (0, 11, 2) else set()
)
_SELECTIONS = _EXTREMES.union(
    "max min clamp sort top_k approx_top_k gather dynamic_slice reduce_window_max "
    "reduce_window_min pmax pmin".split()
)
# The digits of each result are those of some operand.
_EXACT = (_SELECTIONS | MOVES | IDENTITIES).union(
    "abs convert_element_type neg select_n stop_gradient".split()
)


def _through_an_idle_loop(x: jax.Array) -> jax.Array:
    """On a CPU, XLA drops barriers before it fuses. It cannot tell that this loop takes no step."""
    start = lax.optimization_barrier(np.False_), x
    return lax.while_loop(lambda state: state[0], lambda state: (~state[0], -state[1]), start)[1]


# An identity that neither the planner nor XLA looks through. Tangents need no such care.
_fixed = Primitive(FIXED_ROUNDING)
_fixed.def_impl(lambda x: x)
_fixed.def_abstract_eval(lambda x: x)
ad.defjvp(_fixed, lambda dx, x: dx)
batching.defvectorized(_fixed)
mlir.register_lowering(_fixed, mlir.lower_fun(lax.optimization_barrier, False))
mlir.register_lowering(_fixed, mlir.lower_fun(_through_an_idle_loop, False), platform="cpu")


def fix_rounding(graph: Graph, context: Context) -> Graph:
    compared = _compared(graph)
    for var in compared:
        context.note(_DESCRIPTION, var)
    return _Fixer(compared).edit(graph) if compared else graph


class _Fixer(Editor):
    def __init__(self, compared: set[Atom]) -> None:
        self._compared = compared

    def wants(self, equation: Equation) -> bool:
        return not self._compared.isdisjoint(equation.outvars)

    def step(self, equation: Equation, operands: list[Value]) -> list[Value]:
        return [
            Value(_fixed.bind(value.array), value.marked) if var in self._compared else value
            for var, value in zip(equation.outvars, super().step(equation, operands), strict=True)
        ]


def _compared(graph: Graph) -> set[Atom]:
    """The values to fix, in the graph and in the bodies of its loops."""
    flow = _Flow(graph)
    differentiated = flow.back_from(flow.outputs, lambda eq: eq.primitive.name != "stop_gradient")
    candidates = flow.entries(flow.operands(differentiated, _has_a_test_in_its_derivative))
    for test in flow.tests:
        if len(set(variables(test.invars))) == 2:  # as when each entry is ranked among the others
            candidates |= flow.entries(test.invars[:1]) & flow.entries(test.invars[1:])
        read = flow.back_from(test.invars, _is_elementwise)
        for var in read:
            entries = flow.entries(flow.operands([var], _is_selection))
            candidates |= set() if read.isdisjoint(entries) else entries
    made = (var for var in candidates if var in flow.producers)
    # A matmul is never repeated, and what is exact can be.
    return {var for var in made if flow.producers[var].primitive.name not in _EXACT | MATMULS}


def _has_a_test_in_its_derivative(equation: Equation) -> bool:
    """A custom rule cannot be read, so it is suspected if its function takes a maximum."""
    inner = (step.primitive.name for body in bodies(equation) for step in body.walk())
    return equation.primitive.name in _DIFFERENTIATED_BY_A_TEST or not _EXTREMES.isdisjoint(inner)


def _is_selection(equation: Equation) -> bool:
    return equation.primitive.name in _SELECTIONS


def _is_elementwise(equation: Equation) -> bool:
    return not _is_selection(equation) and consists_of(equation, FUSIBLE | IDENTITIES)


class _Flow:
    """Where each real value comes from, across the boundaries of loops and branches."""

    def __init__(self, graph: Graph) -> None:
        self.producers: dict[Atom, Equation] = {}
        self.tests: list[Equation] = []
        self.outputs: list[Atom] = []
        self._handed_over = collections.defaultdict[Atom, list[Atom]](list)
        self._add(graph)

    def _add(self, graph: Graph) -> None:
        self.outputs += graph.outputs
        for equation in graph.equations:
            if not runs_a_body(equation) or equation.primitive.name in CUSTOM_CALLS:
                self.producers |= dict.fromkeys(equation.outvars, equation)
                self.tests += [equation] * (equation.primitive.name in _TESTS)
                continue
            for body in bodies(equation):
                # A branch's index and the data of a loop's condition come before a body's operands.
                entering = zip(body.inputs[::-1], equation.invars[::-1], strict=False)
                for var, source in (*entering, *zip(equation.outvars, body.outputs, strict=False)):
                    self._handed_over[var].append(source)
                self._add(body)

    def back_from(self, atoms: Iterable[Atom], passes: Callable[[Equation], bool]) -> set[Atom]:
        """The real ones among `atoms`, and their sources through the equations that pass."""
        found, waiting = set(), list(atoms)
        while waiting:
            for var in filter(is_real, variables([waiting.pop()])):
                if var not in found:
                    found.add(var)
                    equation = self.producers.get(var)
                    waiting += equation.invars if equation and passes(equation) else ()
                    waiting += self._handed_over.get(var, ())
        return found

    def entries(self, atoms: Iterable[Atom]) -> set[Atom]:
        """All values whose entries may be found in `atoms` unchanged."""
        return self.back_from(atoms, lambda equation: equation.primitive.name in _EXACT)

    def operands(
        self, results: Iterable[Atom], is_wanted: Callable[[Equation], bool]
    ) -> list[Atom]:
        made = (self.producers[var] for var in results if var in self.producers)
        return [atom for equation in filter(is_wanted, made) for atom in equation.invars]
