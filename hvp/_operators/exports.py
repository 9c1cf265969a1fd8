"""Matrices as arrays, and in the forms that SciPy and lineax take."""

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators import interface
from hvp._operators.products import Products
from hvp._runtime import processes
from hvp._runtime.caches import jit

if TYPE_CHECKING:
    import lineax
    from scipy.sparse.linalg import LinearOperator

DENSE_LIMIT = 16_384
_COLUMNS_A_CALL = 256


def to_dense(A: Products) -> jax.Array:
    rows, columns = A._checked_shape()
    if rows * columns > DENSE_LIMIT**2:
        raise ValueError(
            f"to_dense() is limited to the entries of a square of side {DENSE_LIMIT:,}, and this "
            f"matrix is {rows:,} × {columns:,} ({rows * columns * A.dtype.itemsize / 2**30:,.1f} "
            "GiB). Use eigsh, or choose fewer entries with wrt."
        )
    interface.reserve(A, 2 * rows, "to_dense()", "choose fewer entries with wrt")
    width = min(columns, _COLUMNS_A_CALL)
    starts = (jax.device_put(np.int32(first)) for first in range(0, columns, width))
    blocks = [
        interface.multiply(A, _unit_columns(x, columns, width, A._space.dtype)) for x in starts
    ]
    return _join_columns(blocks, columns)


@functools.partial(jit, static_argnums=(1, 2, 3))
def _unit_columns(first: jax.Array, size: int, width: int, dtype: np.dtype) -> jax.Array:
    rows, columns = (jax.lax.broadcasted_iota(np.int32, (size, width), axis) for axis in (0, 1))
    return (rows == first + columns).astype(dtype)


@functools.partial(jit, static_argnums=1)
def _join_columns(blocks: list[jax.Array], columns: int) -> jax.Array:
    return jnp.concatenate(blocks, axis=1)[:, :columns]


def to_scipy(A: Products, transposed: Products) -> "LinearOperator":
    from scipy.sparse.linalg import LinearOperator

    def matmat(matrix: Products, block: np.ndarray) -> np.ndarray:
        """Since 1.18, SciPy passes a stack of blocks, of shape (..., n, k), as it is."""
        columns = np.moveaxis(np.asarray(block), -2, 0)
        product = interface.multiply(matrix, columns.reshape(len(columns), -1))
        return np.moveaxis(
            np.array(processes.to_host(product)).reshape(-1, *columns.shape[1:]), 0, -2
        )

    def matvec(matrix: Products, vector: np.ndarray) -> np.ndarray:
        """Likewise a stack of vectors, of shape (..., n)."""
        if np.size(vector) > matrix.shape[1]:
            return matmat(matrix, vector[..., None])[..., 0]
        return np.array(processes.to_host(interface.multiply(matrix, np.ravel(np.asarray(vector)))))

    return LinearOperator(
        A.shape,
        matvec=functools.partial(matvec, A),
        matmat=functools.partial(matmat, A),
        rmatvec=functools.partial(matvec, transposed),
        rmatmat=functools.partial(matmat, transposed),
        dtype=A.dtype,
    )


def to_lineax(A: Products, positive_semidefinite: bool) -> "lineax.AbstractLinearOperator":
    try:
        import lineax
    except ImportError as error:
        raise ImportError("to_lineax() needs the lineax package: pip install lineax") from error
    if not A.traceable:
        raise TypeError(
            "lineax traces its operators, but this one's products run from the host. "
            "Use hvp.cg or to_scipy()."
        )
    is_semidefinite = positive_semidefinite or A._traits().is_semidefinite()
    return lineax.FunctionLinearOperator(
        jax.tree_util.Partial(interface.multiply, A),
        jax.ShapeDtypeStruct(A.shape[:1], A.dtype),
        tags=lineax.positive_semidefinite_tag if is_semidefinite else lineax.symmetric_tag,
    )
