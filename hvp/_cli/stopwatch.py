"""Timing a call, with the part of it that went on tracing and compiling."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax

T = TypeVar("T")


class Duration(NamedTuple):
    total: float
    compiling: float


def timed(work: Callable[[], T]) -> tuple[T, Duration]:
    spans: list[tuple[float, float]] = []
    began = time.time()

    def record(event: str, start_time: float, end_time: float, **details: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((max(start_time, began), end_time))  # another thread's can be older

    jax.monitoring.register_event_time_span_listener(record)
    start = time.perf_counter()
    try:
        result = jax.block_until_ready(work())
    finally:
        jax.monitoring.unregister_event_time_span_listener(record)
    return result, Duration(time.perf_counter() - start, _covered(spans))


def _covered(spans: list[tuple[float, float]]) -> float:
    """The length of the union of the spans, which nest when one trace calls another."""
    covered, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        covered += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return covered
