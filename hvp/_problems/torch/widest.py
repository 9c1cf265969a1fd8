"""Running a 16-bit loss in float32, wherever PyTorch's own derivatives are the result.

In bfloat16, the products of a pretrained language model can be off by tens of percent.
"""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from hvp._problems.torch.double_backward import value_and_gradient
from hvp._problems.torch.loss import Loss, Run, Weighted
from hvp._problems.torch.rounding import Comparison, Reference
from hvp._runtime.frames import caller_level
from hvp._runtime.noise import BFLOAT16_NOISE

_Result = TypeVar("_Result")


class Widest:
    """Its `loss` is the widened one from the first use on, if that is needed and is the same."""

    def __init__(self, loss: Loss, may_widen: bool = True) -> None:
        self.loss = self._written = loss
        self._may_widen = may_widen

    def use(self, batch: Sequence[Any], differentiate: Callable[[Loss], _Result]) -> _Result:
        """`differentiate` must run the loss on this batch."""
        written = self._written
        if self.loss is not written:
            with contextlib.suppress(Exception):  # This batch may meet other 16-bit tensors.
                return differentiate(self.loss)
        elif not self._may_widen:
            return differentiate(written)
        self.loss, self._may_widen = written, False
        run = written.record(batch)
        if not run.is_narrow:
            with written.offering(batch, run):
                del run
                return differentiate(written)
        passes = [Weighted(batch, 1.0)]
        reference = Reference(written, lambda: passes, {}, value_and_gradient, is_mean=False)
        reference.add(run, 1.0)
        written.remember(run.closed_over)
        del run
        try:
            self.loss = written.widened()
            is_same, is_narrow = _compare(self.loss.record(batch), reference)
            found = [differentiate(self.loss)] if is_same else []
            cause = "it casts to them itself" if is_same else "in float32 it is another function"
        except Exception as error:  # noqa: BLE001 (a loss may refuse float32 in any way)
            found, cause = [], f"in float32 it raised {type(error).__name__}"
        if not found:  # Outside the handler, the error no longer holds the run's memory.
            self.loss, is_narrow = written, True
            found = [differentiate(written)]
        if is_narrow:
            warnings.warn(
                f"PyTorch differentiates the loss in 16 bits, because {cause}. For a pretrained "
                "model, the results can be off by tens of percent.",
                RuntimeWarning,
                stacklevel=caller_level(),
            )
        return found[0]


def _compare(wide: Run, reference: Reference) -> tuple[bool, bool]:
    """Whether only rounding sets it apart, and whether it still has 16 bits.

    Code that reads `finfo`, or writes to the result of `.float()`, can mean something else now.
    """
    value, *gradient = value_and_gradient(wide)
    values = Comparison([value], reference.values, BFLOAT16_NOISE)
    leaves = Comparison(gradient, reference.sums.totals(), 2 * BFLOAT16_NOISE)
    del gradient
    return reference.fault_in(leaves, values, is_rounded=False) is None, wide.is_narrow
