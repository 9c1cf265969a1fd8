"""A graph as a callable that shares its executable with every graph of the same structure."""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp

from hvp._compiler import pipeline
from hvp._compiler.config import Target
from hvp._compiler.ir.graph import Equation, Graph, trace, types_of
from hvp._compiler.ir.interpreter import Interpreter, bind_some
from hvp._compiler.ir.primitives import callbacks_in
from hvp._compiler.ir.structure import content_of, structure_of
from hvp._compiler.passes.context import Context
from hvp._runtime import residency
from hvp._runtime.caches import Recent
from hvp._runtime.devices import to_device
from hvp._runtime.types import Array, PyTree
from hvp._runtime.xla import UNTIMED_ON_A_GPU, WITHOUT_LOOPS, Jitted


class _Executable:
    def __init__(self, graph: Graph, overlaps: bool, is_timed: bool) -> None:
        def program(*arrays: jax.Array) -> list[jax.Array]:
            return Interpreter()(graph, arrays)

        has_loops = graph.contains("scan", "while")
        options = ({} if has_loops else WITHOUT_LOOPS) | ({} if is_timed else UNTIMED_ON_A_GPU)
        self.run = Jitted(program, overlaps, options)


_living: weakref.WeakValueDictionary[Hashable, _Executable] = weakref.WeakValueDictionary()
_recent: Recent[_Executable] = Recent(64)
_lock = threading.Lock()


class Program:
    """Programs compare equal when their graphs have the same structure."""

    def __init__(
        self,
        graph: Graph,
        context: Context | None = None,
        *,
        overlaps_kernels: bool = False,
        is_timed: bool = True,
    ) -> None:
        """It takes the graph's closure, and then its arguments.

        Without `is_timed`, which is only for a GPU, XLA takes its first choice of kernels.
        """
        self.graph, self.callbacks, self.is_timed = graph.detached(), callbacks_in(graph), is_timed
        graph = pipeline.run(pipeline.BACKEND, self.graph, context or Context(Target.of()))
        settings = overlaps_kernels, is_timed
        key = structure_of(graph), settings
        with _lock:
            self._executable = _living.setdefault(key, _Executable(graph, *settings))
        _recent.put(self._executable, self._executable)
        # A `jit` that takes a program as static keeps its rules, and the data that they hold.
        calls = (step for step in graph.walk() if step.primitive.name == "custom_jvp_call")
        self._rule_data = [content_of(x) for call in calls for x in _closed_over_by_rule(call)]

    @staticmethod
    def trace(
        function: Callable[..., Sequence[jax.Array]],
        inputs: Sequence[jax.core.ShapedArray | jax.ShapeDtypeStruct],
    ) -> tuple["Program", list[jax.Array]]:
        """Trace a function of arrays. The program takes the returned data, then the inputs."""
        graph = Interpreter().traced(trace(function, inputs))
        return Program(graph), [to_device(item) for item in graph.closure]

    def __hash__(self) -> int:
        return id(self._executable)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Program)
            and other._executable is self._executable
            and other._rule_data == self._rule_data
        )

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        residency.refuse_callbacks(self.callbacks)
        if self.graph.has_custom_rules and any(isinstance(a, jax.core.Tracer) for a in arrays):
            return self._call_with_own_rules(*arrays)
        return self._executable.run(*arrays)

    def lower(self, *arrays: jax.Array | jax.ShapeDtypeStruct) -> jax.stages.Lowered:
        return self._executable.run.lower(*arrays)

    def _call_with_own_rules(self, *arrays: jax.Array) -> list[jax.Array]:
        # The shared executable may stem from a graph with other derivative rules, so a caller
        # who differentiates this call gets the rules of this very graph.
        shared = jax.custom_jvp(self._executable.run.__call__)

        def rule(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> PyTree:
            moving = [
                position
                for position, tangent in enumerate(tangents)
                if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
            ]

            def own(*changed: jax.Array) -> list[jax.Array]:
                replaced = dict(zip(moving, changed, strict=True))
                return Interpreter()(self.graph, [replaced.get(*p) for p in enumerate(primals)])

            return jax.jvp(own, [primals[i] for i in moving], [tangents[i] for i in moving])

        shared.defjvp(rule, symbolic_zeros=True)
        return shared(*arrays)


def _closed_over_by_rule(equation: Equation) -> Sequence[Array]:
    """The data that a custom_jvp's rule reads, which shows only when the rule is traced."""
    skipped = equation.params["num_consts"]

    def tangents(*arrays: jax.Array) -> list[jax.Array]:
        moving = {
            i: x
            for i, x in enumerate(arrays)
            if i >= skipped and jnp.issubdtype(x.dtype, jnp.floating)
        }
        return jax.jvp(bind_some(equation, arrays), (moving,), (moving,))[1]

    try:
        return Interpreter().traced(trace(tangents, types_of(equation.invars))).closure
    except Exception:  # noqa: BLE001 (a rule can raise anything)
        return []  # as for a rule that refuses a tangent in some operand
