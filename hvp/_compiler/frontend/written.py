"""The user's functions as they were traced, by which a checkpoint knows its problem."""

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from hvp._compiler.ir.digest import Constants, Digester, Term, constant
from hvp._compiler.ir.graph import Graph, is_real
from hvp._runtime.checksums import digest, for_later


class Reading(NamedTuple):
    """What a function is, given all of its inputs but the batch."""

    parameters: str
    digest: str
    constants: Constants
    batch: tuple[int, ...]  # the places of the batch's arrays that it reads
    hidden: tuple[object, ...] = ()  # Python code that it runs, of which no trace shows anything


class _Held(NamedTuple):
    """Data that is no input of the programs, as a mask that a kernel has taken in."""

    value: Any


@dataclass(frozen=True)
class Written:
    """Graphs from before any rewrite or plan. They are digested only when a checkpoint asks."""

    key: Hashable  # equal if they compute the same
    kind: str = field(compare=False)
    graphs: Sequence[Graph] = field(compare=False)  # each also takes the outputs of the last
    inputs: Sequence[Sequence[int | _Held]] = field(compare=False)  # by place among the programs'
    counted: Sequence[int] = field(compare=False)

    @staticmethod
    def of(
        key: Hashable,
        kind: str,
        graphs: Sequence[Graph],
        data: Sequence[Any],
        count: int,
        counted: Sequence[int],
    ) -> "Written":
        """The programs take `data` and then `count` arrays, as each graph does with its own."""
        places = {id(item): place for place, item in enumerate(data)}

        def locate(item: Any) -> int | _Held:
            if id(item) in places:
                return places[id(item)]
            is_known = not isinstance(item, jax.core.Tracer) and isinstance(item, jax.Array)
            with jax.ensure_compile_time_eval():
                return _Held(for_later([item])[0] if is_known else None)

        arrays = range(len(data), len(data) + count)
        inputs = [[*map(locate, graph.closure), *arrays] for graph in graphs]
        detached = [graph.detached() for graph in graphs]
        return Written(key, kind, detached, inputs, [arrays[i] for i in counted])

    def read(self, term_of: Callable[[int], Term], batch: Collection[int] = ()) -> Reading:
        """`term_of` gives the `constant` of the input at a place that is not in the batch."""
        read = tuple(place for place in batch if place in self._used)
        fixed = sorted((self._used | set(self.counted)) - set(batch))
        terms = {place: term_of(place) for place in fixed}
        key = read, *terms.values()
        if key not in self._latest:
            self._latest.clear()
            self._latest[key] = self._read(terms, read)
        return self._latest[key]

    def _read(self, terms: dict[int, Term], batch: tuple[int, ...]) -> Reading:
        digester, parameters = Digester(), digest([terms[i].digest for i in self.counted])
        terms = terms | {place: Term(f"parameter {i}") for i, place in enumerate(self.counted)}
        terms |= {place: Term(f"batch {i}", has_data=True) for i, place in enumerate(batch)}

        def term(item: int | _Held, var: Any) -> Term:
            if isinstance(item, _Held):
                is_read = item.value is not None and var in used
                found = constant(item.value) if is_read else Term("")
            else:
                found = terms.get(item, Term(""))
            # Over batches, an array of integers may just number the rows.
            if is_real(var) or not batch:
                digester.constants.note("", [found])
            is_array = found.number is not None and bool(var.aval.shape)
            return Term(found.digest, found.has_data or is_array)

        outputs: list[Term] = []
        for graph, inputs in zip(self.graphs, self.inputs, strict=True):
            used = graph.used()
            given = list(map(term, inputs, graph.inputs))
            outputs = digester.outputs(graph, [*given, *outputs[: len(graph.inputs) - len(given)]])
        whole = digest(self.kind, [x.digest for x in outputs])
        return Reading(parameters, whole, digester.constants, batch, tuple(digester.callbacks))

    @functools.cached_property
    def _used(self) -> set[int]:
        found: set[Any] = set()
        for graph, inputs in zip(self.graphs, self.inputs, strict=True):
            used = graph.pruned().used()
            pairs = zip(inputs, graph.inputs, strict=False)
            found.update(x for x, var in pairs if isinstance(x, int) and var in used)
        return found

    @functools.cached_property
    def _latest(self) -> dict[Hashable, Reading]:
        """Batch after batch has the same."""
        return {}
