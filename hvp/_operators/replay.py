"""A Gauss-Newton or Fisher matrix's functions as a call again, from the traces it was built on.

The user's own functions may read other values by now, so they are not called a second time.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hvp._compiler.frontend.call import Built, Call
from hvp._compiler.frontend.objective import evaluated
from hvp._compiler.frontend.written import Written
from hvp._compiler.ir.graph import Graph
from hvp._params.space import Space
from hvp._runtime.caches import Recent
from hvp._runtime.types import Function

Arrays = Sequence[jax.Array]

_traces: Recent[tuple[Written, Any]] = Recent(32)


class NeedsProducts(Exception):
    """Only products can give what is wanted of a matrix."""


class Replay(Call):
    """A call of `forward` and `criterion`, whose parameters are a list of the space's leaves."""

    def __init__(self, written: Written, inputs: Arrays, space: Space, scope: Hashable) -> None:
        """Only calls with the same `scope` share their traces."""
        self._written, self._scope = written, scope
        arrays: list[Any] = list(inputs)
        traces = []
        for graph, sources in zip(written.graphs, written.inputs, strict=True):
            used, places = graph.pruned().used(), {}
            for var, source in zip(graph.inputs, sources, strict=False):
                if var not in used:
                    continue
                if isinstance(source, int):
                    places[var] = source
                else:
                    places[var] = len(arrays)
                    arrays.append(source.value)
            own = [*places, *graph.inputs[len(sources) :]]
            needed = graph.between(own, graph.outputs, effects=True)
            traces.append(_Trace(needed, list(places.values())))
        counted = list(written.counted)
        read = {place for trace in traces for place in trace.places}.difference(counted)
        # The arguments come before frozen weights, since the first sizes suggest the examples.
        others = sorted(read, key=lambda place: (place < counted[-1], place))
        params, data = ([arrays[place] for place in group] for group in (counted, others))
        if not all(isinstance(x, jax.Array) and not x.is_deleted() for x in (*params, *data)):
            raise NeedsProducts  # An array has been donated, or only its checksum was kept.

        def forward(params: Arrays, data: Arrays) -> Arrays:
            return traces[0].run([*counted, *others], [*params, *data])

        def criterion(outputs: Arrays, data: Arrays) -> jax.Array:
            return traces[1].run(others, data, outputs)[0] if traces[1:] else _of_fisher(*outputs)

        functions: dict[str, Function] = {"forward": forward, "criterion": criterion}
        super().__init__(functions, params, [data], None, space.layout.sharding())

    def _recall(
        self, options: Hashable, build: Callable[[], tuple[Built, list[jax.Array]]]
    ) -> tuple[Built, list[jax.Array]]:
        # An entry holds its `Written`, so no other one can have that id.
        key = id(self._written), self._scope, options, self.types, self.space, self.target
        found = _traces.get(key) or (self._written, build())
        _traces.put(key, found)
        return found[1]


class _Trace(NamedTuple):
    graph: Graph
    places: list[int]  # of the arrays that it reads, before the outputs of `forward`

    def run(self, places: Sequence[int], arrays: Arrays, outputs: Arrays = ()) -> Arrays:
        by_place = dict(zip(places, arrays, strict=True))
        return evaluated(self.graph, [*(by_place[place] for place in self.places), *outputs])


def _of_fisher(losses: jax.Array) -> jax.Array:
    """It has the gradient of the mean, and the curvature that gives the empirical Fisher matrix."""
    return jnp.mean(losses + jnp.square(losses - jax.lax.stop_gradient(losses)) / 2)
