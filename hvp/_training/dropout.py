"""Turning off what is random in a module that is training, and nothing else.

`model.eval()` would also switch BatchNorm to its running statistics, and drop the terms that a
model adds only in training. The Hessian would then not be that of the loss which is minimized.
"""

import contextlib
import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
from torch import nn

from hvp._problems.protocol import RandomLoss
from hvp._problems.torch.containers import leaves_of
from hvp._runtime.types import PyTree

Built = TypeVar("Built")


class Dropout:
    """It learns which modules draw random numbers from the runs that fail because of them."""

    def __init__(self, params: PyTree) -> None:
        self._roots = [leaf for leaf in leaves_of(params) if isinstance(leaf, nn.Module)]
        self._drawing: set[Any] = set()

    def without(self, build: Callable[[], Built]) -> Built:
        off = self._drawing
        while True:
            with _in_eval_mode(off), python_generators_kept() as have_drawn:
                try:
                    built = build()
                except RandomLoss as error:
                    # A scripted module hides its parts, and a loss may read its model's mode.
                    suspects = error.modules, _parts(error.modules), _parts(self._roots)
                    if not (more := next(filter(None, map(_training, suspects)), set())):
                        raise
                else:
                    # Nothing shows which module drew from NumPy, as SpecAugment does.
                    if not (more := _training(_parts(self._roots)) if have_drawn() else set()):
                        self._drawing = off
                        return built
                    del built
            off = off | more


def _training(modules: Iterable[Any]) -> set[Any]:
    return {module for module in modules if module.training}


def _parts(modules: Iterable[Any]) -> list[Any]:
    """All but the norm layers that would switch to running statistics."""
    return [x for module in modules for x in module.modules() if not hasattr(x, "running_mean")]


@contextlib.contextmanager
def _in_eval_mode(modules: Iterable[Any]) -> Iterator[None]:
    """Unlike `eval`, this leaves the modules' children alone."""
    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        yield


@contextlib.contextmanager
def python_generators_kept() -> Iterator[Callable[[], bool]]:
    """Puts Python's and NumPy's global generators back. What it gives says if they have moved."""

    def states() -> tuple[Any, Any]:
        return random.getstate(), np.random.get_state()  # noqa: NPY002

    before = states()
    try:
        yield lambda: pickle.dumps(states()) != pickle.dumps(before)
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])  # noqa: NPY002
