"""Everything the library retains between calls, so that one call can free it."""

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar, cast

from hvp._runtime.xla import UNTIMED, Jitted

Value = TypeVar("Value")
Function = TypeVar("Function", bound=Callable[..., Any])

_clearers: list[Callable[[], None]] = []


def clear_caches() -> None:
    """Free the traces and compiled programs that the library keeps between calls.

    Call it to get that memory back. Existing operators keep working, and compile again on their
    next use. JAX's own caches are separate: `jax.clear_caches()` empties those.
    """
    for clear in _clearers:
        clear()


def jit(function: Function, **options: Any) -> Function:
    """`jax.jit` for a module-level function, emptied by `clear_caches`."""
    compiled = Jitted(function, **options)
    _clearers.append(compiled.clear_cache)
    return cast(Function, compiled)


def light_jit(function: Function, **options: Any) -> Function:
    """`jit` for a function without products, whose kernels are not worth timing."""
    return jit(function, more_options=UNTIMED, **options)


def memoize(function: Function) -> Function:
    """A bounded `lru_cache` for a module-level function, emptied by `clear_caches`."""
    cached = functools.lru_cache(maxsize=128)(function)
    _clearers.append(cached.cache_clear)
    return cast(Function, cached)


class Recent(Generic[Value]):
    """A thread-safe mapping that keeps its most recently used entries."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[Hashable, tuple[Hashable, Value]] = OrderedDict()
        # Re-entrant, because the garbage collector can call `discard` at any point.
        self._lock = threading.RLock()
        _clearers.append(self._clear)

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            stored, value = self._entries.get(key, (None, None))
            if value is not None:
                # The stored key is found by identity, without comparing a long one again.
                with contextlib.suppress(KeyError):
                    self._entries.move_to_end(stored)
            return value

    def put(self, key: Hashable, value: Value) -> None:
        with self._lock:
            self._entries.pop(key, None)  # so that it moves to the end
            self._entries[key] = key, value
            while len(self._entries) > self._capacity:
                self._entries.popitem(last=False)

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def _clear(self) -> None:
        with self._lock:
            self._entries.clear()
