"""Putting random generators back, so that a measurement takes no numbers from the training."""

import contextlib
import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from hvp._runtime.reach import instances_behind

_KINDS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


@contextlib.contextmanager
def generators_kept(holders: Iterable[Any]) -> Iterator[Callable[[], bool]]:
    """Python's and NumPy's global ones, and any that these objects hold.

    What it gives says whether one has moved, other than PyTorch's, whose draws a recording sees.
    """
    held = instances_behind(holders, _KINDS, (nn.Module, torch.Tensor, np.ndarray))
    stateful = [x for x in held if not isinstance(x, random.SystemRandom)]
    before = {x: _state_of(x) for x in (random, np.random, *stateful)}

    def have_moved() -> bool:
        pairs = ((x, was) for x, was in before.items() if not isinstance(x, torch.Generator))
        return any(pickle.dumps(_state_of(x)) != pickle.dumps(was) for x, was in pairs)

    try:
        yield have_moved
    finally:
        for generator, state in before.items():
            _restore(generator, state)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return (getattr(generator, "getstate", None) or generator.get_state)()


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (getattr(generator, "setstate", None) or generator.set_state)(state)
