"""Tracing the user's functions once, and differentiating them."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray

from hvp._compiler import pipeline
from hvp._compiler.frontend import emptiness, returns
from hvp._compiler.frontend.call import Call, shared_copy
from hvp._compiler.frontend.custom_rules import KeepingRules
from hvp._compiler.frontend.differentiation import Arrays, Differentiation, Mode, multiply
from hvp._compiler.frontend.fresh import resuming, trace_afresh
from hvp._compiler.frontend.obstacles import (
    first_order_obstacle,
    has_unlowerable_tangent,
    refuse_rules_with_closures,
    second_order_obstacle,
)
from hvp._compiler.frontend.written import Written
from hvp._compiler.ir.calls import inline_calls, is_plain_call
from hvp._compiler.ir.dependence import downstream
from hvp._compiler.ir.graph import Graph, Name, trace, types_of, variables
from hvp._compiler.ir.primitives import MATMULS, runs_a_body
from hvp._compiler.options import Curvature, Options
from hvp._compiler.passes.context import Context
from hvp._compiler.passes.loss.cudnn import has_cudnn_attention
from hvp._compiler.passes.loss.row_blocks import has_large_softmax
from hvp._params.layout import gathered
from hvp._params.space import Space
from hvp._params.trees import TreeDef
from hvp._runtime.types import Function
from hvp._runtime.xla import is_top_level

MOST_FORWARD_PARAMETERS = 10_000
_REFUSALS = (TypeError, ValueError, NotImplementedError)  # how JAX declines to differentiate

Results = Mapping[Name, Arrays]


class Ends(NamedTuple):
    """The form in which a product's graph takes its vector, and gives its results."""

    vector_types: Sequence[ShapedArray]
    to_leaves: Callable[[Arrays], Arrays]
    finish: Callable[[jax.Array, Arrays, Arrays], Results]  # of the value, gradient and product

    @staticmethod
    def of(space: Space) -> "Ends":
        """All the results, and the vectors as the library stores them."""

        def finish(value: jax.Array, gradient: Arrays, product: Arrays) -> Results:
            slope, image = (list(space.from_leaves(x)) for x in (gradient, product))
            return {"value": [value], "gradient": slope, "product": image}

        return Ends(space.types, lambda pieces: space.to_leaves(tuple(pieces)), finish)


class Objective:
    """The user's functions as graphs. Nothing after this calls the user's code again."""

    def __init__(self, call: Call, options: Options) -> None:
        curvature, has_aux = options.curvature, options.has_aux
        self.curvature, self.call, self._method = curvature, call, options.method
        target = replace(call.target, memory=options.memory_limit or call.target.memory)
        is_called = is_top_level() or target.config.queues_when_traced
        is_queued = is_called and options.method == "autodiff"
        is_patient = options.precision == "fast" and options.batches_held is None
        self._context = Context(
            target,
            options.precision,
            is_queued=is_queued,
            is_patient=is_patient,
            widens=options.widens,
            weights=call.weights,
            widens_tables=call.is_translated,
        )
        self._token: object | None = None
        self._as_written: list[Graph] = []
        self._graphs: list[Graph] = []  # of the forward pass, and of the criterion if there is one
        (name, forward), *others = call.functions.items()
        output_trees: list[TreeDef] = []

        def run_forward(*arrays: jax.Array) -> Arrays:
            result = returns.drop_aux(forward(*call.rebuild(arrays)), has_aux, name)
            if curvature is Curvature.HESSIAN:
                return [returns.scalar(result, name)]
            if curvature is Curvature.EMPIRICAL_FISHER:
                return [returns.one_loss_an_example(result, name)]
            outputs, treedef = returns.floating_leaves(result, name)
            if curvature is Curvature.JACOBIAN:
                flat = [gathered(x).reshape(-1).astype(call.space.dtype) for x in outputs]
                return [jax.lax.concatenate(flat, 0)]
            output_trees.append(treedef)
            return outputs

        output_types = self._prepare(forward, run_forward, call.types, call.names)
        if others:
            ((criterion_name, criterion),) = others
            count = len(call.arrays)

            def run_criterion(*arrays: jax.Array) -> Arrays:
                outputs = output_trees[0].unflatten(arrays[count:])
                args = call.rebuild(arrays[:count])[1:]
                return [returns.scalar(criterion(outputs, *args), criterion_name)]

            names: list[Name] = ["data" for _ in call.types]
            names += ["parameters" for _ in output_types]
            self._prepare(criterion, run_criterion, [*call.types, *output_types], names)
        emptiness.refuse_by_graph(self._graphs[-1], [*call.functions][-1])

    def context(self, **changes: Any) -> Context:
        """For one more way through the passes, with the notes on the loss so far."""
        return replace(self._context, findings=self._context.findings.copy(), **changes)

    @property
    def multiplications(self) -> int:
        """In the loss itself."""
        return sum(graph.multiplications(MATMULS) for graph in self._graphs)

    @property
    def equations(self) -> int:
        """In the loss itself, apart from those inside loops."""
        return sum(len(graph.equations) for graph in self._graphs)

    def keep_in_one_program(self) -> None:
        """From now on, no blocks are queued."""
        self._context = replace(self._context, is_queued=False)

    @functools.cached_property
    def forward(self) -> Graph:
        """For KFAC. It takes the call's arrays."""
        return pipeline.run(pipeline.AS_WRITTEN, self._graphs[0], self.context())

    @functools.cached_property
    def criterion(self) -> Graph:
        """For KFAC. It takes the call's arrays, and then the outputs of `forward`."""
        return pipeline.run(pipeline.ACCURATE, self._graphs[1], self.context())

    def written(self, key: Hashable, data: Sequence[Any]) -> Written:
        """For programs that take `data`, and then the call's arrays."""
        count = len(self.call.arrays)
        return Written.of(key, self.curvature.value, self._graphs, data, count, self.call.counted)

    def _prepare(
        self,
        users: Function,
        function: Callable[..., Arrays],
        types: Sequence[ShapedArray],
        names: Sequence[Name],
    ) -> list[ShapedArray]:
        """Adds a function's flat graph, and gives the types that it returns as it was written."""
        with self._precision():
            written, token = trace_afresh(function, types, users, names)
            graph = pipeline.run(pipeline.PREPARE, written, self._context)
        self._token = self._token or token
        self._as_written.append(graph if has_cudnn_attention(written) else written)
        # A custom_vjp's backward rule may index these, which NumPy cannot do with a tracer.
        self._graphs.append(replace(graph, closure=tuple(map(shared_copy, graph.closure))))
        return types_of(written.outputs)

    def product(self, ends: Ends, context: Context) -> tuple[Graph, Mode]:
        """Rewrites the loss, differentiates it twice, and runs the product's first passes."""
        saves_memory = context.saves_memory or context.target.config.saves_memory
        # Unlike a product's matmuls, attention needs the caller's precision also in float64.
        on_loss = replace(context, precision=self._context.precision, saves_memory=saves_memory)
        if not saves_memory and any(has_large_softmax(x, context) for x in self._graphs):
            context.findings.holds_large_matrices = True
        with self.differentiating():
            graphs = [pipeline.run(pipeline.LOSS, graph, on_loss) for graph in self._graphs]
        is_separated = context.is_kept or bool(context.findings.called_blocks)
        graph, how = self._differentiated(graphs, ends, is_separated)
        if not how.separated or how.mode not in (Mode.FORWARD, Mode.REVERSE):
            context.findings.called_blocks = frozenset()  # Its loops stay scans.
        pipeline.dump("differentiated", graph, context.target.config)
        graph = pipeline.run(pipeline.PRODUCT, graph, context)
        refuse_rules_with_closures(graph)
        return graph, how.mode

    def _differentiated(
        self, graphs: Sequence[Graph], ends: Ends, separated: bool
    ) -> tuple[Graph, Differentiation]:
        call, count = self.call, len(self.call.arrays)
        names: list[Name] = ["vector" for _ in ends.vector_types]

        def attempt(how: Differentiation) -> Graph:
            def run(*arrays: jax.Array) -> Results:
                v = ends.to_leaves(list(arrays[count:]))
                return ends.finish(*self._multiply(how, graphs, arrays[:count], v))

            with self.differentiating():
                return trace(run, [*call.types, *ends.vector_types], [*call.names, *names])

        if separated and all(map(self._is_straight, (self._graphs[0], graphs[0]))):
            # Without loops, jvp gives linearize's equations sooner. An error comes again below.
            with contextlib.suppress(Exception):
                graph = attempt(how := Differentiation(Mode.FORWARD, separated=False))
                if _has_tangents_apart(graph):
                    return graph, how
        failures: list[Exception] = []
        for how in self._ways(separated):
            try:
                graph = attempt(how)
            except Exception as error:  # noqa: BLE001 (a derivative rule can raise anything)
                failures.append(error)
                continue
            if not has_unlowerable_tangent(graph):
                return graph, how
        obstacle = self._obstacle()
        if failures and not obstacle and not isinstance(failures[0], _REFUSALS):
            raise failures[0]
        fallback = f"JAX cannot differentiate the loss twice: {next(iter(failures), '')}"
        raise TypeError(obstacle or fallback) from next(iter(failures), None)

    def _is_straight(self, loss: Graph) -> bool:
        """Whether this is a Hessian by autodiff, of a loss with no loop, branch or custom_vjp."""
        nested = filter(runs_a_body, loss.walk())
        is_hessian = self.curvature is Curvature.HESSIAN and self._method == "autodiff"
        return is_hessian and all(
            is_plain_call(step) or step.primitive.name == "custom_jvp_call" for step in nested
        )

    def _ways(self, separated: bool) -> Iterator[Differentiation]:
        """The ways to differentiate, best first."""
        if self._method == "autodiff":
            yield Differentiation(Mode.FORWARD, separated)
            yield Differentiation(Mode.REVERSE, separated)
            if separated or self.curvature is not Curvature.HESSIAN:
                yield Differentiation(Mode.FORWARD, separated=False, may_linearize=False)
        else:
            yield Differentiation(Mode.DIFFERENCES, separated)
            if self.call.space.size <= MOST_FORWARD_PARAMETERS:
                yield Differentiation(Mode.FORWARD_DIFFERENCES, separated)

    def _obstacle(self) -> str | None:
        """Why no way works, in terms of the user's own code."""
        for graph in self._as_written:
            if culprit := first_order_obstacle(graph.pruned()):
                return (
                    f"The loss has no gradient in reverse mode, because of {culprit}. Give a loop "
                    "a fixed length with lax.scan, or the operation a custom_jvp. For at most "
                    f"{MOST_FORWARD_PARAMETERS:,} parameters, method='finite_difference' takes the "
                    "gradient in forward mode, where there is one."
                )
        for graph in self._as_written:
            if culprit := second_order_obstacle(graph.pruned()):
                return (
                    f"The loss has a gradient but no second derivative, because of {culprit}. Give "
                    "that operation a custom_jvp, or pass method='finite_difference' to hvp or "
                    "Hessian, which is less accurate."
                )
        return None

    def _multiply(
        self, how: Differentiation, graphs: Sequence[Graph], arrays: Sequence[jax.Array], v: Arrays
    ) -> tuple[jax.Array, Arrays, Arrays]:
        def forward(point: Arrays) -> Arrays:
            moved = dict(zip(self.call.counted, point, strict=True))
            return evaluated(graphs[0], [moved.get(*pair) for pair in enumerate(arrays)])

        def criterion(outputs: Arrays) -> Arrays:
            return evaluated(graphs[1], [*arrays, *outputs]) if graphs[1:] else outputs

        given = as_arguments(graphs[0], arrays)
        point = [given[position] for position in self.call.counted]
        v = [tangent.astype(leaf.dtype) for tangent, leaf in zip(v, point, strict=True)]
        return multiply(self.curvature, how, forward, criterion, point, v)

    @contextlib.contextmanager
    def differentiating(self) -> Iterator[None]:
        """The context in which to trace derivatives of the graphs."""
        with self._precision(), resuming(self._token):
            yield

    def _precision(self) -> contextlib.AbstractContextManager[object]:
        # This reaches matmuls inside equations that the interpreter does not enter.
        is_set = self._context.precision is not None
        return jax.default_matmul_precision("highest") if is_set else contextlib.nullcontext()


def _has_tangents_apart(graph: Graph) -> bool:
    """Whether what needs the vector hides no work that does not."""
    flat = inline_calls(graph, is_plain_call)
    tangents = downstream(flat, flat.vector)
    nested = filter(runs_a_body, flat.equations)
    summary = *flat.outputs_named("value"), *flat.outputs_named("gradient")
    others = [*summary, *(var for step in nested for var in step.invars)]
    return tangents.isdisjoint(variables(others)) and not has_unlowerable_tangent(graph)


def as_arguments(graph: Graph, arrays: Sequence[jax.Array]) -> Arrays:
    """The arrays in the dtypes that a graph takes, which may have been widened."""
    pairs = zip(arrays, graph.arguments, strict=True)
    return [x if x.dtype == var.aval.dtype else x.astype(var.aval.dtype) for x, var in pairs]


def evaluated(graph: Graph, arrays: Sequence[jax.Array]) -> Arrays:
    return KeepingRules()(graph, as_arguments(graph, arrays))
