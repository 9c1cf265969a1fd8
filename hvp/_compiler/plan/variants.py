"""The ways to cut a product into stages, each traced when it is first asked for."""

import functools
from dataclasses import dataclass, replace

from hvp._compiler import pipeline
from hvp._compiler.frontend.differentiation import Mode
from hvp._compiler.frontend.objective import Ends, Objective
from hvp._compiler.ir.graph import Graph
from hvp._compiler.options import MemoryPlan, Precision
from hvp._compiler.passes.context import Context
from hvp._compiler.passes.loss.widening import has_narrower
from hvp._compiler.passes.stage.scales import Scaling
from hvp._compiler.plan.stages import Stages, cut
from hvp._compiler.regions.parts import has_blocks
from hvp._runtime.noise import FLOAT16_NOISE, TF32_NOISE, rounding_noise


@dataclass(frozen=True)
class Split:
    """A product in its stages. Nothing holds them to an order yet."""

    graph: Graph
    mode: Mode
    context: Context
    noise: float
    has_exact: bool  # whether its products are not true float32, but the same loss could give such
    stages: Stages  # in float32
    from_snapshot: Graph | None  # the product, where the residuals cannot give an exact one
    half: Stages | None = None  # `stages.each` in float16, which is cut again
    trial: tuple[Graph, Scaling] | None = None

    @property
    def is_half(self) -> bool:
        return self.half is not None

    @property
    def last(self) -> Stages:
        """The stages whose `each` gives the products."""
        return self.half or self.stages

    def in_float16(self) -> "Split | None":
        """None if it has no matmul to narrow."""
        context, stages = self.context, self.stages
        if (graph := pipeline.run(pipeline.FLOAT16, stages.each, context)) is stages.each:
            return None
        snapshot = [graph.inputs[position] for position in stages.snapshot]
        half = cut(graph, context, snapshot, owns_inputs=True)
        noise = max(self.noise, FLOAT16_NOISE)
        return replace(self, noise=noise, half=half, trial=context.findings.trial)

    def trial_graphs(self) -> tuple[Graph, ...]:
        """What measures for float16, and what converts to it."""
        if self.half is None or self.trial is None:
            return ()
        convert = self.half.once.between(self.half.once.inputs, self.half.residuals)
        return pipeline.run(pipeline.ORDER, self.trial[0], self.context), convert


class Variants:
    def __init__(self, objective: Objective, precision: Precision, is_one_batch: bool) -> None:
        self._objective, self._is_one_batch = objective, is_one_batch
        # One batch is linearized only once, so float16 is all that "auto" can add for it.
        self._precision = "fast" if is_one_batch and precision == "auto" else precision
        self._traced, self._with_loops = functools.cache(self._trace), functools.cache(self._loops)
        self.get = functools.cache(self._split)
        self.has_blocks = False  # in any variant so far

    def _trace(self, memory: MemoryPlan, saves_memory: bool) -> tuple[Graph, Mode, Context]:
        if memory == "lean":  # It differs from "keep" only after this, unless blocks were rolled.
            found = self._traced("keep", saves_memory)
            if not found[2].findings.stacks_weights:
                return found
        context = self._objective.context(
            precision=self._precision,
            memory=memory,
            saves_memory=saves_memory,
            is_short_of_memory=memory != "keep",
        )
        return *self._objective.product(Ends.of(self._objective.call.space), context), context

    def _loops(self, memory: MemoryPlan, saves_memory: bool, share: float) -> tuple[Graph, Context]:
        graph, _, context = self._traced(memory, saves_memory)
        findings = context.findings.copy()
        context = replace(context, memory=memory, recomputed_share=share, findings=findings)
        return pipeline.run(pipeline.LOOPS, graph, context), context

    def _split(
        self, memory: MemoryPlan, is_half: bool, saves_memory: bool, share: float = 0.0
    ) -> Split | None:
        """None if the loss does not allow it. It always allows a plain "recompute"."""
        is_kept = memory != "recompute"
        if saves_memory and not self._traced(memory, False)[2].findings.holds_large_matrices:
            return None
        graph, mode, context = self._traced(memory, saves_memory)
        if graph.has_mutable_state and (is_half or is_kept):
            return None
        if share and not context.findings.called_blocks:
            return None
        graph, context = self._with_loops(memory, saves_memory, share)
        self.has_blocks |= has_blocks(graph)
        noise = max(context.findings.noise, rounding_noise(self._objective.call.space.dtype))
        is_noisy = noise > rounding_noise("float32")
        has_exact = is_noisy and self._precision != "highest" and self._is_wide(graph, noise)
        is_coarse = has_exact and is_kept and self._precision is None
        alone = _product_alone(graph) if is_half or is_coarse else None
        snapshot = alone.inputs[: -len(graph.vector)] if alone else ()
        stages = cut(graph, context, snapshot, owns_inputs=not self._is_one_batch)
        split = Split(graph, mode, context, noise, has_exact or is_half, stages, alone)
        return split.in_float16() if is_half else split

    def _is_wide(self, graph: Graph, noise: float) -> bool:
        """Whether no tangent is in 16 bits. With a precision set, only weights and data stay so."""
        return (self._precision is not None and noise <= TF32_NOISE) or not has_narrower(graph)


def _product_alone(graph: Graph) -> Graph:
    """It takes only the inputs that it reads."""
    used = graph.between(graph.inputs, graph.product).used().union(graph.vector)
    return graph.between([var for var in graph.inputs if var in used], {"product": graph.product})
