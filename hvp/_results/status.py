"""How a run ended, and the warning that says so outside `jit`."""

import enum
import sys
import warnings
from pathlib import Path
from types import FrameType

_PACKAGE = Path(__file__).parents[1]


class Status(enum.IntEnum):
    """Why a solver stopped. A result holds it as an integer array, so compare with `==`."""

    # Saved files hold these numbers.
    CONVERGED = 0
    MAX_PRODUCTS = 1
    NEGATIVE_CURVATURE = 2
    BOUNDARY = 3
    STAGNATED = 4
    NON_FINITE = 5


RUNNING = -1  # in a solver's state only, never in a result


class ConvergenceWarning(RuntimeWarning):
    """A solver or estimator did not reach the accuracy that was asked for."""


def warn(*sentences: str) -> None:
    """Give a `ConvergenceWarning` at the caller's own line."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and Path(frame.f_code.co_filename).is_relative_to(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(" ".join(filter(None, sentences)), ConvergenceWarning, stacklevel=level)
