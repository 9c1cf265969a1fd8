"""Comparing products with finite differences of the gradient, and the gradient with the loss's.

A leaf agrees if the difference at any step does. It is wrong only if none does, and three steps in
a row agree with each other far better than with the product. Anything else is inconclusive.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hvp._check.findings import Finding
from hvp._check.probes import TOLERANCE, Probes, inner, norm
from hvp._check.survey import Survey
from hvp._check.trial import Evaluation, Leaves, shifted

TOPIC = "finite differences"
GRADIENT_TOPIC = "gradient"

MARGIN = 5  # by how many times its own uncertainty a difference must be off
_JITTER = 1e-3
NEGLIGIBLE = 1e-5  # the share of the whole product below which a leaf's error is rounding


@dataclass
class _Verdict:
    """One entry for each leaf."""

    size: np.ndarray
    error: np.ndarray  # the least over the steps
    agrees: np.ndarray
    is_wrong: np.ndarray


def _steps(probes: Probes) -> tuple[float, list[float]]:
    """The step that most often settles the matter, and all of them, as shares of the scales."""
    count, best = (8, 2) if probes.eps > 1e-10 else (14, 5)
    steps = [0.03 / 3.5**i for i in range(count)]
    return steps[best], steps


def examine_products(probes: Probes, survey: Survey, noise: np.ndarray) -> Iterator[Finding]:
    """`noise` is the rounding error of each leaf of a product."""
    trial = probes.trial
    first = _compare(probes, trial.point, probes.direction(), noise)
    if first.agrees.all():
        return
    # Fresh biases of zero put units exactly on their kinks, where there is no derivative to
    # agree with. A faulty rule is still faulty a little way off.
    nearby = shifted(trial.point, _JITTER, probes.direction())
    verdicts = [first, _compare(probes, nearby, probes.direction(), noise)]
    is_open = ~first.agrees & ~verdicts[1].agrees
    if not is_open.any() or _agrees_in_small_units(probes):
        return

    is_wrong = first.is_wrong & verdicts[1].is_wrong
    doubt = _doubt(probes)
    if is_wrong.any() and not doubt:
        worst = max(first.error[is_wrong] / first.size[is_wrong])
        yield Finding(
            TOPIC,
            True,
            "The Hessian's product disagrees with finite differences of the gradient, by "
            f"{norm(first.error) / norm(first.size):.1%} overall and {worst:.1%} in the worst "
            "leaf.",
            "Look for a custom_vjp or custom_jvp whose rule is right to first order only: "
            "residuals saved under stop_gradient, or computed where JAX cannot differentiate "
            "them. If a stop_gradient is meant, as for a target network, pass the stopped values "
            "as an argument instead.",
            probes.paths(is_wrong),
            tuple(map(str, survey.custom_derivatives())),
        )
        return
    closest = np.minimum(*(v.error / v.size for v in verdicts))[is_open].max()
    nearest = f" The closest they come in the worst leaf is {closest:.1%}."
    reason = doubt or "rounding or a sharp bend in the loss spoils every step"
    yield Finding(
        TOPIC,
        False,
        f"The comparison with finite differences of the gradient is inconclusive, because {reason}."
        + (nearest if np.isfinite(closest) else ""),
        "Nothing is known to be wrong. To settle it, check "
        + ("a version of the loss without that." if doubt else "in float64, with jax_enable_x64."),
        probes.paths(is_open),
    )


def _agrees_in_small_units(probes: Probes) -> bool:
    """A tiny leaf may be a quantity in small units, for which the usual steps are all too long."""
    own = np.array(probes.own_scales)
    is_tiny = own < probes.scales
    # Moved one group at a time, or the large leaves would hide the tiny ones.
    directions = (probes.direction((own * group).tolist()) for group in (is_tiny, ~is_tiny))
    return is_tiny.any().item() and all(
        _compare(probes, probes.trial.point, v, 0 * own).agrees.all() for v in directions
    )


def _doubt(probes: Probes) -> str | None:
    """Why even steady differences might not be the derivative."""
    if narrow := probes.trial.left_narrow:
        return f"{', '.join(narrow)} runs only in low precision"
    if probes.trial.has_free_kinks:
        return "a step may cross kinks, such as ReLU's, inside a solver's loop"
    return None


def _compare(probes: Probes, centre: Leaves, v: Leaves, noise: np.ndarray) -> _Verdict:
    trial = probes.trial
    here = trial.multiply(v, centre)
    size = probes.sizes(here.product)
    allowed = TOLERANCE * size + NEGLIGIBLE * norm(size)

    def quotient(step: float, is_frozen: bool = True) -> Leaves:
        ahead, behind = trial.sides(centre, step, v, is_frozen)
        return [(a - b) / (2 * step) for a, b in zip(ahead.gradient, behind.gradient, strict=True)]

    usual, steps = _steps(probes)
    error = probes.gaps(quotient(usual), here.product)
    spreads, largest, previous = [], size, None
    for step in steps:
        if (error <= allowed).all():
            break
        current = quotient(step)
        error = np.fmin(error, probes.gaps(current, here.product))
        if previous is not None:
            rounding = probes.eps * probes.sizes(here.gradient) / step
            spread = probes.gaps(current, previous)
            # Steps that leap over the loss's features give quotients that are all small, and so
            # close to each other, but have not settled.
            has_settled = spread <= probes.sizes(current) / MARGIN + 10 * rounding
            spreads.append(np.where(has_settled, spread + rounding, np.inf))
        if step == usual:
            largest = np.fmax(size, probes.sizes(current))
        previous = current
    # Plain differences can clear a leaf that holding the decisions has distorted. They cannot
    # condemn one: over many units, the jumps at kinks add up to a steady term of their own.
    for step in (usual, usual / 12):
        if not (error <= allowed).all():
            error = np.fmin(error, probes.gaps(quotient(step, False), here.product))

    agrees = error <= allowed
    uncertainty = _least_over_three_steps(spreads) + noise
    return _Verdict(largest, error, agrees, ~agrees & (error > MARGIN * uncertainty))


def _least_over_three_steps(spreads: Sequence[np.ndarray]) -> np.ndarray:
    least = np.array(np.inf)
    for pair in itertools.pairwise(spreads):
        least = np.fmin(least, np.maximum(*pair))
    return least


def examine_gradient(probes: Probes, survey: Survey, here: Evaluation) -> Iterator[Finding]:
    """A rule that scales, clips or reverses the gradient passes every test of the second order."""
    sites = survey.custom_derivatives()
    if not sites or _doubt(probes):
        return
    trial = probes.trial
    ratio = _wrong_slope(probes, trial.point, here)
    if ratio is None:
        return
    nearby = shifted(trial.point, _JITTER, probes.direction())
    if _wrong_slope(probes, nearby, trial.multiply(nearby, nearby)) is not None:
        yield Finding(
            GRADIENT_TOPIC,
            True,
            "The gradient disagrees with finite differences of the loss, which changes along it "
            f"at {ratio:.3g} times the rate that it claims. The Hessian is then not this loss's.",
            "Mend the custom rule or stop_gradient. If it is meant, as in gradient reversal or "
            "clipping, leave it out of the loss whose curvature you want.",
            sites=tuple(map(str, sites)),
        )


def _wrong_slope(probes: Probes, centre: Leaves, here: Evaluation) -> float | None:
    """The loss's slope along the gradient, over the gradient's own, if that is surely not 1."""
    trial, gradient = probes.trial, probes.counted(here.gradient)
    length = norm(probes.sizes(gradient))
    if not 0 < length < np.inf:
        return None
    v = [leaf / length * scale**2 for leaf, scale in zip(gradient, probes.scales, strict=True)]
    claimed = inner(gradient, v)

    def ratio(step: float, is_frozen: bool = True) -> float:
        ahead, behind = trial.sides(centre, step, v, is_frozen)
        return (ahead.value - behind.value) / (2 * step * claimed)

    steps, ratios = [0.3, 0.1, *_steps(probes)[1]], []
    for step in steps:
        ratios.append(ratio(step))
        if abs(ratios[-1] - 1) <= TOLERANCE:
            return None
    # A quotient of exactly zero is a step that was lost in rounding.
    found = np.where(np.equal(ratios, 0), np.nan, ratios)
    spreads = abs(np.diff(found)) + probes.eps * abs(here.value) / (claimed * np.array(steps[1:]))
    uncertainty = np.nan_to_num(np.maximum(spreads[1:], spreads[:-1]), nan=np.inf)
    uncertainty[~(MARGIN * uncertainty < abs(found[1:-1]))] = np.inf
    best = 1 + int(uncertainty.argmin())
    # Stricter than for products, because single numbers agree by chance more often than vectors.
    if not np.fmin.reduce(abs(found - 1)) > 4 * MARGIN * uncertainty.min():
        return None
    return None if abs(ratio(steps[best], False) - 1) <= TOLERANCE else float(found[best])
