"""The graphs of one product that the planner chooses between."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax

from hvp._compiler.frontend.call import Call
from hvp._compiler.frontend.differentiation import Mode
from hvp._compiler.frontend.objective import Objective
from hvp._compiler.ir.graph import Graph
from hvp._compiler.ir.loops import close
from hvp._compiler.options import Options, Precision
from hvp._compiler.passes import residuals
from hvp._compiler.passes.loss.common import describe_failure
from hvp._compiler.passes.loss.widening import has_narrower
from hvp._compiler.passes.product.channels_last import with_channels_last
from hvp._compiler.passes.product.derived_sums import derive_sums
from hvp._compiler.passes.product.factors import collect_factors
from hvp._compiler.passes.product.precision import set_precision
from hvp._compiler.passes.product.recurrences import hoist_matmuls
from hvp._compiler.passes.product.stacks import has_scans, lengths_to_unroll, restack
from hvp._compiler.passes.stage.float16 import Narrowed, narrow
from hvp._compiler.plan.narrowing import narrow_in_loops
from hvp._compiler.plan.report import MemoryPlan
from hvp._compiler.plan.stages import Stages, cut, has_mutable_state
from hvp._runtime.noise import FLOAT16_NOISE, rounding_noise
from hvp._runtime.types import Array


@dataclass(frozen=True)
class Variant:
    """A product's flat graph, with its precision set."""

    graph: Graph
    data: Sequence[Array]
    noise: float
    mode: Mode
    rewrites: tuple[str, ...]
    holds_large_matrices: bool

    def rewritten(self, graph: Graph, *descriptions: str) -> "Variant":
        return replace(self, graph=graph, rewrites=(*self.rewrites, *descriptions))


@dataclass(frozen=True)
class Split:
    """A variant in its stages. Nothing holds them to an order yet."""

    variant: Variant
    memory: MemoryPlan
    stages: Stages  # in float32
    again: Graph | None  # the product from a snapshot, where the residuals cannot give a true one
    narrowed: Narrowed | None = None
    half: Stages | None = None  # of `narrowed.half`

    @property
    def is_half(self) -> bool:
        return self.half is not None

    @property
    def last(self) -> Stages:
        """The stages whose `each` gives the products."""
        return self.half or self.stages


class Variants:
    """Each is traced when it is first asked for."""

    def __init__(self, call: Call, options: Options, precision: Precision) -> None:
        self._call, self._precision = call, precision
        self._is_streamed = options.batching.is_streamed
        self._vector_count = len(call.space.piece_shapes)
        self._objective = Objective(call, options)
        self.written = self._objective.written
        self._traced, self._kept = functools.cache(self._trace), functools.cache(self._keep)
        self.get = functools.cache(self._split)

    def _split(self, memory: MemoryPlan, is_half: bool, saves_memory: bool) -> Split | None:
        """None if the loss does not allow it. It always allows a plain "recompute"."""
        is_kept = memory != "recompute"
        if saves_memory and not self._traced(is_kept, False).holds_large_matrices:
            return None
        variant = self._traced(is_kept, saves_memory)
        if has_mutable_state(variant.graph) and (is_half or memory != "recompute"):
            return None
        if is_kept:
            variant = self._kept(memory if has_scans(variant.graph) else "keep", saves_memory)
        is_coarse = self._precision is None and memory != "recompute" and self.has_twin(variant)
        again = self._from_inputs(variant.graph) if is_half or is_coarse else None
        snapshot = again.inputs[: -self._vector_count] if again else ()
        stages = cut(
            variant.graph,
            self._vector_count,
            memory,
            self._call.target,
            snapshot,
            with_value=self._is_streamed,
        )
        split = Split(variant, memory, stages, again)
        return self._narrowed(split) if is_half else split

    def has_twin(self, variant: Variant) -> bool:
        """Whether its products are not true float32, but the same loss could give such."""
        is_noisy = variant.noise > rounding_noise("float32")
        return is_noisy and self._precision != "highest" and not has_narrower(variant.graph)

    def _from_inputs(self, graph: Graph) -> Graph:
        """The product alone, from only the inputs that it reads."""
        count = self._vector_count
        used = graph.between(graph.inputs, graph.outputs[-count:]).used()
        inputs = [*(var for var in graph.inputs[:-count] if var in used), *graph.inputs[-count:]]
        return graph.between(inputs, graph.outputs[-count:])

    def _trace(self, is_kept: bool, saves_memory: bool) -> Variant:
        space = self._call.space

        def finish(
            value: jax.Array, gradient: list[jax.Array], product: list[jax.Array]
        ) -> list[jax.Array]:
            return [value, *space.from_leaves(gradient), *space.from_leaves(product)]

        product = self._objective.product(
            space.types,
            lambda pieces: space.to_leaves(tuple(pieces)),
            finish,
            separated=is_kept,
            keeps_checkpoints=not is_kept,
            saves_memory=saves_memory,
        )
        graph, data, noise = set_precision(
            product.graph, product.data, self._vector_count, self._precision, self._call.target
        )
        noise = max(noise, rounding_noise(space.dtype))
        variant = Variant(
            graph, data, noise, product.how.mode, product.rewrites, product.holds_large_matrices
        )
        if is_kept and self._call.target.platform == "gpu":
            reorder = _step(with_channels_last, "activations kept with channels last")
            variant = _attempt("the order of channels", variant, reorder)
            derive = functools.partial(derive_sums, vector_count=self._vector_count)
            variant = _attempt("sums", variant, _step(derive, "column sums derived from others"))
        if is_kept and self._precision == "fast":
            collect = functools.partial(collect_factors, vector_count=self._vector_count)
            variant = _attempt("factors", variant, _step(collect, "elementwise factors collected"))
        return variant

    def _keep(self, memory: MemoryPlan, saves_memory: bool) -> Variant:
        variant = self._traced(True, saves_memory)
        if memory == "keep":  # a large matmul holds its result for all steps at once
            hoist = _step(hoist_matmuls, "matmuls moved out of recurrences")
            variant = _attempt("recurrence", variant, hoist)
        if has_scans(variant.graph):
            variant = _attempt("scan", variant, functools.partial(self._restacked, memory))
        return variant

    def _opened(self, graph: Graph, memory: MemoryPlan) -> Graph:
        fastest = functools.partial(residuals.fastest, target=self._call.target)
        return restack(
            graph, self._vector_count, fastest if memory == "keep" else residuals.leanest
        )

    def _restacked(self, memory: MemoryPlan, variant: Variant) -> Variant:
        opened = self._opened(variant.graph, memory)
        may_unroll = memory == "keep" and self._call.target.platform == "gpu"
        lengths = lengths_to_unroll(opened) if may_unroll else []
        descriptions = (f"scans of {length} large steps unrolled" for length in lengths)
        return variant.rewritten(close(opened, lengths), *descriptions)

    def _narrowed(self, split: Split) -> Split | None:
        variant, memory, product = split.variant, split.memory, split.stages.each
        count, restack = self._vector_count, functools.partial(self._opened, memory=memory)
        try:
            narrowed = narrow_in_loops(product, count, memory, restack)
        except Exception as error:  # noqa: BLE001 (the loops are right in float32)
            failure = describe_failure("float16 in a scan", error)
            variant, narrowed = variant.rewritten(variant.graph, failure), narrow(product, count)
        if narrowed is None:
            return None
        snapshot = [narrowed.half.inputs[position] for position in split.stages.snapshot]
        half = cut(
            narrowed.half,
            count,
            memory,
            self._call.target,
            snapshot,
            with_value=self._is_streamed,
            owns_inputs=True,
        )
        variant = replace(variant, noise=max(variant.noise, FLOAT16_NOISE))
        return replace(split, variant=variant, narrowed=narrowed, half=half)


def _step(change: Callable[[Graph], Graph], description: str) -> Callable[[Variant], Variant]:
    """`change` returns the very same graph if it does not apply."""

    def improve(variant: Variant) -> Variant:
        graph = change(variant.graph)
        return variant if graph is variant.graph else variant.rewritten(graph, description)

    return improve


def _attempt(subject: str, variant: Variant, improve: Callable[[Variant], Variant]) -> Variant:
    try:
        return improve(variant)
    except Exception as error:  # noqa: BLE001 (the graph is right as JAX wrote it)
        return variant.rewritten(variant.graph, describe_failure(subject, error))
