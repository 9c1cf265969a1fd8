"""What the trace of a loss shows before it is differentiated, with the user's own lines.

That includes the operations that stand where they have no derivative, or where JAX's is wrong.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._check.evaluators import Evaluator, run_once
from hvp._check.trial import Leaves, place_like
from hvp._compiler.backend import Program
from hvp._compiler.frontend.call import Call
from hvp._compiler.frontend.fresh import trace_afresh
from hvp._compiler.frontend.sources import LineTracker, calls_a_library, is_called_directly, line_of
from hvp._compiler.ir.dependence import dependents
from hvp._compiler.ir.graph import Equation, Graph, bodies, variables
from hvp._compiler.ir.interpreter import Interpreter, Value, arrays_of
from hvp._compiler.ir.primitives import COMPARISONS, CUSTOM_CALLS, PLAIN_CALLS, is_callback
from hvp._compiler.ir.structure import content_of, structure_of
from hvp._compiler.passes.loss.widening import has_float16
from hvp._runtime import processes
from hvp._runtime.types import Array

# Where an operation, or one of its first two derivatives, is not finite.
_SINGULAR: dict[str, tuple[str, Callable[..., jax.Array]]] = {
    "sqrt": ("a square root or norm of zero or less", lambda x: x <= 0),
    "rsqrt": ("an inverse square root of zero or less", lambda x: x <= 0),
    "cbrt": ("a cube root of zero", lambda x: x == 0),
    "log": ("a logarithm of zero or less", lambda x: x <= 0),
    "log1p": ("log1p of -1 or less", lambda x: x <= -1),
    "div": ("a division by zero", lambda x, y: y == 0),
    "pow": ("a fractional power of zero or less", lambda x, y: (x <= 0) & (y % 1 != 0)),
    "acos": ("arccos at or past ±1", lambda x: abs(x) >= 1),
    "asin": ("arcsin at or past ±1", lambda x: abs(x) >= 1),
    "atanh": ("arctanh at or past ±1", lambda x: abs(x) >= 1),
    "atan2": ("arctan2 of (0, 0)", lambda y, x: (x == 0) & (y == 0)),
    "abs": ("abs of a complex zero", lambda x: (x == 0) & jnp.iscomplexobj(x)),
    "exp": ("an exponential that overflows", lambda x: jnp.isinf(jnp.exp(x))),
}
_DECOMPOSITIONS = {"eigh": "eigenvalues", "eig": "eigenvalues", "svd": "singular values"}
"""Their derivatives divide by the differences of these values."""


class Site(NamedTuple):
    what: str
    line: str | None  # "file:number"

    @property
    def is_decomposition(self) -> bool:
        return self.what.split()[-1] in _DECOMPOSITIONS

    def __str__(self) -> str:
        return self.what if self.line is None else f"{self.what} at {self.line}"


class _Counter(LineTracker, Evaluator):
    """Counts the entries of each operation that are special, outside loops and branches.

    With `ties`, special means that a decision is on its edge. Without, that a value is singular.
    """

    def __init__(self, *, ties: bool) -> None:
        self._tests = _ties if ties else _singularities
        # A custom rule may well mend a singularity of the function that it wraps.
        self._entered = PLAIN_CALLS | CUSTOM_CALLS if ties else PLAIN_CALLS
        self.sites: list[Site] = []
        self.counts: list[jax.Array] = []

    def step(self, equation: Equation, operands: list[Value]) -> list[Value]:
        if equation.primitive.name not in self._entered and any(bodies(equation)):
            return Evaluator().step(equation, operands)  # a count cannot leave a loop
        return super().step(equation, operands)

    def visit(self, equation: Equation, operands: list[Value], results: list[Value]) -> None:
        if any(x.marked and jnp.issubdtype(x.array.dtype, jnp.inexact) for x in operands):
            name = equation.primitive.name
            for what, flags in self._tests(name, arrays_of(operands), arrays_of(results)):
                self.sites.append(Site(what, self.line))
                self.counts.append(jnp.count_nonzero(flags))


_Flagged = Iterator[tuple[str, jax.Array]]


def _singularities(
    name: str, operands: Sequence[jax.Array], results: Sequence[jax.Array]
) -> _Flagged:
    if name in _SINGULAR and jnp.issubdtype(results[0].dtype, jnp.floating):
        what, is_singular = _SINGULAR[name]
        yield what, is_singular(*operands)
    if name in _DECOMPOSITIONS:
        values = min(results, key=jnp.ndim)
        gaps = abs(values[..., :, None] - values[..., None, :])
        largest = jnp.max(abs(values), axis=-1, keepdims=True, initial=0)[..., None]
        is_close = gaps <= float(jnp.finfo(gaps.dtype).eps) ** 0.5 * largest
        yield f"repeated {_DECOMPOSITIONS[name]} in {name}", is_close.sum(-1) > 1


def _ties(name: str, operands: Sequence[jax.Array], results: Sequence[jax.Array]) -> _Flagged:
    if name in ("abs", "sign"):
        yield f"{name} of zero", operands[0] == 0
    elif name in ("max", "min"):
        yield f"a tie in {name}", operands[0] == operands[1]
    elif name in COMPARISONS:
        what = f"a comparison ({name}), as in jnp.where,"
        yield what, operands[0] == operands[1]
        yield what, results[0]  # for a guard with a threshold, such as norm < 1e-8


class Survey:
    """One fresh trace of a loss whose result is known to be valid."""

    def __init__(self, call: Call, has_aux: bool) -> None:
        (loss,) = call.functions.values()

        def run(*arrays: jax.Array) -> list[jax.Array]:
            result = loss(*call.rebuild(arrays))
            return [result[0] if has_aux else result]

        self._call = call
        self._graph = trace_afresh(run, call.types, loss, call.names).graph.pruned()
        self._flat = Interpreter().traced(self._graph)
        self.data = self._flat.closure

    def used_leaves(self) -> list[bool]:
        """For each leaf that counts, whether the loss's value can depend on it."""
        graph, leaves = self._flat, [self._flat.arguments[i] for i in self._call.counted]
        if graph.has_mutable_state:  # Dependence cannot be followed through references.
            return [leaf in graph.readers for leaf in leaves]
        graph = graph.between(graph.inputs, graph.outputs)
        return [not dependents(graph, [x]).isdisjoint(variables(graph.outputs)) for x in leaves]

    def callbacks(self) -> list[Site]:
        found = _sites(self._graph, None)
        return _distinct(Site(eq.primitive.name, line) for eq, line, _ in found if is_callback(eq))

    def custom_derivatives(self) -> list[Site]:
        """Where a derivative is not the one of the code that runs. The user's own come first."""
        sites = [
            (Site(equation.primitive.name.removesuffix("_call"), line), is_own)
            for equation, line, is_own in _sites(self._graph, None)
            if equation.primitive.name in {*CUSTOM_CALLS, "stop_gradient"}
        ]
        own = _distinct(site for site, is_own in sites if is_own)
        return own or _distinct(site for site, _ in sites)

    @property
    def has_float16(self) -> bool:
        return has_float16(self._flat)

    def value(self) -> float:
        """The loss as it was written, with none of the library's rewrites. It compiles."""
        return float(processes.to_host(run_once(self._graph, self._call.arrays))[0])

    def singularities(self) -> list[Site]:
        """The operations that stand at a singular point. It compiles."""
        (counts,) = self._count(counter := _Counter(ties=False), [])
        return _distinct(itertools.compress(counter.sites, counts))

    def ties(self, sides: Sequence[Leaves]) -> list[Site]:
        """The operations that decide otherwise here than on both sides of here. It compiles."""
        here, ahead, behind = self._count(counter := _Counter(ties=True), sides)
        found = _distinct(itertools.compress(counter.sites, (ahead == behind) & (here != ahead)))
        # Loops and branches were not examined, so these are the suspects that remain.
        return found or self._decompositions() or self.custom_derivatives()

    def repeated_values(self) -> list[Site]:
        """The decompositions that have repeated values. It compiles, if there are any."""
        singular = self.singularities() if self._decompositions() else []
        return [site for site in singular if site.is_decomposition]

    def _decompositions(self) -> list[Site]:
        sites = (Site(eq.primitive.name, line) for eq, line, _ in _sites(self._graph, None))
        return _distinct(site for site in sites if site.is_decomposition)

    def _count(self, counter: _Counter, others: Sequence[Leaves]) -> list[np.ndarray]:
        """The counts of the counter's sites, at the parameters and at each other point."""
        call = self._call

        def run(*arrays: jax.Array) -> list[jax.Array]:
            counter(self._graph, arrays)
            return counter.counts

        program, data = Program.trace(run, call.types)
        counts = []
        for point in [[], *others]:
            arrays = list(call.arrays)
            for position, leaf in zip(call.counted, point, strict=False):
                arrays[position] = place_like(leaf.astype(arrays[position].dtype), arrays[position])
            counts.append(np.array(processes.to_host(program(*data, *arrays))))
        return counts

    def computes_the_same_as(self, other: "Survey") -> bool:
        if structure_of(self._flat, _content) != structure_of(other._flat, _content):
            return False
        pairs = zip(self.data, other.data, strict=False)
        is_same = (a is b or _content(a) == _content(b) for a, b in pairs)
        return len(self.data) == len(other.data) and all(is_same)


def _sites(graph: Graph, caller: str | None) -> Iterator[tuple[Equation, str | None, bool]]:
    """Every equation, the user's line that led to it, and whether the user wrote it."""
    for equation in graph.equations:
        line, is_library = line_of(equation) or caller, calls_a_library(equation)
        is_own = not is_library if any(bodies(equation)) else is_called_directly(equation)
        yield equation, line, is_own
        for body in bodies(equation):
            if is_library:
                yield from ((inner, line, False) for inner in body.walk())
            else:
                yield from _sites(body, line)


def _distinct(sites: Iterator[Site]) -> list[Site]:
    return list(dict.fromkeys(sites))


def _content(array: Array) -> Hashable:
    """Two traces make their own copies of the data, so arrays are compared by value."""
    if isinstance(array, jax.core.Tracer):  # Equinox keeps dead ones in the graphs that it stores
        return jax.typeof(array)
    if jax.dtypes.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return content_of(np.asarray(processes.to_host(array)))
