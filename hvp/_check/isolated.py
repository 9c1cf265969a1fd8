"""A Hessian that is wrong at this very point, although it is right all around it.

JAX differentiates the branch that is taken. At `where(x == 0, 1, sin(x) / x)` or `abs(x) ** 2` at
zero, that need not give the function's own second derivative. Nor do the rules of `eigh` and `svd`
at repeated values. The sign is that the products on both sides of the point agree with each other
and with the difference of the gradients there, but not with the product at the point.
"""

from collections.abc import Iterator

import numpy as np

from hvp._check.differences import MARGIN, NEGLIGIBLE, TOPIC
from hvp._check.findings import Finding
from hvp._check.probes import TOLERANCE, Probes, norm
from hvp._check.survey import Site, Survey
from hvp._check.trial import Evaluation, Leaves, shifted

# As shares of the leaves' scales. Formulas that need a guard at zero lose their digits close to it.
_DISTANCES = (1e-3, 1e-2, 1e-1)
_TOLERANCE_AT_REPEATS = 1e-3

DECOMPOSITION_REMEDY = (
    "Compute the quantity without the decomposition (slogdet, trace, solve, cholesky), or move "
    "the parameters slightly so that the values separate."
)


def examine(probes: Probes, survey: Survey, noise: np.ndarray) -> Iterator[Finding]:
    """`noise` is the rounding error of each leaf of a product."""
    trial, v = probes.trial, probes.even_direction(1)
    here = trial.multiply(v)
    # With repeated values as a known cause, less evidence is enough.
    repeated = survey.repeated_values()
    tolerance = _TOLERANCE_AT_REPEATS if repeated else TOLERANCE
    for distance in _DISTANCES:
        is_wrong = _is_wrong(probes, v, here, distance, tolerance)
        if repeated:  # the rule then divides one rounding error by another
            is_wrong |= noise > tolerance * norm(probes.sizes(here.product))
        elif is_wrong.any():  # a small leaf can do that by chance, but hardly twice
            other = probes.even_direction(2)
            is_wrong &= _is_wrong(probes, other, trial.multiply(other), distance, tolerance)
        if is_wrong.any():
            sides = [shifted(trial.point, sign * distance, v) for sign in (1, -1)]
            yield _finding(repeated or survey.ties(sides), probes.paths(is_wrong))
            return


def _finding(sites: list[Site], leaves: tuple[str, ...]) -> Finding:
    remedy = (
        "Write the special case so that it is right to second order, as with a Taylor series or "
        "x**2 for abs(x)**2, or move the parameters slightly off this point."
    )
    return Finding(
        TOPIC,
        True,
        "JAX's second derivative is wrong at exactly this point, although it is right nearby."
        + (f" The likely cause is {sites[0].what.rstrip(',')}." if sites else ""),
        DECOMPOSITION_REMEDY if sites and sites[0].is_decomposition else remedy,
        leaves,
        tuple(map(str, sites)),
    )


def _is_wrong(
    probes: Probes, v: Leaves, here: Evaluation, distance: float, tolerance: float
) -> np.ndarray:
    """One flag for each leaf."""
    trial = probes.trial
    ahead, behind = trial.sides(trial.point, distance, v, is_frozen=False)
    slope = [(a - b) / (2 * distance) for a, b in zip(ahead.gradient, behind.gradient, strict=True)]
    size, error = probes.sizes(slope), probes.gaps(slope, here.product)
    spread = np.maximum(probes.gaps(ahead.product, slope), probes.gaps(behind.product, slope))
    is_wrong = error > MARGIN * spread + tolerance * size + NEGLIGIBLE * norm(size)
    is_larger = probes.sizes(here.product) > size
    if (is_wrong & is_larger).any():
        # A narrow peak of true curvature looks the same, but is still there a tiny step away.
        close = trial.multiply(v, shifted(trial.point, min(1e-3 * distance, 1e-6), v))
        is_wrong &= ~is_larger | ~(MARGIN * probes.gaps(close.product, here.product) < error)
    return is_wrong
