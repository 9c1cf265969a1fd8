"""Seeing whether a backward hook changes a gradient. In 16 bits, no comparison could show that."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from hvp._problems.torch.containers import Tensor
from hvp._problems.torch.loss import Run
from hvp._problems.torch.translation import Untranslatable


@contextlib.contextmanager
def without_effect(run: Run) -> Iterator[None]:
    """It raises `Untranslatable` at the end, if one of the run's hooks has done more than look."""
    # A module's hook is already bound to autograd's graph, and cannot be watched.
    changes = [True for x in run.loan.state.modules if x._backward_hooks]

    def watched(hook: Callable[[Tensor], Any], given: Tensor) -> Any:
        if given is None:
            return hook(given)
        before = given.detach().to_dense().clone()
        result = hook(given)
        after = given if result is None else result
        is_same = after.requires_grad == given.requires_grad and after.to_dense().equal(before)
        changes.append(not is_same)
        return result

    with contextlib.ExitStack() as stack:
        for table in run.tensor_hooks:
            spies = {key: functools.partial(watched, hook) for key, hook in table.items()}
            stack.enter_context(mock.patch.dict(table, spies))
        yield
    if any(changes):
        raise Untranslatable("a backward hook changes its gradient")
