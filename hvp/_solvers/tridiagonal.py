"""A function of the Lanczos matrix T, and what it tells about f(A)·b ≈ V·f(T)·e₁.

Further steps change the leading k weights only by combinations of f[T, θ]·eₖ, where f[·, θ] is a
divided difference and θ an eigenvalue. Those vectors span few dimensions, so a basis can be cut
down to them, as in Casulli and Simunec, "A low-memory Lanczos method with rational Krylov
compression for matrix functions" (2024).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._params.vectors import matmul
from hvp._runtime.types import Array

Elementwise = Callable[[jax.Array], jax.Array]

_HALVINGS = 0.5 ** np.arange(1, 17)
_CELLS = 2**11  # in each grid over the spectrum's interval
_STEPS_A_CELL = 2**5
_WORST_POINTS = 64


class Spectrum(NamedTuple):
    """Of the leading `steps` rows of T. Other eigenvectors have no part in those rows."""

    values: jax.Array
    vectors: jax.Array
    steps: jax.Array
    defect: jax.Array  # what eigh missed of T, in the basis of the vectors
    reach: jax.Array  # about the most that it may miss

    @staticmethod
    def of(
        alpha: jax.Array, beta: jax.Array, steps: jax.Array, damping: Array, noise: Array
    ) -> "Spectrum":
        rows = jnp.arange(len(alpha), dtype=np.int32)
        # The padding lies within the spectrum, where f is defined.
        beside = jnp.diag(jnp.where(rows + 1 < steps, beta, 0)[:-1], 1)
        matrix = jnp.diag(jnp.where(rows < steps, alpha, alpha[0])) + beside + beside.T
        values, vectors = jnp.linalg.eigh(matrix)
        vectors = jnp.where((rows < steps)[:, None], vectors, 0)
        defect = matmul(vectors.T, matmul(matrix, vectors) - vectors * values[None])
        values += damping
        values = jnp.where(values > -10 * noise, jnp.abs(values), values)  # 0, up to rounding
        return Spectrum(values, vectors, steps, defect, jnp.asarray(10 * noise))

    def weights(self, f: Elementwise) -> jax.Array:
        """f(T)·e₁, corrected to first order for the defect, by Daleckii and Krein's formula.

        Without that, eigh would cost the small eigenvalues ten times what the products' noise does.
        """
        values, first = self.values, self.vectors[0]
        heights, gaps = f(values), values[:, None] - values[None]
        secants = (f(values + self.reach) - heights) / self.reach  # finite even at a root's 0
        rises = heights[:, None] - heights[None]
        is_near = jnp.abs(gaps) <= self.reach
        change = self.defect * jnp.where(is_near, secants[:, None], rises / gaps)
        change = jnp.where(jnp.isfinite(change), change, 0)
        return matmul(self.vectors, heights * first + matmul(change, first))

    def rounding(self, f: Elementwise, noise: Array) -> jax.Array:
        """How far the weights move if every eigenvalue is off by the noise."""
        moved = (f(self.values + noise) - f(self.values)) * self.vectors[0]
        return length_of(moved)

    def near_zero(self, f: Elementwise, noise: Array) -> jax.Array:
        """How far they move if the eigenvalues that may be 0 are 0, where a root is steepest."""
        highest = self.values + jnp.abs(jnp.diagonal(self.defect)) + noise
        moved = (f(highest) - f(jnp.zeros_like(highest))) * self.vectors[0]
        may_be_zero = (jnp.abs(self.values) <= self.reach) & jnp.isfinite(moved)
        return length_of(jnp.where(may_be_zero, moved, 0))

    def hidden(self, f: Elementwise, beta: jax.Array, floor: Array) -> jax.Array:
        """A bound on what a positive eigenvalue below all known ones, down to `floor`, could add.

        A function with a pole at 0 makes much of one that has too little weight to have been met.
        """
        gaps, rises = self.values - floor, f(self.values) - f(jnp.asarray(floor))
        ends = self.vectors[0] * self.vectors[self.steps - 1]
        direct = jnp.abs(beta[self.steps - 1] * jnp.sum(ends * rises / gaps))
        # That sum cancels. The residual of a linear solve is a product, and bounds it too.
        is_real = jnp.arange(len(beta), dtype=np.int32) < self.steps
        shares = jnp.sum(self.vectors**2, axis=0)
        logarithm = jnp.sum(jnp.where(is_real, jnp.log(beta), 0) - shares * jnp.log(gaps))
        bound = jnp.minimum(direct, jnp.exp(logarithm) * jnp.abs(rises[0]))
        return jnp.where((self.values[0] > 2 * floor) & jnp.isfinite(bound), bound, 0)

    def between(self, f: Elementwise, beta: jax.Array, eps: Array) -> tuple[jax.Array, jax.Array]:
        """The most that an eigenvalue anywhere in the spectrum's interval could add, and where.

        The error is β·g(A)·vₖ₊₁ with g(t) = eₖᵀ·f[T, t]·e₁. By the Christoffel function of the
        steps so far, an eigenvector at t is at most 1/√(1 + ‖β·(T − t)⁻¹·eₖ‖²) of vₖ₊₁.
        """
        values, first, heights = self.values, self.vectors[0], f(self.values)
        link = beta[self.steps - 1]
        residuals = link * self.vectors[self.steps - 1]

        def error_at(point: jax.Array) -> jax.Array:
            gaps = values - point
            terms = first * (heights - f(point)) / gaps
            # The sum cancels, and what rounding leaves of it would never shrink.
            size = jnp.abs(jnp.sum(terms * residuals)) - eps * link * jnp.abs(terms).sum()
            error = size / jnp.sqrt(1 + jnp.sum((residuals / gaps) ** 2))
            return jnp.where(jnp.isfinite(error) & (jnp.abs(point) > self.reach), error, 0)

        ends = values[0] - jnp.abs(residuals[0]), values[-1] + jnp.abs(residuals[-1])
        points = self._sharpest_points(f, *ends)
        errors = jax.lax.map(error_at, points, batch_size=_CELLS)
        errors, places = jax.lax.top_k(errors, _WORST_POINTS)
        return jnp.maximum(errors[0], 0), points[places]

    def _sharpest_points(self, f: Elementwise, low: jax.Array, high: jax.Array) -> jax.Array:
        """For each cell of three grids, the point at which f is furthest from a straight line.

        One grid is even, one divides the gaps between the known values, and one is logarithmic.
        """
        values = self.values
        in_gaps = _spread(values[:-1], values[1:], max(4, _CELLS // len(values))).reshape(-1)
        sizes = jnp.exp(_spread(jnp.log(self.reach), jnp.log(jnp.maximum(-low, high)), _CELLS))
        edges = jnp.concatenate([_spread(low, high, _CELLS), in_gaps, sizes, -sizes])
        edges = jnp.clip(jnp.pad(edges, (0, -len(edges) % _CELLS + 1), "edge"), low, high)
        points = _spread(edges[:-1], edges[1:], _STEPS_A_CELL + 1)
        heights = f(points)
        bends = jnp.abs(heights - _spread(heights[:, 0], heights[:, -1], _STEPS_A_CELL + 1))
        sharpest = jnp.argmax(jnp.where(jnp.isfinite(bends), bends, 0), axis=1, keepdims=True)
        return jnp.take_along_axis(points, sharpest, axis=1)[:, 0]

    def future_changes(self, f: Elementwise, points: jax.Array) -> jax.Array:
        """The unit vectors f[T, θ]·eₖ, for θ within and around the known spectrum, and `points`."""
        values, halvings = self.values, _HALVINGS.astype(self.values.dtype)
        low, high = values[0], values[-1]
        beyond = [low * halvings, low - (high - low) * halvings, high + (high - low) * halvings]
        rows, columns = values[:, None], jnp.concatenate([values, *beyond, points])[None]
        above, beside = f(rows), f(columns)
        middles = (rows + columns) / 2
        is_near = jnp.abs(above - beside) <= 1e-2 * jnp.abs(above)
        slopes = jax.jvp(f, (middles,), (jnp.ones_like(middles),))[1]
        divided = jnp.where(is_near, slopes, (above - beside) / (rows - columns))
        divided *= self.vectors[self.steps - 1][:, None]
        divided /= jax.vmap(length_of, in_axes=1)(divided)[None]
        return matmul(self.vectors, jnp.where(jnp.isfinite(divided), divided, 0))


def _spread(start: jax.Array, end: jax.Array, count: int) -> jax.Array:
    """Evenly spaced numbers along a new last axis. `linspace` takes longer to compile."""
    shares = jax.lax.broadcasted_iota(start.dtype, (*start.shape, count), start.ndim) / (count - 1)
    return start[..., None] + (end - start)[..., None] * shares


def length_of(x: jax.Array) -> jax.Array:
    """The norm, also of entries whose squares are out of range."""
    unit = jnp.abs(x).max()
    return unit * jnp.linalg.norm(x / jnp.where(unit == 0, 1, unit))
