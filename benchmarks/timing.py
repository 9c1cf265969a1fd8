"""Clocks and meters."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def first_call(function: Callable[[], Any]) -> tuple[Any, float]:
    """The result, and the seconds that it took with tracing and compiling."""
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return result, time.perf_counter() - start


def milliseconds(function: Callable[[], Any]) -> float:
    """The warm time of one call: the median of five loops of about 0.1 s."""

    def seconds_each(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = function()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    seconds_each(1)
    once = seconds_each(1)
    calls = max(1, min(500, int(0.1 / once)))
    return 1e3 * statistics.median(seconds_each(calls) for _ in range(5 if once < 0.5 else 1))


def compiled_product(H: Any, v: Any) -> Any:
    """The program that `H @ v` runs."""
    return H._source._linear_part.program.lower(*H._source._residuals, v).compile()


def program_gib(compiled: Any) -> float:
    """XLA's own account of a program's arguments, temporaries and results."""
    used = compiled.memory_analysis()
    total = used.argument_size_in_bytes + used.temp_size_in_bytes + used.output_size_in_bytes
    return float(total / 2**30)


def peak_gib() -> float | None:
    """The allocator's high-water mark in this process, compilation included."""
    statistics = jax.devices()[0].memory_stats()
    return statistics["peak_bytes_in_use"] / 2**30 if statistics else None


def relative_error(found: Any, expected: Any) -> float:
    found, expected = np.asarray(found), np.asarray(expected)
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
