"""Tracing the user's functions once, and differentiating them."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.core import ShapedArray

from hvp._compiler.backend import flatten
from hvp._compiler.frontend import emptiness, returns
from hvp._compiler.frontend.call import Call, shared_copy
from hvp._compiler.frontend.differentiation import Arrays, Differentiation, Mode, multiply
from hvp._compiler.frontend.fresh import resuming, trace_afresh
from hvp._compiler.frontend.obstacles import (
    first_order_obstacle,
    has_unlowerable_tangent,
    second_order_obstacle,
)
from hvp._compiler.frontend.written import Written
from hvp._compiler.ir.calls import inline_calls, is_plain_call
from hvp._compiler.ir.dependence import downstream
from hvp._compiler.ir.graph import Graph, trace, types_of, variables
from hvp._compiler.ir.interpreter import Value, arrays_of, mark
from hvp._compiler.ir.primitives import runs_a_body
from hvp._compiler.options import Curvature, Options
from hvp._compiler.passes.loss import Rewriter
from hvp._compiler.passes.loss.common import Matrices
from hvp._compiler.passes.loss.cudnn import AttentionReplacer
from hvp._compiler.passes.loss.fixed_rounding import with_fixed_rounding
from hvp._compiler.passes.loss.widening import Widener, has_float16, has_narrower, widened_type
from hvp._params.layout import gathered
from hvp._params.trees import TreeDef
from hvp._runtime.types import Function

Finish = Callable[[jax.Array, Arrays, Arrays], Arrays]

MOST_FORWARD_PARAMETERS = 10_000
_LARGEST_BLOCK = {"cpu": 2**24}  # bytes of scores or logits; a GPU needs more to be busy
_BLOCKS_IN_LIMIT = 64
_REFUSALS = (TypeError, ValueError, NotImplementedError)  # how JAX declines to differentiate


@dataclass(frozen=True)
class Product:
    """A graph whose inputs are `data`, the call's arrays, and last the arrays of a vector."""

    graph: Graph
    data: list[Any]
    how: Differentiation
    rewrites: tuple[str, ...]
    holds_large_matrices: bool  # which `saves_memory` would avoid


class Objective:
    """The user's functions as graphs. Nothing after this calls the user's code again."""

    def __init__(self, call: Call, options: Options) -> None:
        curvature, has_aux = options.curvature, options.has_aux
        self.curvature, self.call, self._method = curvature, call, options.method
        self._exact = options.precision is not None
        limit = options.memory_limit or call.target.memory
        block_bytes = min(
            _LARGEST_BLOCK.get(call.target.platform, 2**27), limit // _BLOCKS_IN_LIMIT
        )
        self._matrices = Matrices(options.precision, block_bytes, saves_memory=False)
        self._preparations: dict[Hashable, str] = {}
        self._token: object | None = None
        self._as_written: list[tuple[Graph, list[bool]]] = []  # with the inputs that count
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

        flags = [position in call.counted for position in range(len(call.arrays))]
        self._forward, output_types = self._prepare(forward, run_forward, call.types, flags)
        self._criterion = None
        if others:
            ((criterion_name, criterion),) = others
            count = len(call.arrays)

            def run_criterion(*arrays: jax.Array) -> Arrays:
                outputs = output_trees[0].unflatten(arrays[count:])
                args = call.rebuild(arrays[:count])[1:]
                return [returns.scalar(criterion(outputs, *args), criterion_name)]

            flags = [False] * count + [True] * len(output_types)
            types = [*call.types, *output_types]
            self._criterion, _ = self._prepare(criterion, run_criterion, types, flags)
        emptiness.refuse_by_graph((self._criterion or self._forward)[0], [*call.functions][-1])

    @functools.cached_property
    def graphs(self) -> tuple[tuple[Graph, Arrays], tuple[Graph, Arrays]]:
        """The forward pass and the criterion, which take their data and then the call's arrays."""
        assert self._criterion is not None
        return with_fixed_rounding(*self._forward), with_fixed_rounding(*self._criterion)

    def written(self, key: Hashable, data: Sequence[Any]) -> Written:
        """For programs that take `data`, and then the call's arrays."""
        traced = [x for x in (self._forward, self._criterion) if x is not None]
        count = len(self.call.arrays)
        return Written.of(key, self.curvature.value, traced, data, count, self.call.counted)

    def _prepare(
        self,
        users: Function,
        function: Callable[..., Arrays],
        types: Sequence[ShapedArray],
        flags: Sequence[bool],
    ) -> tuple[tuple[Graph, Arrays], list[ShapedArray]]:
        """A function's flat graph and data, and the types that it returns as it was written."""
        with self._precision():
            replacer = AttentionReplacer()
            graph, data, token = trace_afresh(function, types, users)
            self._token = self._token or token
            written = graph, [False] * len(data) + list(flags)
            graph, data = flatten(graph, data, replacer)
            if replacer.replaced:  # what was replaced is no obstacle
                written = graph, [False] * len(data) + list(flags)
            self._as_written.append(written)
            # A custom_vjp's backward rule may index these, which NumPy cannot do with a tracer.
            placed = list(map(shared_copy, data))
            self._preparations |= replacer.replaced
            output_types = types_of(graph.outputs)
            # Tangents would leave the range of float16, so it is widened at any precision.
            if not (has_narrower(graph) if self._exact else has_float16(graph)):
                return (graph, placed), output_types

            def run_wide(*arrays: jax.Array) -> Arrays:
                return arrays_of(Widener().run(graph, [*map(Value, placed), *mark(arrays, flags)]))

            self._preparations["widened"] = "16-bit values widened to float32"
            return trace(run_wide, [widened_type(kind) for kind in types]), output_types

    def product(
        self,
        vector_types: Sequence[ShapedArray],
        to_leaves: Callable[[Arrays], Arrays],
        finish: Finish,
        *,
        separated: bool,
        keeps_checkpoints: bool,
        saves_memory: bool = False,
    ) -> Product:
        """Trace `finish(value, gradient, product)` for the vector with the leaves `to_leaves`."""

        def attempt(how: Differentiation) -> Product:
            rewriter = Rewriter(
                self.call.target,
                self._preparations,
                keeps_checkpoints=keeps_checkpoints,
                is_kept=separated and how.may_linearize,
                matrices=self._matrices._replace(saves_memory=saves_memory),
            )
            count = len(self.call.arrays)

            def run(*arrays: jax.Array) -> Arrays:
                v = to_leaves(list(arrays[count:]))
                return finish(*self._multiply(how, rewriter, arrays[:count], v))

            with self.differentiating():
                graph, data = trace(run, [*self.call.types, *vector_types])
            return Product(graph, data, how, rewriter.applied, rewriter.holds_large_matrices)

        if separated and self._is_straight():
            # Without loops, jvp gives linearize's equations sooner.
            with contextlib.suppress(Exception):  # it comes again below
                product = attempt(Differentiation(Mode.FORWARD, separated=False))
                if _has_tangents_apart(product.graph, len(vector_types)):
                    return product
        failures: list[Exception] = []
        for how in self._ways(separated):
            try:
                product = attempt(how)
            except Exception as error:  # noqa: BLE001 (a derivative rule can raise anything)
                failures.append(error)
                continue
            if not has_unlowerable_tangent(product.graph):
                return product
        obstacle = self._obstacle()
        if failures and not obstacle and not isinstance(failures[0], _REFUSALS):
            raise failures[0]
        fallback = f"JAX cannot differentiate the loss twice: {next(iter(failures), '')}"
        raise TypeError(obstacle or fallback) from next(iter(failures), None)

    def _is_straight(self) -> bool:
        """Whether this is a Hessian by autodiff, of a loss with no loop, branch or custom_vjp."""
        nested = filter(runs_a_body, self._forward[0].walk())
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
        for graph, flags in self._as_written:
            if culprit := first_order_obstacle(graph.pruned(), flags):
                return (
                    f"The loss has no gradient in reverse mode, because of {culprit}. Give a loop "
                    "a fixed length with lax.scan, or the operation a custom_jvp. For at most "
                    f"{MOST_FORWARD_PARAMETERS:,} parameters, method='finite_difference' takes the "
                    "gradient in forward mode, where there is one."
                )
        for graph, flags in self._as_written:
            if culprit := second_order_obstacle(graph.pruned(), flags):
                return (
                    f"The loss has a gradient but no second derivative, because of {culprit}. Give "
                    "that operation a custom_jvp, or pass method='finite_difference' to hvp or "
                    "Hessian, which is less accurate."
                )
        return None

    def _multiply(
        self, how: Differentiation, rewriter: Rewriter, arrays: Sequence[jax.Array], v: Arrays
    ) -> tuple[jax.Array, Arrays, Arrays]:
        counted = self.call.counted

        def run(traced: tuple[Graph, Arrays], inputs: list[Value]) -> Arrays:
            flags = [False] * len(traced[1]) + [value.marked for value in inputs]
            return rewriter.rewrite(traced[0], mark(as_inputs(traced, arrays_of(inputs)), flags))

        def forward(point: Arrays) -> Arrays:
            inputs = [Value(array) for array in arrays]
            for position, leaf in zip(counted, point, strict=True):
                inputs[position] = Value(leaf, marked=True)
            return run(self._forward, inputs)

        def criterion(outputs: Arrays) -> Arrays:
            if self._criterion is None:
                return outputs
            return run(self._criterion, [*map(Value, arrays), *(Value(x, True) for x in outputs)])

        given = as_inputs(self._forward, arrays)[len(self._forward[1]) :]
        point = [given[position] for position in counted]
        v = [tangent.astype(leaf.dtype) for tangent, leaf in zip(v, point, strict=True)]
        return multiply(self.curvature, how, forward, criterion, point, v)

    @contextlib.contextmanager
    def differentiating(self) -> Iterator[None]:
        """The context in which to trace derivatives of the graphs."""
        with self._precision(), resuming(self._token):
            yield

    def _precision(self) -> contextlib.AbstractContextManager[object]:
        # This reaches matmuls inside equations that the interpreter does not enter.
        return jax.default_matmul_precision("highest") if self._exact else contextlib.nullcontext()


def _has_tangents_apart(graph: Graph, count: int) -> bool:
    """Whether what needs the vector, its last `count` inputs, hides no work that does not."""
    flat = inline_calls(graph, is_plain_call)
    tangents = downstream(flat, flat.inputs[-count:])
    nested = filter(runs_a_body, flat.equations)
    others = [*flat.outputs[:-count], *(var for step in nested for var in step.invars)]
    return tangents.isdisjoint(variables(others)) and not has_unlowerable_tangent(graph)


def as_inputs(traced: tuple[Graph, Arrays], arrays: Sequence[jax.Array]) -> Arrays:
    """A graph's data, then the arrays in the dtypes that it takes, which may have been widened."""
    graph, data = traced
    pairs = zip([*data, *arrays], graph.inputs, strict=True)
    return [x if x.dtype == var.aval.dtype else x.astype(var.aval.dtype) for x, var in pairs]
