"""Clocks and meters, and what a measuring function takes and gives."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")

Reading = dict[str, Any]
Readings = Iterator[Reading]


def reading(quantity: str, value: float | str | None, **details: Any) -> Reading:
    """A quantity's name ends in its unit. None stands for one that this device cannot give."""
    return {"quantity": quantity, "value": value, **details}


@dataclass(frozen=True)
class Run:
    """A measurement leaves the GPU alone until it has called one of the two functions."""

    tiny: bool
    take_gpu: Callable[[], None] = lambda: None  # returns once no other process uses it
    share_gpu: Callable[[], None] = lambda: None  # returns once no other process is timing


def finished(result: T) -> T:
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return jax.block_until_ready(result)


class Clock:
    """Adds up the time of a job's stages, without what happens between them."""

    def __init__(self) -> None:
        self.seconds = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start

    def run(self, stage: Callable[..., T], *args: Any, **options: Any) -> T:
        with self.running():
            return finished(stage(*args, **options))


def timed(stage: Callable[..., T], *args: Any, **options: Any) -> tuple[T, float]:
    """The result, and the seconds that it took."""
    clock = Clock()
    return clock.run(stage, *args, **options), clock.seconds


def milliseconds(function: Callable[[], Any]) -> float:
    """The warm time of one call: the median of five loops of about 0.1 s."""

    def loop(calls: int) -> Any:
        for _ in range(calls):
            result = function()
        return result

    def seconds_each(calls: int) -> float:
        return timed(loop, calls)[1] / calls

    seconds_each(1)
    once = seconds_each(1)
    calls = max(1, min(500, int(0.1 / once)))
    return 1e3 * statistics.median(seconds_each(calls) for _ in range(5 if once < 0.5 else 1))


def peak_gib() -> float | None:
    """The high-water mark of JAX's allocator in this process, compilation included."""
    statistics = jax.devices()[0].memory_stats()
    return statistics["peak_bytes_in_use"] / 2**30 if statistics else None


def relative_error(found: Any, expected: Any) -> float:
    found, expected = np.asarray(found), np.asarray(expected)
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def gaussian(size: int) -> jax.Array:
    return jax.device_put(np.random.default_rng(0).standard_normal(size, np.float32))
