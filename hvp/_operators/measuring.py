"""Measuring from a few products how noisy a matrix is, and how far from symmetric."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators import interface
from hvp._operators.products import Products
from hvp._params import draws, vectors
from hvp._params.space import Space, Vector, jit_on_mesh, zero_vector
from hvp._runtime import processes
from hvp._runtime.caches import jit, light_jit
from hvp._runtime.xla import is_top_level, is_traced

_SEED = (0x73796D6D, 0x9E3779B9)
_PRODUCTS = 3
GROSS_ASYMMETRY = 0.05  # above the noise of 16-bit arithmetic
_AXES = 6
ERROR_MARGIN = 2  # A few products find less than the largest error.
MOST_CHEAP_EPS = 1e-2  # Beyond it, true products take the place of cheap ones.


def require_symmetric(A: Products) -> None:
    """A derivative rule that is not its function's own can cost a Hessian its symmetry."""
    if not (A._traits().has_own_rules and is_top_level()):
        return
    if (asymmetry := measure_asymmetry(A)) > max(GROSS_ASYMMETRY, 10 * A.eps):
        raise ValueError(
            f"A must be symmetric, but is {asymmetry:.0%} from it. A custom_vjp or custom_jvp in "
            "the loss, such as a reversed gradient, makes the gradient no function's. Write the "
            "loss without that rule."
        )


def measure_asymmetry(A: Products) -> float:
    """The largest |uᵀAv − vᵀAu| over neighbouring Arnoldi vectors, relative to the largest ‖Av‖.

    Two random vectors would not do: in n dimensions both terms shrink as 1/√n, and drown in the
    noise. The result is NaN if a product is.
    """
    vector, earlier, found = _start(interface.space_of(A)), None, []
    # NaN is left for a solver to report.
    with jax.debug_nans(False), np.errstate(all="ignore"):
        for _ in range(_PRODUCTS):
            product = interface.apply(A, vector)
            following, terms = _arnoldi_step(earlier or vector, vector, product)
            vector, earlier = following, vector
            found.append(terms)
        size, backward, forward = np.array(processes.to_host(found), float).T
        return float(np.abs(forward[:-1] - backward[1:]).max() / (size.max() or 1))


@jit_on_mesh
def _start(space: Space) -> Vector:
    return vectors.unit(draws.normal(space, jnp.array(_SEED, np.uint32), 0))


@jit
def _arnoldi_step(
    earlier: Vector, vector: Vector, product: Vector
) -> tuple[Vector, tuple[jax.Array, ...]]:
    """The next vector, and the product's length and parts along the earlier and the next one."""
    rest = product
    for known in (vector, earlier):
        rest = vectors.add(rest, -vectors.dot(known, rest), known)
    following = vectors.unit(rest)
    along = functools.partial(vectors.dot, product)
    return following, (vectors.norm(product), along(earlier), along(following))


def measured_eps(A: Products, width: int | None = None) -> float:
    """`A.eps`, or more if a product is further than that from the true one. It is for outside jit.

    `width` is that of the caller's blocks. A GPU takes no TF32 for a matrix times a vector, nor for
    some small matmuls, so a block can round far worse than its vectors would alone.

    Without blocks it holds two vectors, if the matrix adds its products in place.
    """
    space, exact, traits = interface.space_of(A), interface.exact(A), interface.traits_of(A)
    width = min(width or 1, max((plan.block_size for plan in traits.plans), default=1))
    if exact is None or (traits.has_had_a_trial and width == 1):
        return A.eps

    def add_own(vector: Vector, total: Vector) -> Vector:
        if width == 1:
            return interface.add_product(A, vector, total)
        return _add_first_row(total, interface.apply(A, _repeated(space, vector, width), True))

    # NaN is left for a solver to report.
    with jax.debug_nans(False), jax.debug_infs(False):
        # One step of the power method leads to where the matrix is large. Its error is magnified
        # in that step, or a larger eigenvalue would hide one that rounding erases or makes up.
        start, vector = _gaussian_and_zeros(space)
        vector = _scaled(space, add_own(start, vector), MOST_CHEAP_EPS - 1)
        vector = interface.add_product(exact, start, vector)
        del start
        vector = _scaled(space, vector, 1 / (_length(vector) or 1))
        product = add_own(vector, zero_vector(space))
        size = _length(product)
        miss = _length(interface.add_product(exact, _scaled(space, vector, -1), product))
    error = miss / size if size else float(miss > 0)
    return min(1.0, ERROR_MARGIN * error) if error > ERROR_MARGIN * A.eps else A.eps


def _gaussian_and_zeros(space: Space) -> tuple[Vector, Vector]:
    if space.layout.mesh is None:
        return draws.with_zeros(draws.gaussian, space, np.array(_SEED, np.uint32), None)
    return _gaussian(space), zero_vector(space)


@jit_on_mesh
def _gaussian(space: Space) -> Vector:
    return space.constrain(draws.normal(space, jnp.array(_SEED, np.uint32), 0))


@functools.partial(light_jit, static_argnums=(0, 2))
def _repeated(space: Space, vector: Vector, width: int) -> Vector:
    return space.constrain(tuple(jax.lax.broadcast(piece, [width]) for piece in vector))


@light_jit
def _add_first_row(total: Vector, block: Vector) -> Vector:
    return vectors.add(total, 1, vectors.row(block, 0))


def _length(vector: Vector) -> float:
    return math.hypot(*processes.to_host([_norm((piece,)) for piece in vector]))


def _scaled(space: Space, vector: Vector, factor: float) -> Vector:
    """In the vector's own memory. Pieces of one shape share a program."""
    everywhere = space.layout.sharding() if space.layout.is_concrete else None
    by = jax.device_put(np.array(factor, space.dtype), everywhere)
    return tuple(_times(piece, by) for piece in vector)


_norm, _times = light_jit(vectors.norm), light_jit(lambda x, by: x * by, donate_argnums=0)


def measure_noise(H: Products) -> float:
    """The relative error of a finite difference, from two steps and from its nonlinearity."""
    if is_traced(H):
        raise TypeError(
            "With method='finite_difference', .eps is measured, which cannot be done under "
            "jit or grad. Build the operator outside, and pass it in."
        )
    n, rng = H.shape[0], np.random.default_rng(0)

    def multiply(v: np.ndarray) -> np.ndarray:
        return np.asarray(processes.to_host(interface.multiply(H, v.astype(H.dtype))), np.float64)

    def change_with_step(v: np.ndarray, product: np.ndarray) -> float:
        # The step depends on the vector's length.
        return float(np.linalg.norm(multiply(math.sqrt(2) * v) / math.sqrt(2) - product))

    u, w = rng.standard_normal((2, n), H.dtype)
    hu, hw = multiply(u), multiply(w)
    # An entry that moves alone gets a step of its own scale, and so another error.
    axes = (np.arange(n) == i for i in rng.choice(n, min(n, _AXES), replace=False))
    gaps = [
        float(np.linalg.norm(multiply(u + w) - hu - hw)),
        math.hypot(change_with_step(u, hu), change_with_step(w, hw)),
        math.hypot(*(change_with_step(axis, multiply(axis)) for axis in axes)),
    ]
    if not np.isfinite(gaps).all():
        return 1.0
    size = np.linalg.norm([hu, hw])
    noise = 3 * float(max(gaps) / size) if size > 0 else 0.0
    least = 10 * float(np.finfo(H.dtype).eps) ** (2 / 3)
    # In half decades, so that operators at nearby points share their compiled solvers.
    return min(1.0, 10 ** (math.ceil(2 * math.log10(max(least, noise))) / 2))
