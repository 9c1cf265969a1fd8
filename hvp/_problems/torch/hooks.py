"""Seeing whether a backward hook changes a gradient. In 16 bits, no comparison could show that."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from hvp._problems.torch.containers import Tensor
from hvp._problems.torch.loss import Run
from hvp._problems.torch.rounding import Reference
from hvp._problems.torch.translation import Untranslatable


def add_watched(reference: Reference, run: Run, weight: float) -> None:
    """Adds a run to a reference, and raises if in 16 bits a hook does more than look."""
    # Only a recorded run knows its arithmetic, and the first one is always recorded.
    is_narrow = run.is_narrow or reference.is_narrow
    with _without_effect(run) if is_narrow else contextlib.nullcontext():
        reference.add(run, weight)


@contextlib.contextmanager
def _without_effect(run: Run) -> Iterator[None]:
    # A module's older kind of hook is already bound to autograd's graph, and cannot be watched.
    changes = [not x._is_full_backward_hook for x in run.loan.state.modules if x._backward_hooks]

    def watched(hook: Callable[[Tensor], Any], given: Tensor) -> Any:
        if given is None:
            return hook(given)
        before = given.detach().to_dense().clone()
        result = hook(given)
        after = given if result is None else result
        is_same = after.requires_grad == given.requires_grad and after.to_dense().equal(before)
        changes.append(not is_same)
        return result

    hooks = [(table, key, hook) for table in run.tensor_hooks for key, hook in table.items()]
    for table, key, hook in hooks:
        table[key] = functools.partial(watched, hook)
    try:
        yield
    finally:
        for table, key, hook in hooks:
            if key in table:  # or else it has removed itself
                table[key] = hook
    if any(changes):
        raise Untranslatable("a backward hook may change its gradient")
