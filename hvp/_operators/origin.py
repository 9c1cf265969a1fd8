"""What a compiled operator keeps of its inputs, in case a checkpoint ever asks about them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from hvp._compiler.frontend.written import Written
from hvp._compiler.plan.linearization import Linearization
from hvp._runtime.checksums import for_later


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Origin:
    stand_ins: list[Any]  # None for an input that is a residual, and so is kept anyway
    shared: tuple[int, ...] = field(metadata={"static": True})
    written: Written = field(metadata={"static": True})

    @staticmethod
    def of(
        linearization: Linearization, inputs: Sequence[Any], axes: Mapping[int, int] | None = None
    ) -> "Origin":
        """`axes` has, by place, the leading axes that an input's checksums shall keep."""
        shared = linearization.shared
        others = [None if place in shared else x for place, x in enumerate(inputs)]
        return Origin(for_later(others, axes), shared, linearization.written)

    def inputs(self, residuals: Sequence[jax.Array]) -> list[Any]:
        found = dict(zip(self.shared, residuals, strict=False))
        return [found.get(*pair) for pair in enumerate(self.stand_ins)]
