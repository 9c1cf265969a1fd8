"""Running a 16-bit loss in float32, wherever PyTorch's own derivatives are the result.

In bfloat16, the products of a pretrained language model can be off by tens of percent.
"""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from hvp._problems.torch.binding import signature_of
from hvp._problems.torch.containers import is_plain, tensors_of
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
        self._kinds: set[int] = set()  # of the batches that have run as written
        self._are_hidden = self._is_narrow = False

    def use(self, batch: Sequence[Any], differentiate: Callable[[Loss], _Result]) -> _Result:
        """`differentiate` must run the loss on this batch."""
        written = self._written
        if self.loss is not written:
            with contextlib.suppress(Exception):  # This batch may meet other 16-bit tensors.
                if self._serves(batch):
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
        del run
        # Only a second run closes over what the first one has put in a cache.
        written.remember(written.record(batch).closed_over)
        self._kinds.add(_kind_of(batch))
        found, cause = self._in_float32(batch, differentiate, reference, are_hidden=True)
        if not found and not _notices_stand_ins(written, batch):
            found, cause = self._in_float32(batch, differentiate, reference, are_hidden=False)
        if not found:
            self.loss, found = written, [differentiate(written)]
        self._is_narrow = cause is not None
        if cause:
            warnings.warn(
                f"PyTorch differentiates the loss in 16 bits, because {cause}. For a pretrained "
                "model, the results can be off by tens of percent.",
                RuntimeWarning,
                stacklevel=caller_level(),
            )
        return found[0]

    def _in_float32(
        self,
        batch: Sequence[Any],
        differentiate: Callable[[Loss], _Result],
        reference: Reference,
        are_hidden: bool,
    ) -> tuple[list[_Result], str | None]:
        """The result if there is one, and the cause of any 16 bits that are left."""
        self.loss, self._are_hidden = self._written, are_hidden  # This frees the last stand-ins.
        try:
            self.loss = self._written.with_stand_ins(are_hidden=are_hidden)
            is_same, is_narrow = _compare(self.loss.record(batch), reference)
            if not is_same:
                return [], "in float32 it is another function"
            return [differentiate(self.loss)], "it casts to them itself" if is_narrow else None
        except Exception as error:  # noqa: BLE001 (a loss may refuse float32 in any way)
            return [], f"in float32 it raised {type(error).__name__}"

    def _serves(self, batch: Sequence[Any]) -> bool:
        """Whether what was found on the other batches holds for this one."""
        if (kind := _kind_of(batch)) in self._kinds:
            return True
        self._kinds.add(kind)
        self._written.run(batch)  # so that the caller's caches are filled in their own dtypes
        if not self._are_hidden and _notices_stand_ins(self._written, batch):
            return False
        return self._is_narrow or not self.loss.record(batch).is_narrow


def _kind_of(batch: Sequence[Any]) -> int:
    return hash((signature_of(batch), *(x.shape for x in tensors_of(batch) if is_plain(x))))


def _notices_stand_ins(loss: Loss, batch: Sequence[Any]) -> bool:
    """Whether the loss asks which object a parameter is, as it does by using one as a key.

    The terms that it would then lose can be zero with their gradient, so no value shows them.
    """

    def steps(own: Loss) -> list[str]:
        return [recording.description() for recording in own.record(batch).watchers]

    try:
        return steps(loss.with_stand_ins(widens=False)) != steps(loss)
    except Exception:  # noqa: BLE001 (a loss may miss its parameter in any way)
        return True


def _compare(wide: Run, reference: Reference) -> tuple[bool, bool]:
    """Whether only rounding sets it apart, and whether it still has 16 bits.

    Code that reads `finfo`, or writes to the result of `.float()`, can mean something else now.
    """
    value, *gradient = value_and_gradient(wide)
    values = Comparison([value], reference.values, BFLOAT16_NOISE)
    leaves = Comparison(gradient, reference.sums.totals(), 2 * BFLOAT16_NOISE)
    del gradient
    return reference.fault_in(leaves, values, is_rounded=False) is None, wide.is_narrow
