"""Running a 16-bit loss in float32, wherever PyTorch's own derivatives are the result.

In bfloat16, the products of a pretrained language model can be off by tens of percent.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from hvp._problems.torch.loss import Loss
from hvp._problems.torch.state import may_change_dtypes
from hvp._runtime.frames import caller_level

_Result = TypeVar("_Result")


class Widest:
    """Its `loss` is the widened one from the first use on, if that is needed and runs."""

    def __init__(self, loss: Loss, may_widen: bool = True) -> None:
        self.loss, self._is_settled = loss, not may_widen

    def use(self, batch: Sequence[Any], differentiate: Callable[[Loss], _Result]) -> _Result:
        """`differentiate` must run the loss on this batch, and make every graph that it needs."""
        if self._is_settled:
            with self.loss.in_place():
                return differentiate(self.loss)
        self._is_settled, written = True, self.loss
        run = written.record(batch)
        if not run.is_narrow:
            with written.offering(batch, run):
                del run
                return differentiate(written)
        written.remember([x.tensor for recording in run.watchers for x in recording.closed_over])
        del run
        try:
            self.loss = written.widened()
            is_narrow = self.loss.record(batch).is_narrow
            found = self.use(batch, differentiate)
        except RuntimeError as error:  # as when dtypes no longer match, or memory runs out
            cause = f"in float32 it raised {type(error).__name__}"
        else:
            if is_narrow:
                own = "it casts to them itself"
                _warn(own if may_change_dtypes() else "torch.distributed fixes its dtypes")
            return found
        # Outside the handler, the error no longer holds the run's memory.
        self.loss = written
        found = differentiate(written)
        _warn(cause)
        return found


def _warn(cause: str) -> None:
    warnings.warn(
        f"PyTorch differentiates the loss in 16 bits, because {cause}. For a pretrained model, the "
        "results can be off by tens of percent.",
        RuntimeWarning,
        stacklevel=caller_level(),
    )
