"""A graph as a callable that shares its executable with every graph of the same structure."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Sharding

from hvp._compiler import pipeline
from hvp._compiler.config import Target
from hvp._compiler.executables import Executable, Queue, Settings, executable_of, queue_of
from hvp._compiler.ir.graph import Equation, Graph, Name, trace, types_of
from hvp._compiler.ir.interpreter import Interpreter, bind_some
from hvp._compiler.ir.primitives import callbacks_in
from hvp._compiler.ir.structure import content_of
from hvp._compiler.passes.context import Context
from hvp._compiler.regions.parts import has_blocks
from hvp._runtime import residency
from hvp._runtime.devices import to_device
from hvp._runtime.scheduler import Job
from hvp._runtime.types import Array, PyTree


class Program:
    """Programs compare equal when their graphs have the same structure."""

    def __init__(
        self,
        graph: Graph,
        context: Context | None = None,
        passes: Sequence[pipeline.Pass] = (),
        *,
        overlaps_kernels: bool = False,
        is_timed: bool = True,
    ) -> None:
        """It takes the graph's closure, and then its arguments.

        Without `is_timed`, which is only for a GPU, XLA takes its first choice of kernels.
        """
        self.graph, self.callbacks = graph.detached(), callbacks_in(graph)
        self._executable: Executable | Queue
        context = context or Context(Target.of())
        self._context, self._settings = context, (settings := Settings(overlaps_kernels, is_timed))
        self._whole: Callable[[], Graph] = partial(pipeline.run, passes, self.graph, context)
        if has_blocks(graph):
            self._executable = queue_of(self.graph, context, passes, settings)
        else:
            self.graph = graph = self._whole()
            self._whole = lambda: graph
            self._executable = executable_of(self.graph, context, settings)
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

    def only(self, *names: Name, passes: Sequence[pipeline.Pass] = ()) -> "Program":
        """The program for some of the results."""
        graph, (overlaps, is_timed, _) = self._whole(), self._settings
        outputs = {name: graph.outputs_named(name) for name in names}
        graph = graph.between(graph.inputs, outputs, effects=graph.has_mutable_state)
        return Program(graph, self._context, passes, overlaps_kernels=overlaps, is_timed=is_timed)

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
        return self._executable(*arrays)

    def add_to(self, totals: Sequence[jax.Array], *arrays: jax.Array) -> list[jax.Array]:
        """The totals plus the results, outside any trace. It uses up the totals."""
        residency.refuse_callbacks(self.callbacks)
        return self._executable.add_to(totals, *arrays)

    def lower(self, *arrays: jax.Array | jax.ShapeDtypeStruct) -> jax.stages.Lowered:
        return self._executable.run.lower(*arrays)

    def jobs(self, first: Sequence[jax.Array], place: Sharding | None) -> list[Job]:
        """What to compile for a call with these `first` arguments, and the others at `place`."""
        return self._executable.jobs(first, place)

    def _call_with_own_rules(self, *arrays: jax.Array) -> list[jax.Array]:
        # The shared executable may stem from a graph with other derivative rules, so a caller
        # who differentiates this call gets the rules of this very graph.
        shared = jax.custom_jvp(self._executable.__call__)

        def rule(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> PyTree:
            moving = [
                position
                for position, tangent in enumerate(tangents)
                if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
            ]

            def own(*changed: jax.Array) -> list[jax.Array]:
                replaced = dict(zip(moving, changed, strict=True))
                return Interpreter()(self._whole(), [replaced.get(*p) for p in enumerate(primals)])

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
