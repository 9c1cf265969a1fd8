"""What a few products show: whether they repeat, are symmetric, and have rows of zeros."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from hvp._check import randomness
from hvp._check.findings import Finding
from hvp._check.probes import TOLERANCE, Probes, dot, inner, norm
from hvp._check.survey import Survey
from hvp._check.trial import Evaluation, Leaves, shifted

SYMMETRY, USE, ROUNDING = "symmetry", "use of the parameters", "rounding"

_REORDERING = 1e-3  # well above what a GPU's unordered sums change
_ROUNDING_WORTH_A_NOTE = 0.05


class Products:
    """Three random directions and their products."""

    def __init__(self, probes: Probes, v: Leaves, first: Evaluation) -> None:
        self._probes, self._first, trial = probes, first, probes.trial
        self._vectors = [v, probes.direction(), probes.direction()]
        self._products = [first.product, *(trial.multiply(u).product for u in self._vectors[1:])]
        # A product is linear in its vector but for rounding, which this therefore measures.
        of_sum = trial.multiply(shifted(v, 1, self._vectors[1])).product
        self.noise = probes.gaps(of_sum, shifted(first.product, 1, self._products[1]))
        self.size = max(norm(probes.sizes(product)) for product in self._products)

    def repeatability(self, survey: Survey) -> Iterator[Finding]:
        probes, first = self._probes, self._first
        again = probes.trial.multiply(self._vectors[0])
        scale = self.size + norm(probes.sizes(first.gradient))
        gaps = probes.gaps(again.product, first.product) + probes.gaps(
            again.gradient, first.gradient
        )
        if norm(gaps) > _REORDERING * scale:
            yield Finding(
                randomness.TOPIC,
                True,
                "The loss is not deterministic: two runs of one compiled product differ by "
                f"{norm(gaps) / scale:.1%}. It draws new randomness, or reads changing state, "
                "while it runs.",
                "Draw outside the loss, or from a jax.random key that is an argument.",
                probes.paths(gaps > _REORDERING * gaps.max()),
                tuple(map(str, survey.callbacks())),
            )

    def symmetry(self, survey: Survey) -> Iterator[Finding]:
        probes = self._probes
        pairs = itertools.combinations(zip(self._vectors, self._products, strict=True), 2)
        gap = norm(np.array([inner(u, hv) - inner(v, hu) for (u, hu), (v, hv) in pairs])) / 3**0.5
        # With directions of unit variance, u·Hv is typically as large as the product's norm.
        if not gap > TOLERANCE * self.size + 10 * norm(self.noise):
            return
        (u, v, _), hv = self._vectors, self._products[1]
        shares = np.zeros(len(u))
        for index, leaf in enumerate(u):
            alone = [x if i == index else np.zeros_like(x) for i, x in enumerate(u)]
            shares[index] = dot(leaf, hv[index]) - inner(v, probes.trial.multiply(alone).product)
        yield Finding(
            SYMMETRY,
            True,
            f"The Hessian is not symmetric: uᵀHv and vᵀHu differ by {gap / self.size:.1%} of their "
            "usual size. The gradient is then no function's gradient, and the solvers' answers "
            "mean nothing.",
            "Remove the stop_gradient or custom rule that treats the two directions differently, "
            "pass the stopped values as an argument, or use GaussNewton. If you wrote neither, the "
            "cause is rounding, as in a softmax that is saturated on every example: use float64.",
            probes.paths(abs(shares) > TOLERANCE * abs(shares).max()),
            tuple(map(str, survey.custom_derivatives())),
        )

    def zero_rows(self, used: Sequence[bool]) -> Iterator[Finding]:
        probes = self._probes
        is_flat = np.logical_and(used, sum(map(probes.sizes, self._products)) == 0)
        has_slope = probes.sizes(self._first.gradient) > 0
        is_cut = is_flat & ~has_slope & probes.trial.constant_gradients()
        leave_out = (
            "Their rows of the Hessian are zero, so leave them out with wrt, or damp solves."
        )
        if leaves := probes.paths(is_cut):
            is_total = leaves == probes.paths(used)
            yield Finding(
                USE,
                is_total,
                f"The loss reads {'params' if is_total else 'these leaves'}, but no derivative "
                "reaches them: they pass only through stop_gradient, rounding, argmax or a "
                "comparison.",
                "Use a differentiable loss." if is_total else leave_out,
                leaves,
            )
        if leaves := probes.paths(is_flat & has_slope):
            problem = "The loss is only linear in these leaves here: a gradient, but no curvature."
            yield Finding(USE, False, problem, leave_out, leaves)
        if leaves := probes.paths(is_flat & ~has_slope & ~is_cut):
            problem = (
                "The loss reads these leaves, but is flat in them at this point and on these data, "
                "as behind dead ReLUs, a mask or a factor of zero."
            )
            yield Finding(USE, False, problem, leave_out, leaves)

    def rounding(self, as_written: Evaluation | None) -> Iterator[Finding]:
        """`as_written` is the first product in the loss's own types, if those are narrower."""
        probes, dtype = self._probes, self._vectors[0][0].dtype
        gaps = self.noise
        if as_written is not None:
            gaps = probes.gaps(as_written.product, self._first.product)
        if self.size and norm(gaps) > _ROUNDING_WORTH_A_NOTE * self.size:
            cause = "cancellation" if as_written is None else f"types narrower than {dtype}"
            remedy = "For accurate curvature, compute the loss in float64."
            if as_written is not None:
                remedy = "Products widen those types by default, so do not pass precision=None."
            yield Finding(
                ROUNDING,
                False,
                f"Rounding changes a product by {norm(gaps) / self.size:.0%}, through {cause}.",
                remedy,
                probes.paths(gaps > _ROUNDING_WORTH_A_NOTE * self.size),
            )


def unused_leaves(paths: Sequence[str], is_every_leaf: bool) -> Finding:
    if is_every_leaf:
        return Finding(
            USE,
            True,
            "The loss ignores params: no leaf is used at all, so the Hessian is zero.",
            "Compute the loss from its first argument, not from a model or weights that it "
            "closes over.",
            tuple(paths),
        )
    return Finding(
        USE,
        True,
        "The loss ignores some leaves: they are not used at all, so the Hessian is singular, with "
        "a zero eigenvalue for each of their entries.",
        "Read them from the loss's first argument, or leave them out with wrt.",
        tuple(paths),
    )
