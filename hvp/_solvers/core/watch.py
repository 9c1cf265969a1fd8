"""What makes a run stop now and then at the host: a progress bar, or checkpoints."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar, cast

from hvp._operators.base import Operator
from hvp._operators.interface import spans_processes
from hvp._results.archive import FilePath
from hvp._results.checkpoints import Checkpoint
from hvp._results.progress import Bar, wants_bar
from hvp._runtime import processes
from hvp._solvers.core import arguments
from hvp._solvers.core.solver import Solver

_SECONDS_BETWEEN_STOPS = 0.25

S = TypeVar("S", bound=Solver)


class Watch(NamedTuple):
    bar: Bar | None = None
    checkpoint: Checkpoint | None = None

    def saved_options(self) -> dict[str, Any]:
        return self.checkpoint.peek().get("options", {}) if self.checkpoint else {}

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Meanwhile the folder is this run's alone, and the bar shows the passes over batches."""
        with contextlib.ExitStack() as stack:
            if self.bar is not None:
                stack.callback(self.bar.close)
                self.bar.follow_passes()
            if self.checkpoint is not None:
                stack.enter_context(self.checkpoint.claimed())
            yield


def sized_as_before(solver: S, saved: dict[str, Any], *sizes: str) -> S:
    """A resumed run keeps the sizes that free memory set, which another release or device, or
    another `memory_limit`, would set differently. `saved` is from `Watch.saved_options`.
    """
    if saved.get("the method") != solver.name:
        return solver
    return cast(S, dataclasses.replace(cast(Any, solver), **{name: saved[name] for name in sizes}))


def read_watch(
    A: Operator,
    label: str,
    total: int | None,
    progress: bool | None,
    checkpoint: FilePath | None,
    every: int | None,
) -> Watch:
    """From a caller's `progress`, `checkpoint` and `checkpoint_every`."""
    is_global = spans_processes(A)
    has_bar = wants_bar(progress) and (processes.is_first() or not is_global)
    if every is not None:
        every = arguments.count(every, "checkpoint_every")
        if checkpoint is None:
            raise ValueError("checkpoint_every needs checkpoint, the folder to write to.")
    folder = None if checkpoint is None else Checkpoint(checkpoint, every, is_global)
    if bar := Bar(label, total, at_once=progress is True) if has_bar else None:
        bar.follow_passes()
    return Watch(bar, folder)


class Stride:
    """How many products to run between two stops, so that they come a few times a second."""

    def __init__(self, is_global: bool) -> None:
        self._is_global, self._products, self._began = is_global, 1, -math.inf
        self._was_exact = False

    def next(self, is_exact: bool) -> int:
        began, self._began = self._began, time.monotonic()
        pace = min(_SECONDS_BETWEEN_STOPS / max(self._began - began, 1e-6), 16)
        products = min(max(1, int(self._products * pace)), arguments.MOST_PRODUCTS)
        if is_exact != self._was_exact:  # the last stretch ended early, and had another speed
            products, self._was_exact = 1, is_exact
        self._products = processes.exchange(products)[0] if self._is_global else products
        return self._products
