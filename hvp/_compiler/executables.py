"""What XLA compiles: one program for a graph, or one for each distinct part of a graph with blocks.

Graphs of the same structure share an executable.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax
from jax import lax
from jax.sharding import Sharding

from hvp._compiler import pipeline
from hvp._compiler.ir.graph import Atom, Graph
from hvp._compiler.ir.interpreter import Interpreter
from hvp._compiler.ir.structure import structure_of
from hvp._compiler.passes.context import Context
from hvp._compiler.regions.parts import parts_of
from hvp._runtime.caches import Recent, light_jit
from hvp._runtime.devices import devices_of, tied_sharding
from hvp._runtime.scheduler import Job, compile_ahead
from hvp._runtime.xla import UNTIMED_ON_A_GPU, WITHOUT_LOOPS, Jitted, is_top_level

_Shared = TypeVar("_Shared")

_living: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_recent: Recent[Any] = Recent(64)
_lock = threading.Lock()


class Settings(NamedTuple):
    overlaps_kernels: bool
    is_timed: bool
    consumed: tuple[int, ...] = ()  # the places of the arguments whose memory it may take


class Executable:
    def __init__(self, graph: Graph, settings: Settings) -> None:
        def program(*arrays: jax.Array) -> list[jax.Array]:
            return Interpreter()(graph, arrays)

        options = {} if graph.contains("scan", "while") else dict(WITHOUT_LOOPS)
        options |= {} if settings.is_timed else UNTIMED_ON_A_GPU
        self.graph = graph
        self.run = Jitted(
            program, settings.overlaps_kernels, options, donate_argnums=settings.consumed
        )

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        return self.run(*arrays)

    def add_to(self, totals: Sequence[jax.Array], *arrays: jax.Array) -> list[jax.Array]:
        return _added(list(totals), self(*arrays))

    def jobs(self, first: Sequence[jax.Array], place: Sharding | None) -> list[Job]:
        others = (type_of(var, place) for var in self.graph.inputs[len(first) :])
        return [Job(self.run, [*first, *others])]


class _Step(NamedTuple):
    """The numbers are places in a table of values, which starts with the arguments."""

    executable: Executable
    operands: tuple[int, ...]
    results: tuple[int, ...]
    freed: tuple[int, ...]


class Queue:
    """Executables that the host calls in turn. Under a trace they all join the caller's program."""

    def __init__(self, steps: Sequence[_Step], outputs: Sequence[int], is_ordered: bool) -> None:
        self._steps, self._outputs, self._is_ordered = steps, outputs, is_ordered
        self._compiled_for: set[Sharding | None] = set()
        self.run = Jitted(self.__call__)

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        *_, known = self._states(arrays)
        return [known[i] for i in self._outputs]

    def add_to(self, totals: Sequence[jax.Array], *arrays: jax.Array) -> list[jax.Array]:
        """Adds each output in place as soon as it is there, so that they are never all held."""
        sums, places = list(totals), {i: place for place, i in enumerate(self._outputs)}
        last = {i: n for n, x in enumerate(self._steps) for i in (*x.operands, *x.results)}
        for number, known in enumerate(self._states(arrays)):
            if ready := [i for i in self._outputs if last[i] == number]:
                found = _added([sums[places[i]] for i in ready], [known.pop(i) for i in ready])
                for i, total in zip(ready, found, strict=True):
                    sums[places[i]] = total
        return sums

    def _states(self, arrays: Sequence[jax.Array]) -> Iterator[dict[int, jax.Array]]:
        """The table of values after each step."""
        is_traced = not is_top_level()
        place = None if is_traced else tied_sharding(arrays)
        if not is_traced and place not in self._compiled_for:
            compile_ahead(self.jobs((), place), on_a_gpu=devices_of(arrays)[0].platform == "gpu")
        known = dict(enumerate(_tied(arrays, place)))
        latest: Sequence[int] = [len(arrays) - 1]  # A vector comes last.
        for executable, operands, results, freed in self._steps:
            given = [known[i] for i in operands]
            if is_traced and self._is_ordered:
                # Or XLA would keep what a block computes again, and run the blocks in any order.
                earlier = {i: known[i] for i in latest if i in known}
                given, earlier = lax.optimization_barrier((given, earlier))
                known.update(earlier)
            found = executable(*given)
            known.update(
                zip(latest := results, found if given else _tied(found, place), strict=True)
            )
            del given, found
            for i in freed:
                del known[i]
            yield known

    def jobs(self, first: Sequence[jax.Array], place: Sharding | None) -> list[Job]:
        """The longest come first. The caller must compile them."""
        self._compiled_for.add(place)
        distinct = dict.fromkeys(step.executable for step in self._steps)
        ordered = sorted(distinct, key=lambda executable: -len(executable.graph.equations))
        return [job for executable in ordered for job in executable.jobs((), place)]


def executable_of(graph: Graph, context: Context, settings: Settings) -> Executable:
    graph = pipeline.run(pipeline.BACKEND, graph, context)
    return _shared((structure_of(graph), settings), lambda: Executable(graph, settings))


def queue_of(
    graph: Graph, context: Context, passes: Sequence[pipeline.Pass], settings: Settings
) -> Queue:
    @functools.cache
    def compiled(part: Graph, consumed: tuple[int, ...]) -> Executable:
        part = pipeline.run([*passes, *pipeline.ORDER], part, replace(context, memory="keep"))
        # Timed programs compile one at a time, and only convolutions differ in scratch space.
        has_choices = part.contains("conv_general_dilated")
        is_timed = (settings.is_timed and has_choices) or context.target.device.platform != "gpu"
        return executable_of(part, context, Settings(False, is_timed, consumed))

    def places(atoms: Sequence[Atom]) -> tuple[int, ...]:
        return tuple(numbers.setdefault(atom, len(numbers)) for atom in atoms)

    numbers, (parts, outputs) = {var: i for i, var in enumerate(graph.inputs)}, parts_of(graph)
    steps = tuple(
        _Step(compiled(x.graph, x.consumed), *map(places, (x.operands, x.results, x.freed)))
        for x in parts
    )
    key = steps, places(outputs), context.is_ordered
    return _shared((*key, len(graph.inputs)), lambda: Queue(*key))


@functools.partial(light_jit, donate_argnums=0)
def _added(totals: list[jax.Array], terms: list[jax.Array]) -> list[jax.Array]:
    return [total + term for total, term in zip(totals, terms, strict=True)]


def _shared(key: Hashable, make: Callable[[], _Shared]) -> _Shared:
    with _lock:
        found = _living.setdefault(key, make())
    _recent.put(found, found)
    return found


def _tied(arrays: Sequence[jax.Array], place: Sharding | None) -> Sequence[jax.Array]:
    """JAX compiles a program again for an argument that is not tied to its device as before."""
    if place is None:
        return arrays
    return [x if x.committed else jax.device_put(x, place) for x in arrays]


def type_of(var: Atom, place: Sharding | None) -> jax.ShapeDtypeStruct:
    kind = var.aval
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=place, weak_type=kind.weak_type)
