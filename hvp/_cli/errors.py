"""Turning an exception into one message that points at the user's own line."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

import jax

from hvp._runtime.frames import is_users


class InputError(Exception):
    """Something the user can mend. It is shown as a message, without a traceback."""


@contextlib.contextmanager
def blaming_input(activity: str, *, always: bool = False) -> Iterator[None]:
    """Reports what the user's code raises, and what the library refuses, as an `InputError`.

    `always` is for a block that runs only the user's file, so that any error is the file's.
    """
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frame = _innermost_user_frame(error)
        refusals = (TypeError, ValueError, MemoryError, OSError, jax.errors.JaxRuntimeError)
        if not (always or frame is not None or isinstance(error, refusals)):
            raise
        message = f"{activity}: {type(error).__name__}: {error}".removesuffix(": ")
        if "null bytes" in message:
            message += ". Save the file as UTF-8"
        if isinstance(error, MemoryError):
            message += " Here, the options for that are --memory-limit, --wrt and --top."
        if frame is not None:
            message += f"\n  at {frame.filename}:{frame.lineno}: {frame.line}"
        raise InputError(message) from error


@contextlib.contextmanager
def needing_package(feature: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"{feature} needs a package that is missing: {error}. Install hvp with its extra "
            '"transformers", or run: pip install torch transformers peft'
        ) from error


def _innermost_user_frame(error: BaseException) -> traceback.FrameSummary | None:
    if isinstance(error, SyntaxError) and error.filename:
        line = (error.text or "").strip()
        return traceback.FrameSummary(error.filename, error.lineno, "<module>", line=line)
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return next((f for f in frames if is_users(f.filename) and Path(f.filename).is_file()), None)
