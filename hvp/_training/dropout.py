"""Turning off what is random in a module that is training, and nothing else.

`model.eval()` would also switch BatchNorm to its running statistics, and drop the terms that a
model adds only in training. The Hessian would then not be that of the loss which is minimized.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hvp._problems.protocol import RandomLoss
from hvp._problems.torch.containers import leaves_of
from hvp._problems.torch.state import modules_behind
from hvp._runtime.types import Function, PyTree
from hvp._training.generators import generators_kept

Built = TypeVar("Built")

_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"
# Each function has the place and the name of the argument that turns it off, and the value for it.
_SWITCHES: dict[Any, tuple[int, str, object]] = {
    **{getattr(functional, name): (2, "training", False) for name in _DROPOUTS.split()},
    functional.rrelu: (3, "training", False),
    torch.dropout: (2, "train", False),
    functional.scaled_dot_product_attention: (4, "dropout_p", 0.0),
}
_MODULES_OWN = frozenset(vars(nn.Module()))


class Dropout:
    """It learns which modules still draw random numbers from the runs that fail because of them."""

    def __init__(self, loss: Function, params: PyTree) -> None:
        self._loss = loss
        self._roots = [leaf for leaf in leaves_of(params) if isinstance(leaf, nn.Module)]
        self._drawing: set[Any] = set()

    def without(self, build: Callable[[], Built], stack: contextlib.ExitStack) -> Built:
        """What is built may run the loss again until `stack` is closed."""
        stack.enter_context(_SwitchedOff())
        roots, off = [*self._roots, *modules_behind([self._loss])], self._drawing
        attributes = (vars(x).items() for root in roots for x in root.modules())
        held = [
            self._loss,
            *(x for own in attributes for name, x in own if name not in _MODULES_OWN),
        ]
        while True:
            with _in_eval_mode(off), generators_kept(held) as have_moved:
                try:
                    built = build()
                except RandomLoss as error:
                    # A scripted module hides its parts, and a loss may read its model's mode.
                    suspects = error.modules, _parts(error.modules), _parts(roots)
                    if not (more := next(filter(None, map(_training, suspects)), set())):
                        raise
                else:
                    # Nothing shows which module drew from NumPy, as SpecAugment does.
                    if not (more := _training(_parts(roots)) if have_moved() else set()):
                        self._drawing = off
                        return built
                    del built
            off = off | more


class _SwitchedOff(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _SWITCHES:
            place, name, value = _SWITCHES[function]
            if len(args) > place:
                args = *args[:place], value, *args[place + 1 :]
            else:
                kwargs = kwargs | {name: value}
        return function(*args, **kwargs)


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
