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

_PRECISION = [step for step in pipeline.PRODUCT if step.name == "precision"]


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
    is_shared: bool  # whether other batches will use the scales of the trial

    def are_worth_trying(self, batches: int) -> bool:
        least = self.split.context.target.tuned.least_work_in_a_pass
        return self.must_narrow or batches * self.work >= least

    @property
    def must_narrow(self) -> bool:
        return self.is_shared and self.split.context.precision == "fast"

    @functools.cached_property
    def float16(self) -> Float16 | None:
        """Other plans store no float16 residuals, which show whether the scales suit a batch."""
        split = self.split.in_float16() if self.split.context.memory == "keep" else None
        if split is None or split.half is None or split.trial is None:
            return None
        each = pipeline.run(pipeline.ORDER, split.half.each, split.context)
        program = functools.partial(self.program, is_timed=self.is_timed)
        measuring, converting = split.trial_graphs()
        # With every matmul in true float32, it also gives the operator's true products.
        exactly = Context(
            split.context.target, "highest", "keep", is_ordered=split.context.is_ordered
        )
        measure = program(measuring, context=exactly, passes=_PRECISION)
        convert = program(converting)
        multiply = self.program(each, is_timed=self.is_timed or not has_blocks(each))
        scaling = split.trial[1]._replace(is_shared=self.is_shared)
        narrowing = Narrowing(measure, convert, multiply, split.half.shared, scaling)
        varying = [*self.keeping.varying, False, False]
        return Float16(narrowing, split.half.keeping(varying, split.context.target))
