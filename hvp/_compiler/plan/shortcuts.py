"""The float16 programs for batches that share their scales. They are traced on first use."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from hvp._compiler import pipeline
from hvp._compiler.backend import Program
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

    def are_worth_trying(self, batches: int) -> bool:
        least = self.split.context.target.tuned.least_work_in_a_pass
        return self.must_narrow or batches * self.work >= least

    @property
    def must_narrow(self) -> bool:
        return self.split.context.precision == "fast"

    @functools.cached_property
    def float16(self) -> Float16 | None:
        """Other plans store no float16 residuals, which show whether the scales suit a batch."""
        split = self.split.in_float16() if self.split.context.memory == "keep" else None
        if split is None or split.half is None or split.trial is None:
            return None
        each = pipeline.run(pipeline.ORDER, split.half.each, split.context)
        measure, convert = (self.program(x, is_timed=self.is_timed) for x in split.trial_graphs())
        multiply = self.program(each, is_timed=self.is_timed or not has_blocks(each))
        scaling = split.trial[1]._replace(is_shared=True)
        narrowing = Narrowing(measure, convert, multiply, split.half.shared, scaling)
        varying = [*self.keeping.varying, False, False]
        return Float16(narrowing, split.half.keeping(varying, split.context.target))
