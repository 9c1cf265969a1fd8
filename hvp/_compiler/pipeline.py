"""The compiler's passes in their order, and their one runner."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hvp._compiler.config import Config
from hvp._compiler.ir.graph import Graph
from hvp._compiler.ir.inspection import lines_of, verify
from hvp._compiler.passes.context import Context
from hvp._compiler.passes.loss import (
    activations,
    alignment,
    attention,
    channel_scale,
    convolution,
    cudnn,
    edges,
    equal_blocks,
    experts,
    few_modes,
    fixed_rounding,
    inlining,
    linear_scans,
    pooling,
    row_blocks,
    softmax,
    squares,
    variance,
    widening,
)
from hvp._compiler.passes.loss.substitution import Patterns
from hvp._compiler.passes.product import (
    block_calls,
    channels_last,
    derived_sums,
    factors,
    flat_stacks,
    precision,
    recurrences,
    split_precision,
    stacks,
    transposes,
)
from hvp._compiler.passes.stage import between_blocks, column_sums, depthwise, float16, order


class Pass(NamedTuple):
    name: str
    change: Callable[[Graph, Context], Graph]  # It returns the same graph if it finds no work.
    when: Callable[[Context], bool] = lambda context: True
    is_required: bool = False  # A product could be wrong without it, so its failure is an error.


# It comes early, so that all that counts matmuls or maps over examples meets only plain ones.
_EXPERTS = Pass("experts", experts.tile_experts)

# These make the trace of the user's function flat, and fit to be differentiated twice.
PREPARE = (
    Pass("flatten", inlining.flatten, is_required=True),
    Pass("cudnn", cudnn.write_out, is_required=True),
    Pass("widening", widening.widen_loss, is_required=True),
    _EXPERTS,
)

# Neighbouring patterns are matched in one go, because each would hide the others' spellings.
_MERGE = Pass("merge", inlining.merge, is_required=True)
_ACCURACY = (
    Pass("softmax", Patterns(softmax.RULES)),
    Pass("activations", Patterns(activations.RULES)),
    Pass("variance", Patterns(variance.RULES)),
    Pass("squares", Patterns(squares.RULES)),
)
_ROUNDING = Pass("fixed-rounding", fixed_rounding.fix_rounding, is_required=True)
LOSS = (
    Pass("checkpoints", inlining.inline_checkpoints, lambda c: c.is_kept),
    # It comes before merging, which unites the blocks' masks.
    Pass("equal-blocks", equal_blocks.roll),
    _MERGE,
    Pass("attention", Patterns(attention.RULES)),
    Pass("row-blocks", row_blocks.compute_in_blocks, lambda c: c.saves_memory),
    *_ACCURACY,
    # A moved scale needs the kernel's gradient, which a product by itself never computes.
    Pass("channel-scale", Patterns(channel_scale.RULES), lambda c: c.is_kept),
    Pass("edges", Patterns(edges.RULES)),
    Pass("linear-scans", Patterns(linear_scans.RULES)),
    Pass("few-modes", few_modes.transform_by_matmuls),
    _ROUNDING,  # It would hide an attention's scores from the patterns.
    Pass("alignment", alignment.align_matmuls, lambda c: c.is_gpu),
    Pass("convolution", convolution.reshape_convolutions),  # Its patches are aligned already.
    Pass("pooling", pooling.pool_by_winners),
)
# KFAC must find a model's layers as they were written. Its criterion and influence need accuracy.
AS_WRITTEN = (_MERGE, _ROUNDING)
ACCURATE = (_MERGE, _EXPERTS, *_ACCURACY, _ROUNDING)

# The loss is now differentiated twice.
PRECISION = (Pass("precision", precision.set_precision, is_required=True),)
PRODUCT = (
    Pass("transposes", transposes.fold_transposes),
    *PRECISION,
    Pass("channels-last", channels_last.with_channels_last, lambda c: c.is_kept and c.is_gpu),
    Pass("derived-sums", derived_sums.derive_sums, lambda c: c.is_kept and c.is_gpu),
    Pass("factors", factors.collect_factors, lambda c: c.is_kept and c.may_narrow),
)
LOOPS = (
    Pass("block-calls", block_calls.call_each_block, lambda c: bool(c.findings.called_blocks)),
    # A large matmul holds its result for all steps at once.
    Pass("recurrences", recurrences.hoist_matmuls, lambda c: c.memory in ("keep", None)),
    Pass("stacks", stacks.stack_the_least, lambda c: c.is_kept or (c.is_gpu and not c.memory)),
    Pass("flat-stacks", flat_stacks.move_at_once, lambda c: c.findings.stacks_weights),
)

# The planner now cuts the product into stages: what runs once, and what runs for each vector.
SPLIT = (Pass("split-precision", split_precision.split_matmuls),)
FLOAT16 = (Pass("float16", float16.narrow),)
ORDER = (
    Pass("between-blocks", between_blocks.hand_over_the_least),
    Pass("order", order.hold_to_order),
)
BACKEND = (
    Pass("column-sums", column_sums.set_apart, lambda c: c.is_gpu),
    Pass("depthwise", depthwise.write_as_sums, lambda c: c.is_gpu),
)

_ALL = PREPARE + LOSS + PRODUCT + LOOPS + SPLIT + FLOAT16 + ORDER + BACKEND
OPTIONAL = tuple(step.name for step in _ALL if not step.is_required)

_dumps = itertools.count()


def run(passes: Sequence[Pass], graph: Graph, context: Context) -> Graph:
    """The graph after the passes that apply. One that fails leaves a note, and changes nothing."""
    config = context.target.config
    off = _switched_off(config)
    for step in _joined([x for x in passes if x.name not in off and x.when(context)]):
        before, began = graph, time.perf_counter()
        with contextlib.nullcontext() if step.is_required else context.optional(step.name):
            graph = step.change(before, context)
        if graph is not before:
            dump(step.name, graph, config, f"It took {time.perf_counter() - began:.3f} s.")
            if config.is_strict:
                verify(graph, before, step.name)
    return graph


def dump(name: str, graph: Graph, config: Config, remark: str = "") -> None:
    if config.dump is not None:
        config.dump.mkdir(parents=True, exist_ok=True)
        lines = [f"# {name}: {len(graph.equations)} equations. {remark}", *lines_of(graph), ""]
        (config.dump / f"{next(_dumps):04}-{name}.txt").write_text("\n".join(lines), "utf-8")


def _switched_off(config: Config) -> frozenset[str]:
    if unknown := config.off - {"none", *OPTIONAL}:
        raise ValueError(
            f"HVP_PASSES names {', '.join(sorted(unknown))}, but the passes that can be turned off "
            f"are {', '.join(OPTIONAL)}."
        )
    return frozenset(OPTIONAL) if "none" in config.off else config.off


def _joined(passes: Sequence[Pass]) -> Iterator[Pass]:
    for are_patterns, group in itertools.groupby(passes, lambda x: isinstance(x.change, Patterns)):
        if not are_patterns:
            yield from group
            continue
        names, changes, *_ = zip(*group, strict=True)
        yield Pass("+".join(names), Patterns([rule for x in changes for rule in x.rules]))
