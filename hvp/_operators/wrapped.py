"""`as_operator`: an array, a function or a map as an `Operator`."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from hvp._compiler.backend import Program
from hvp._compiler.frontend.written import Written
from hvp._operators import interface
from hvp._operators.base import LinearMap, Operator
from hvp._operators.contents import reaches_a_matrix
from hvp._operators.expressions import Wrapper
from hvp._operators.fields import Fields
from hvp._operators.measuring import GROSS_ASYMMETRY, measure_asymmetry
from hvp._operators.products import BuiltIn, by_vector
from hvp._operators.traits import Traits
from hvp._params.forms import ArrayForm, Form, require_real
from hvp._params.selection import space_of
from hvp._params.space import Space, Vector
from hvp._params.trees import take_apart
from hvp._problems.contents import of_one_call
from hvp._results.checkpoints import Contents
from hvp._runtime.caches import jit
from hvp._runtime.checksums import checksum
from hvp._runtime.noise import rounding_noise
from hvp._runtime.types import Array, PyTree
from hvp._runtime.xla import is_top_level


def as_operator(
    a: Array | Callable[[PyTree], PyTree] | LinearMap,
    n: int | None = None,
    *,
    like: PyTree = None,
    dtype: DTypeLike | None = None,
    eps: float | None = None,
    traceable: bool = True,
) -> Operator:
    """The operator v ↦ A·v, for a symmetric A that is given as an array, a function or a map.

    Symmetry is checked: an array entry by entry, and a function or a map with three products,
    except under `jit`. A function is traced now, so the operator is a snapshot of what it reads.

    The three products may be asymmetric by 5%, or by ten times `eps`. Give `eps` for a function
    that multiplies by an operator with cheap products.

    Args:
        a: A square array, a function of one vector, a square `LinearMap` such as `M @ M.T`, or an
            `Operator`, which is returned as it is.
        n: The length of the flat vectors that a function takes.
        like: Instead of `n`, a tree of the form that the function takes and returns. With an
            array, it lets the operator take such trees.
        dtype: float32 or float64. By default that of the array or of `like`, else float32.
        eps: The relative noise of one product, if it is above the dtype's rounding.
        traceable: False for a function that JAX cannot trace, such as one written in NumPy.
            Solvers then call it from the host.

    Example:
        >>> import jax.numpy as jnp
        >>> as_operator(jnp.flip, 3) @ jnp.array([1.0, 2.0, 3.0])
        Array([3., 2., 1.], dtype=float32)
    """
    if isinstance(a, LinearMap):
        if any(option is not None for option in (n, like, dtype, eps)):
            kind = "an Operator" if isinstance(a, Operator) else "a LinearMap"
            raise TypeError(f"a is {kind} already, so n, like, dtype and eps cannot be set.")
        return a if isinstance(a, Operator) else _probed(_Declared(a), "map")
    if n is not None and (isinstance(n, bool) or not isinstance(n, numbers.Integral) or n < 1):
        raise ValueError(f"n must be a positive integer, but is {n!r}.")
    if eps is not None and not (isinstance(eps, numbers.Real) and 0 < float(eps) < 1):
        raise ValueError(f"eps must be a number between 0 and 1, but is {eps!r}.")

    if isinstance(a, jax.Array | np.ndarray | np.generic):
        require_real(a.dtype, "a")
        if a.ndim != 2 or a.shape[0] != a.shape[1] or a.size == 0:
            raise ValueError(f"a must be a square matrix, but has shape {a.shape}.")
        if n is not None and n != a.shape[0]:
            raise ValueError(f"n is {n}, but the matrix has shape {a.shape}.")
        is_double = jax.dtypes.canonicalize_dtype(a.dtype) == np.float64
        space = _space(a.shape[0], like, np.float64 if dtype is None and is_double else dtype)
        return _Dense(a, space, float(eps or rounding_noise(space.dtype)))
    if not callable(a):
        raise TypeError(
            f"Expected an Operator, a square array or a function, but got a {type(a).__name__}."
        )
    if n is None and like is None:
        raise TypeError(
            "A function does not tell the size of its vectors: use as_operator(function, n), "
            "or as_operator(function, like=tree)."
        )
    space = _space(n, like, dtype)
    form = ArrayForm.FLAT if like is None else space.template
    noise = float(eps or rounding_noise(space.dtype))
    if not traceable:
        return _probed(_HostFunction(a, space, form, noise), "function")
    A = TracedFunction(a, space, form, noise)
    A._caller = _Caller(a) if is_top_level() and reaches_a_matrix(a) else None
    return _probed(A, "function")


def _probed(A: Operator, what: str) -> Operator:
    if is_top_level() and (asymmetry := measure_asymmetry(A)) > max(GROSS_ASYMMETRY, 10 * A.eps):
        raise ValueError(
            f"a must be symmetric, but for this {what} uᵀ(Av) and vᵀ(Au) differ by {asymmetry:.0%} "
            "of the products' size. Use (A + Aᵀ)/2 or AᵀA. If its products are that noisy, say so "
            "with eps."
        )
    return A


def _space(n: int | None, like: PyTree, dtype: DTypeLike | None) -> Space:
    if dtype is not None:
        dtype = np.dtype(dtype)
        if dtype not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float32 or float64, but is {dtype}.")
        if dtype != jax.dtypes.canonicalize_dtype(dtype):
            raise ValueError("dtype=float64 needs jax.config.update('jax_enable_x64', True).")
    if like is None:
        assert n is not None
        return Space.flat(int(n), dtype or np.float32)
    space = space_of(*take_apart(like), wrt=None, name="like")
    if n is not None and n != space.size:
        raise ValueError(f"like has {space.size} floating-point entries, but the size is {n}.")
    return replace(space, dtype=dtype or space.dtype)


class _Declared(Wrapper, Operator):
    """A square map that its user says is symmetric."""

    def __init__(self, inner: LinearMap) -> None:
        if inner.shape[0] != inner.shape[1]:
            raise ValueError(f"a must be a square map, but has shape {inner.shape}.")
        super().__init__(inner)

    def _apply(self, given: Vector, is_block: bool) -> Vector:
        inner, space = self._inner, self._space
        product = inner._apply(interface.converted(inner._space, given, space, is_block), is_block)
        return interface.converted(space, product, inner._image, is_block)


class _Dense(BuiltIn, Operator):
    def __init__(self, matrix: Array, space: Space, eps: float) -> None:
        if not isinstance(matrix, jax.Array):
            matrix = jax.device_put(np.array(matrix, space.dtype))
        self._matrix, self._space, self.eps = matrix.astype(space.dtype), space, eps
        asymmetry = _asymmetry(self._matrix)
        # Loose enough for a matrix that was itself computed in TF32.
        if not isinstance(asymmetry, jax.core.Tracer) and jax.device_get(asymmetry) > 1e-2:
            raise ValueError(
                "a must be symmetric, but a - a.T reaches "
                f"{jax.device_get(asymmetry):.2g} of its largest entry. Use (a + a.T) / 2."
            )

    @by_vector
    def _apply(self, vector: Vector) -> Vector:
        product = jnp.matmul(self._matrix, self._space.to_flat(vector), precision="highest")
        return self._space.from_flat(product)

    def _own_contents(self) -> Contents:
        return {"arrays": checksum(self._matrix)}


_asymmetry = jit(lambda a: jnp.max(jnp.abs(a - a.T)) / jnp.max(jnp.abs(a)))


def _call(
    function: Callable[[PyTree], PyTree],
    space: Space,
    form: Form,
    vector: Vector,
    name: str = "function",
) -> Vector:
    result = function(space.from_vector(vector, form))
    return space.to_vector(result, f"The {name}'s result")[0]


class _HostFunction(BuiltIn, Operator):
    def __init__(self, function: Callable[[PyTree], PyTree], space: Space, form: Form, eps: float):
        self._function, self._space, self._form, self.eps = function, space, form, eps
        self.traceable = False

    @by_vector
    def _apply(self, vector: Vector) -> Vector:
        return _call(self._function, self._space, self._form, vector)

    def _own_contents(self) -> Contents:
        return {"hidden": [self._function]}


@dataclass(frozen=True)
class _Caller:
    """A function that calls other operators, as a field that `jit` does not tell apart."""

    function: Callable[..., PyTree] = field(compare=False)


class TracedFunction(BuiltIn, Operator):
    def __init__(
        self,
        function: Callable[[PyTree], PyTree],
        space: Space,
        form: Form,
        eps: float,
        name: str = "function",
    ):
        def multiply(*vector: jax.Array) -> Sequence[jax.Array]:
            with jax.default_matmul_precision("highest"):
                return _call(function, space, form, vector, name)

        try:
            self._program, self._data = Program.trace(multiply, space.types)
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise TypeError(
                "JAX cannot trace this function, because it needs the vector's values. Write it "
                "with jax.numpy, or pass traceable=False to have it called from the host."
            ) from error
        self._space, self.eps = space, eps
        self._caller: _Caller | None = None

    @by_vector
    def _apply(self, vector: Vector) -> Vector:
        return tuple(self._program(*self._data, *vector))

    def _for_compiling(self) -> Self:
        return self if self._caller is None else self._replace(_caller=None)

    def _own_contents(self) -> Contents:
        if self._caller is not None:  # Its graph has the others' plans in it, which may change.
            return {"hidden": [self._caller.function]}
        vector = range(len(self._data), len(self._program.graph.inputs))
        written = Written(None, "", [self._program.graph], [range(vector.stop)], vector)
        return of_one_call(written, [*self._data, *(None for _ in vector)])

    def _traits(self) -> Traits:
        return Traits(callbacks=self._program.callbacks)


class TracedScalarFunction(Fields):
    """A snapshot of a function of one number, which can be passed to `jit` like an operator."""

    def __init__(self, function: Callable[[jax.Array], jax.Array], dtype: np.dtype, name: str):
        if not callable(function):
            raise TypeError(f"{name} must be a function, but is a {type(function).__name__}.")

        def value(x: jax.Array) -> list[jax.Array]:
            result = jnp.asarray(function(x))
            require_real(result.dtype, f"The result of {name}")
            if result.shape:
                raise ValueError(
                    f"{name} must give one number for one number, but gave shape {result.shape}."
                )
            return [result.astype(dtype)]

        try:
            self._program, self._data = Program.trace(value, [jax.ShapeDtypeStruct((), dtype)])
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise TypeError(f"JAX cannot trace {name}. Write it with jax.numpy.") from error

    def __call__(self, values: jax.Array) -> jax.Array:
        each = jax.vmap(lambda x: self._program(*self._data, x)[0])
        return each(values.reshape(-1)).reshape(values.shape)
