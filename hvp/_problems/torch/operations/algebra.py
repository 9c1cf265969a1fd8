"""ATen's complex numbers, Fourier transforms and linear solves in JAX, by name.

Eigenvalues and singular values are left to PyTorch, since libraries treat equal ones differently.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import linalg

# ATen says what to divide by: nothing, the root of the size, or the size.
_FORWARD_NORMS = ("backward", "ortho", "forward")
_INVERSE_NORMS = _FORWARD_NORMS[::-1]


def _from_real(x: Array, dim: Sequence[int], normalization: int, onesided: bool) -> Array:
    transform = jnp.fft.rfftn if onesided else jnp.fft.fftn
    return transform(x, axes=dim, norm=_FORWARD_NORMS[normalization])


def _to_real(x: Array, dim: Sequence[int], normalization: int, last_dim_size: int) -> Array:
    sizes = [*(x.shape[axis] for axis in dim[:-1]), last_dim_size]
    return jnp.fft.irfftn(x, sizes, dim, _INVERSE_NORMS[normalization])


def _between_complex(x: Array, dim: Sequence[int], normalization: int, forward: bool) -> Array:
    if forward:
        return jnp.fft.fftn(x, axes=dim, norm=_FORWARD_NORMS[normalization])
    return jnp.fft.ifftn(x, axes=dim, norm=_INVERSE_NORMS[normalization])


def _alike(a: Array, b: Array) -> list[Array]:
    """Two stacks of matrices, with the same leading axes."""
    leading = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return [jnp.broadcast_to(x, (*leading, *x.shape[-2:])) for x in (a, b)]


def _solve(a: Array, b: Array, left: bool = True, check_errors: bool = False) -> tuple[Array]:
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        return (jnp.linalg.solve(a, b[..., None])[..., 0],)
    return (jnp.linalg.solve(a, b) if left else jnp.linalg.solve(a.mT, b.mT).mT,)


def _solve_triangular(
    a: Array, b: Array, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    return lax.linalg.triangular_solve(
        *_alike(a, b), left_side=left, lower=not upper, unit_diagonal=unitriangular
    )


def _cholesky_solve(b: Array, factor: Array, upper: bool = False) -> Array:
    factor, b = _alike(factor, b)
    return linalg.cho_solve((factor, not upper), b)


ALGEBRA: dict[str, Callable[..., Any]] = {
    "complex": lambda real, imaginary: lax.complex(*jnp.broadcast_arrays(real, imaginary)),
    "polar": lambda length, angle: length * lax.complex(jnp.cos(angle), jnp.sin(angle)),
    "view_as_complex": lambda x: lax.complex(x[..., 0], x[..., 1]),
    "view_as_real": lambda x: jnp.stack([x.real, x.imag], -1),
    "_conj": jnp.conj,
    "_fft_r2c": _from_real,
    "_fft_c2r": _to_real,
    "_fft_c2c": _between_complex,
    "linalg_cholesky_ex": lambda a, upper=False, **_: (jnp.linalg.cholesky(a, upper=upper),),
    "linalg_inv_ex": lambda a, **_: (jnp.linalg.inv(a),),
    "linalg_lu": linalg.lu,
    "_linalg_slogdet": jnp.linalg.slogdet,
    "_linalg_solve_ex": _solve,
    "linalg_solve_triangular": _solve_triangular,
    "cholesky_solve": _cholesky_solve,
}
