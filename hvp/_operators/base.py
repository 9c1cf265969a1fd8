"""`LinearMap` and `Operator`: what users may call. `expressions` computes what they build."""

from typing import TYPE_CHECKING, Any, Self, overload

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators import exports, expressions, interface
from hvp._operators.expressions import fold
from hvp._operators.operations import (
    Composition,
    Congruence,
    DiagonalShift,
    Operation,
    Scaling,
    Shift,
    Sum,
    read_scalar,
)
from hvp._operators.products import BuiltIn, Products, by_vector, call_on_flat
from hvp._params.diagonals import is_diagonal, read_diagonal
from hvp._params.forms import ArrayForm
from hvp._params.selection import subspace
from hvp._params.space import Vector
from hvp._params.trees import is_array
from hvp._runtime.caches import jit
from hvp._runtime.tensors import in_the_form_of, tensors_in, to_arrays
from hvp._runtime.types import Array, PyTree, Scalar, Wrt

if TYPE_CHECKING:
    import lineax
    from scipy.sparse.linalg import LinearOperator


class LinearMap(Products):
    """An m × n matrix M that is known through its products M·v. It need not be symmetric.

    `A @ B` of two operators is one. For a map of your own, write a subclass as for `Operator`.
    Its transpose comes from differentiating `matvec`, unless you also define `rmatvec`.

    Solvers need a symmetric matrix: `as_operator(M @ M.T)` declares one.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> class Differences(LinearMap):
        ...     n: int
        ...
        ...     @property
        ...     def shape(self):
        ...         return (self.n - 1, self.n)
        ...
        ...     def matvec(self, v):
        ...         return jnp.diff(v)
        >>> Differences(3).T @ jnp.ones(2)
        Array([-1.,  0.,  1.], dtype=float32)
    """

    __array_ufunc__ = None  # makes NumPy scalars and arrays defer to the reflected methods

    def rmatvec(self, u: jax.Array) -> jax.Array:
        """Mᵀ·u for one flat vector. A subclass may define this, and its users write `M.T @ u`."""
        if not self.traceable:
            raise TypeError(f"{type(self).__name__} is not traceable, so .T needs its rmatvec.")
        # Unlike `linear_transpose`, this takes loops and custom derivatives too.
        return jax.vjp(self.matvec, jnp.zeros(self.shape[1], self.dtype))[1](u)[0]

    @property
    def T(self) -> "LinearMap":
        """The transpose."""
        return _Transposed(self)

    def __matmul__(self, v: PyTree) -> Any:
        """The product with a flat vector, a tree or an `(n, k)` block, or lazily with a map."""
        if isinstance(v, LinearMap):
            return _applied(Composition(), self, v)
        return interface.multiply(self, v)

    def __rmatmul__(self, v: PyTree) -> Any:
        if tensors_in(v):
            return in_the_form_of(v, self.__rmatmul__(to_arrays(v)))
        rows = self.shape[0]
        if is_array(v) and v.ndim == 2 and not self._image.is_shaped_like_params(v):
            if v.shape[1] != rows:
                raise ValueError(
                    f"V @ A needs V of shape (k, {rows}), one vector a row, but V has shape "
                    f"{v.shape}. For vectors in columns, write A @ V."
                )
            return self.T.matmat(v.T).T
        return self.T @ v

    def matmat(self, block: Array) -> jax.Array:
        """The product with each column of an `(n, k)` array, in one call."""
        if tensors_in(block):
            return in_the_form_of(block, self.matmat(to_arrays(block)))
        size = self.shape[1]
        if not is_array(block) or block.ndim != 2 or block.shape[0] != size:
            found = f"has shape {block.shape}" if is_array(block) else "is not an array"
            raise ValueError(
                f"block must have shape ({size}, k), one vector a column, but {found}."
            )
        return self @ block

    @overload
    def __add__(self: "Operator", other: "Operator") -> "Operator": ...  # type: ignore[misc]
    @overload
    def __add__(self, other: "LinearMap") -> "LinearMap": ...
    def __add__(self, other: "LinearMap") -> "LinearMap":
        if not isinstance(other, LinearMap):
            raise TypeError(
                f"Only an Operator or a LinearMap can be added to one, not a "
                f"{type(other).__name__}. Use A.shift(s) for A + sI, and as_operator for a matrix."
            )
        return _applied(Sum(), self, other)

    def __radd__(self, other: Any) -> Any:
        # Python's `sum` starts from 0.
        return self if type(other) in (int, float) and other == 0 else self + other

    def __sub__(self, other: "LinearMap") -> Any:
        return self + (-other if isinstance(other, LinearMap) else other)

    def __neg__(self) -> Any:
        return self * -1.0

    def __mul__(self, factor: Scalar) -> Any:
        return _applied(Scaling(read_scalar(factor, self.dtype, "An operator's factor")), self)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Scalar) -> Any:
        least = float(np.finfo(self.dtype).tiny)
        return self * _reciprocal(read_scalar(divisor, self.dtype, "An operator's divisor", least))

    def to_dense(self) -> jax.Array:
        """The matrix as an array, from one product a column. Refused above 16,384² entries."""
        return exports.to_dense(self)

    def to_scipy(self) -> "LinearOperator":
        """A `scipy.sparse.linalg.LinearOperator`. Each product passes through the host."""
        return exports.to_scipy(self, self.T)

    def _name(self) -> str:
        name = type(self).__name__
        is_ours = isinstance(self, BuiltIn) and name.startswith("_")
        return ("Operator" if isinstance(self, Operator) else "LinearMap") if is_ours else name

    def __repr__(self) -> str:
        return f"{self._name()}(shape={self.shape}, dtype={self.dtype}, eps={self.eps:.0e})"


class Operator(LinearMap):
    """A symmetric n × n matrix A that is known through its products A·v.

    `Hessian` and `as_operator` make one. For a matrix of your own, write a subclass with `shape`
    and `matvec`, and list its data as the fields of a dataclass. Every solver then takes it. You
    may also set `dtype`, `eps` and `traceable`, which by default follow from the fields.

    An operator is a pytree whose leaves are its arrays. Do not change it once it is made, and pass
    it to `jax.jit` as an argument rather than closing over it.

    Fields that hold arrays or operators are traced, and the rest are static. Matmuls in `matvec`
    default to true float32. A subclass is not checked for symmetry. A sum of float32 and float64
    operators is float64.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> class Diagonal(Operator):
        ...     d: jax.Array
        ...
        ...     @property
        ...     def shape(self):
        ...         return (len(self.d),) * 2
        ...
        ...     def matvec(self, v):
        ...         return self.d * v
        >>> Diagonal(jnp.array([1.0, 2.0])).shift(1.0) @ jnp.ones(2)
        Array([2., 3.], dtype=float32)
    """

    def _checked_shape(self) -> tuple[int, int]:
        rows, columns = super()._checked_shape()
        if rows != columns:
            raise ValueError(
                f"An Operator is square, but {self._name()}.shape is {(rows, columns)}. Derive "
                "it from LinearMap instead."
            )
        return rows, columns

    def rmatvec(self, u: jax.Array) -> jax.Array:
        """The same as `matvec`."""
        return self.matvec(u)

    @property
    def T(self) -> Self:
        """The transpose, which is the operator itself."""
        return self

    def flatten(self, tree: PyTree) -> jax.Array:
        """The entries of a tree that count, as an array of shape `(n,)`."""
        space = self._space
        arrays, form = space.accept(tree, "tree")
        if space.is_flat_already(form, arrays) and space.layout.mesh is None:
            return arrays[0]
        return space.from_vector(space.from_accepted(form, arrays), ArrayForm.FLAT)

    def unflatten(self, vector: Array) -> PyTree:
        """A flat vector as a tree like the parameters, zero in the entries that do not count."""
        inner, _ = self._space.to_vector(vector, "vector")
        return self._space.from_vector(inner, self._space.template)

    def shift(self, s: Scalar | PyTree) -> "Operator":
        """A + sI, or A + diag(s) for a flat vector or a tree like params whose leaves broadcast."""
        if is_diagonal(s):
            return diagonally_shifted(self, read_diagonal(self._space, s, "The shift s"))
        return _SymmetricExpression(Shift(read_scalar(s, self.dtype, "The shift s")), self)

    def scaled(self, d: Scalar | PyTree) -> "Operator":
        """diag(d)·A·diag(d), with d in any form that `shift` takes.

        For d = 1/√p, it has the eigenvalues of diag(p)⁻¹·A. So it is a preconditioned matrix if p
        is what an optimizer divides by, and a mass-weighted one if p holds masses.
        """
        if is_diagonal(d):
            return diagonally_scaled(self, read_diagonal(self._space, d, "The scale d"))
        factor = Scaling(read_scalar(d, self.dtype, "The scale d"))
        return _SymmetricExpression(factor, _SymmetricExpression(factor, self))

    def block(self, wrt: Wrt) -> "Operator":
        """The rows and columns that `wrt` selects, such as one layer's.

        All blocks share this operator's linearization and its compiled product.
        """
        return _Block(interface.in_full_range(self), subspace(self._space, to_arrays(wrt)))

    def to_lineax(self, *, positive_semidefinite: bool = False) -> "lineax.AbstractLinearOperator":
        """A symmetric `lineax` operator on flat vectors.

        `lineax.CG` takes only a positive semidefinite one. An `EmpiricalFisher` is known to be,
        also after sums and positive shifts and factors. Declare any other, such as a `GaussNewton`
        with a convex criterion, with `positive_semidefinite=True`.
        """
        return exports.to_lineax(self, positive_semidefinite)

    def __repr__(self) -> str:
        return f"{self._name()}(n={self.shape[0]:,}, dtype={self.dtype}, eps={self.eps:.0e})"


_reciprocal = jit(lambda x: 1 / x)


# Each of these gives the public methods to a kind of matrix that the methods above build.


class _Expression(expressions.Expression, LinearMap):
    @property
    def T(self) -> Any:
        def transposed(operation: Operation, *operands: LinearMap) -> LinearMap:
            is_reversed = isinstance(operation, Composition)
            return _applied(operation, *(reversed(operands) if is_reversed else operands))

        return fold(self._parts, lambda x: x.T, transposed)


class _SymmetricExpression(expressions.Expression, Operator):
    pass


class _Block(expressions.Block, Operator):
    pass


class _Transposed(BuiltIn, LinearMap):
    def __init__(self, inner: LinearMap) -> None:
        self._inner, self._space, self._image = inner, inner._image, inner._space

    @by_vector
    def _apply(self, vector: Vector) -> Vector:
        name = f"{self._inner._name()}.rmatvec"
        return call_on_flat(self._inner.rmatvec, name, self._space, self._image, vector)

    @property
    def T(self) -> LinearMap:
        return self._inner


def _applied(operation: Operation, *operands: LinearMap) -> Any:
    are_symmetric = all(isinstance(operand, Operator) for operand in operands)
    is_symmetric = are_symmetric and not isinstance(operation, Composition)
    return (_SymmetricExpression if is_symmetric else _Expression)(operation, *operands)


def diagonally_shifted(A: Operator, diagonal: Vector) -> Operator:
    return _SymmetricExpression(DiagonalShift(diagonal), A)


def diagonally_scaled(A: Operator, diagonal: Vector) -> Operator:
    return _SymmetricExpression(Congruence(diagonal, A._space), interface.in_full_range(A))
