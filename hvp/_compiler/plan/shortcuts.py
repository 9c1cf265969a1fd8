"""The float16 programs that may stand in for those of "mixed". They are traced on first use."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from hvp._compiler import pipeline
from hvp._compiler.backend import Program
from hvp._compiler.passes.context import Context
from hvp._compiler.plan.stages import Keeping
from hvp._compiler.plan.trial import Narrowing
from hvp._compiler.plan.variants import Split
from hvp._compiler.regions.parts import has_blocks


class Float16(NamedTuple):
    narrowing: Narrowing
    keeping: Keeping


@dataclass(frozen=True, eq=False)
class Shortcuts:
    split: Split
    keeping: Keeping  # in float32
    work: int  # the multiplications in one batch's loss
    program: Callable[..., Program]
    is_timed: bool
    batches: float | None  # about how many will share the scales, or None for one by itself
    has_room: bool  # for a trial, and for residuals in both precisions

    @property
    def is_shared(self) -> bool:
        return self.batches is not None

    @property
    def are_foreseen(self) -> bool:
        """Whether their programs may as well compile beside the others."""
        return self.batches is not None and self.are_worth_trying(self.batches)

    def are_worth_trying(self, batches: float) -> bool:
        least = self.split.context.target.tuned.least_work_in_a_pass
        return self.must_narrow or batches * self.work >= least

    @property
    def must_narrow(self) -> bool:
        return self.is_shared and self.split.context.precision == "fast"

    @functools.cached_property
    def float16(self) -> Float16 | None:
        """Other plans store no float16 residuals, which show whether the scales suit a batch."""
        is_kept = self.has_room and self.split.context.memory == "keep"
        split = self.split.in_float16() if is_kept else None
        if split is None or split.half is None or split.trial is None:
            return None
        each = pipeline.run(pipeline.ORDER, split.half.each, split.context)
        program = functools.partial(self.program, is_timed=self.is_timed)
        measuring, converting = split.trial_graphs()
        # With every matmul in true float32, it also gives the operator's true products.
        exactly = Context(
            split.context.target, "highest", "keep", is_ordered=split.context.is_ordered
        )
        measure = program(measuring, context=exactly, passes=pipeline.PRECISION)
        convert = program(converting)
        multiply = self.program(each, is_timed=self.is_timed or not has_blocks(each))
        scaling = split.trial[1]._replace(is_shared=self.is_shared)
        narrowing = Narrowing(measure, convert, multiply, split.half.shared, scaling)
        varying = [*self.keeping.varying, False, False]
        return Float16(narrowing, split.half.keeping(varying, split.context.target))
