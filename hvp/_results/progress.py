"""The progress bar of a long run."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from hvp._runtime.notice import is_watched

_OF_THE_RUN = "{l_bar}{bar}| {unit} [{elapsed}, {remaining} left]"
_OF_ONE_PASS = "{desc}: {unit} [{elapsed}, {remaining} left in this pass]"

_followers = threading.local()  # Solvers may run side by side, each with a bar of its own.


def wants_bar(progress: Any) -> bool:
    if progress is None:
        return is_watched()
    if not isinstance(progress, bool):
        raise TypeError(f"progress must be True, False or None, but is {progress!r}.")
    return progress


class Bar:
    """Counts on standard error. Unless asked for, it shows only during a long run.

    From the first batch of a pass that it follows, it counts passes and batches instead.
    """

    def __init__(
        self, label: str, total: int | None, *, at_once: bool, unit: str = "products"
    ) -> None:
        self.total, self._unit = total, f" {unit}"
        self._options = {"desc": label, "delay": 0 if at_once else 1.0, "leave": at_once}
        self._bar: Any = None
        self._follows = self._counts_batches = False
        self._products = self._passes = self._last_pass = 0
        self._place = ""  # the pass and the batch, in words

    def follow_passes(self) -> None:
        """Show this thread's passes, until the bar is closed or nothing else holds it."""
        self._follows, _followers.bar = True, weakref.ref(self)

    def expect_passes(self, more: int) -> None:
        self._last_pass = self._passes + more

    def show(self, products: int) -> None:
        self._products = products
        if self._follows:  # A solver may go on after it has closed its bar.
            self.follow_passes()
        if not self._counts_batches:
            self._draw(products, total=self.total, unit=self._unit)
        elif self._bar is not None:
            self._bar.unit = self._standing

    def begin_pass(self, batches: int) -> Callable[[int], None]:
        """Gives a function to call with the number of batches that are done."""
        before, self._passes = self._passes, self._passes + 1
        has_end = self._passes <= self._last_pass
        passes = f"pass {self._passes}" + f"/{self._last_pass}" * has_end
        total = batches * max(self._passes, self._last_pass)
        layout = _OF_THE_RUN if has_end else _OF_ONE_PASS

        def show_batches(done: int) -> None:
            if not self._counts_batches:
                self._erase()
            done = min(done, batches)  # A loader that shuffles may leave out other batches.
            self._counts_batches, self._place = True, f"{passes}, batch {done}/{batches}"
            self._draw(before * batches + done, total=total, unit=self._standing, bar_format=layout)

        return show_batches

    @property
    def _standing(self) -> str:
        return f"{self._place}, {self._products}{self._unit}"

    def _draw(self, count: int, **looks: Any) -> None:
        # Made after the first results, so that compilation stays out of the rate.
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(initial=count, **looks, **self._options)
        vars(self._bar).update(looks)
        self._bar.update(count - self._bar.n)

    def _erase(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar, self._counts_batches = None, False

    def close(self) -> None:
        self._erase()
        if _follower() is self:
            del _followers.bar


def begin_pass(batches: int) -> Callable[[int], None] | None:
    """`Bar.begin_pass` of the bar that follows this thread's passes, if there is one."""
    bar = _follower()
    return None if bar is None else bar.begin_pass(batches)


def _follower() -> Bar | None:
    return _followers.bar() if hasattr(_followers, "bar") else None
