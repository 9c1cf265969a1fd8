"""Checking the keyword options of products and curvature operators."""

from typing import Any

import numpy as np

from hvp._compiler.options import Curvature, Options
from hvp._compiler.plan.memory import read_bytes


def read_options(
    curvature: Curvature,
    precision: Any,
    memory_limit: Any,
    has_aux: Any,
    method: Any = "autodiff",
    is_over_batches: bool = False,
) -> Options:
    if precision is not None:
        require_choice(precision, "precision", ("auto", "highest", "mixed", "fast"), " or None")
    differences = ("finite_difference",) * (curvature is Curvature.HESSIAN and not is_over_batches)
    require_choice(method, "method", ("autodiff", *differences, "pytorch"))
    if not isinstance(has_aux, bool | np.bool_):
        raise TypeError(f"has_aux must be True or False, but is {has_aux!r}.")
    if method == "finite_difference":
        precision = "highest"  # a difference magnifies rounding a hundredfold
    limit, widens = read_bytes(memory_limit), precision is not None
    return Options(curvature, precision, limit, bool(has_aux), method, widens=widens)


def require_choice(value: Any, name: str, choices: tuple[str, ...], also: str = "") -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"{name} must be one of {', '.join(map(repr, choices))}{also}, but is {value!r}."
        )
