"""Mending two faults of PyTorch's kernels for a CPU.

A softmax adds up a row term by term, and loses the small terms. Over 50,000 classes that can put a
gradient 4e-4 off, and a product 1e-2. `sum` itself is accurate, so it can find the error.

The 16-bit matmuls of a backward pass can take 70 times as long as those in float32.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

from hvp._problems.torch.containers import NARROW, Tensor, is_plain
from hvp._problems.torch.recording import Watcher

_SOFTMAXES = {
    functional.cross_entropy, functional.log_softmax, torch.log_softmax, torch.Tensor.log_softmax,
    functional.softmax, torch.softmax, torch.Tensor.softmax,
}  # fmt: skip
_MATMULS = {getattr(torch.ops.aten, name).default for name in ("mm", "bmm", "addmm", "baddbmm")}


class Mending(Watcher):
    """It changes results in place, unseen by autograd and by a recording."""

    fewest_classes = 2048

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # A backward pass leaves function modes on, and they would slow every call from here.
        with torch._C.DisableTorchFunction():
            if function in _MATMULS and all(is_plain(x) and has_slow_matmuls(x) for x in args):
                with _disable_current_modes():
                    result = function(*(x.float() for x in args), **(kwargs or {})).to(args[0])
            else:
                result = function(*args, **(kwargs or {}))
            self.change(function, args, result)
        return result

    def change(self, function: Any, args: Any, result: Any) -> None:
        name = function.overloadpacket.__name__
        if name in ("_softmax", "_log_softmax") and self.applies(result, axis := args[1]):
            with _disable_current_modes():  # Probabilities add up to 1.
                if name == "_softmax":
                    result.div_(result.sum(axis, keepdim=True))
                else:
                    result.sub_(result.logsumexp(axis, keepdim=True))
        elif name.endswith("softmax_backward_data") and self.applies(result, axis := args[2]):
            with _disable_current_modes():  # The slopes of logits add up to 0.
                probabilities = args[1].exp() if name.startswith("_log") else args[1]
                result.addcmul_(probabilities, result.sum(axis, keepdim=True), value=-1)

    @classmethod
    def applies(cls, x: Tensor, axis: int) -> bool:
        is_usual = x.dtype == torch.float32 and is_plain(x) and x.ndim > 0
        return is_usual and x.shape[axis] >= cls.fewest_classes


def has_slow_matmuls(x: Tensor) -> bool:
    return x.dtype in NARROW and bool(x.is_cpu)


def needs_mending(function: Any, args: Sequence[Any]) -> bool:
    """Whether this call of a public function may hold such a softmax."""
    if function not in _SOFTMAXES or not (args and torch.is_tensor(args[0]) and args[0].is_cpu):
        return False
    return any(Mending.applies(args[0], axis) for axis in range(1, args[0].ndim))


def mending(is_needed: bool) -> contextlib.AbstractContextManager[object]:
    """A second `Mending` would undo what a subclass adds to the results."""
    if is_needed and not any(isinstance(x, Mending) for x in _get_current_dispatch_mode_stack()):
        return Mending()
    return contextlib.nullcontext()
