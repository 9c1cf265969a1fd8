"""What the trace of a loss shows before it is differentiated, with the user's own lines."""

from collections.abc import Hashable, Iterator, Sequence

import jax
import numpy as np

from hvp._check.promotion import Evaluator
from hvp._check.special_points import Counter, Site
from hvp._check.trial import Leaves, place_like
from hvp._compiler.backend import Program
from hvp._compiler.frontend.call import Call
from hvp._compiler.frontend.fresh import trace_afresh
from hvp._compiler.frontend.sources import calls_a_library, is_called_directly, line_of
from hvp._compiler.ir.dependence import dependents
from hvp._compiler.ir.graph import Equation, Graph, bodies, variables
from hvp._compiler.ir.interpreter import Interpreter
from hvp._compiler.ir.primitives import CUSTOM_CALLS, is_callback
from hvp._compiler.ir.structure import content_of, structure_of
from hvp._compiler.passes.loss.widening import has_float16
from hvp._runtime import processes
from hvp._runtime.types import Array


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
        return _distinct(site for site, is_own in sites if is_own) or _distinct(
            site for site, _ in sites
        )

    @property
    def has_float16(self) -> bool:
        return has_float16(self._flat)

    def value(self) -> float:
        """The loss as it was written, with none of the library's rewrites. It compiles."""
        program, data = Program.trace(
            lambda *arrays: Evaluator()(self._graph, arrays), self._call.types
        )
        return float(processes.to_host(program(*data, *self._call.arrays))[0])

    def singularities(self) -> list[Site]:
        """The operations that stand at a singular point. It compiles."""
        sites, (counts,) = self._count(Counter(ties=False), [])
        return _distinct(site for site, count in zip(sites, counts, strict=True) if count)

    def ties(self, sides: Sequence[Leaves]) -> list[Site]:
        """The operations that decide otherwise here than on both sides of here. It compiles."""
        sites, (here, ahead, behind) = self._count(Counter(ties=True), sides)
        flags = (ahead == behind) & (here != ahead)
        found = _distinct(site for site, flag in zip(sites, flags, strict=True) if flag)
        # Loops and branches were not examined, so these are the suspects that remain.
        return found or self._decompositions() or self.custom_derivatives()

    def repeated_values(self) -> list[Site]:
        """The decompositions that have repeated values. It compiles, if there are any."""
        singular = self.singularities() if self._decompositions() else []
        return [site for site in singular if site.is_decomposition]

    def _decompositions(self) -> list[Site]:
        sites = (Site(eq.primitive.name, line) for eq, line, _ in _sites(self._graph, None))
        return _distinct(site for site in sites if site.is_decomposition)

    def _count(
        self, counter: Counter, others: Sequence[Leaves]
    ) -> tuple[list[Site], list[np.ndarray]]:
        """The counter's sites, and its counts at the parameters and at each of the other points."""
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
        return counter.sites, counts

    def computes_the_same_as(self, other: "Survey") -> bool:
        return (
            structure_of(self._flat, _content) == structure_of(other._flat, _content)
            and len(self.data) == len(other.data)
            and all(
                a is b or _content(a) == _content(b)
                for a, b in zip(self.data, other.data, strict=True)
            )
        )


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
