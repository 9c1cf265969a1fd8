"""Loops that PyTorch runs step by step, and that a recording holds as one operation."""

import contextvars
from collections.abc import Callable
from typing import Any

Recorder = Callable[[Any, tuple[Any, ...], Callable[[], Any]], Any]

recorder: contextvars.ContextVar[Recorder | None] = contextvars.ContextVar("recorder", default=None)


def as_one(operation: Any, run: Callable[[], Any], *operands: Any) -> Any:
    """The result of `run()`, which `operation` would give for these operands."""
    record = recorder.get()
    return run() if record is None else record(operation, operands, run)
