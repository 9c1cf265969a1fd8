"""Checking the options that solvers share, and moving them to the device explicitly."""

from typing import Any

import jax
import numpy as np

from hvp._operators import by_batch, interface
from hvp._operators.base import LinearMap, Operator, diagonally_shifted
from hvp._operators.interface import space_of
from hvp._operators.measuring import MOST_CHEAP_EPS, measured_eps, require_symmetric
from hvp._operators.wrapped import as_operator
from hvp._params.diagonals import is_diagonal, read_diagonal
from hvp._params.forms import ArrayForm, Form
from hvp._params.space import Space, Vector
from hvp._params.trees import is_array
from hvp._results.status import warn
from hvp._runtime import processes
from hvp._runtime.caches import memoize
from hvp._runtime.scalars import count as count
from hvp._runtime.scalars import flag as flag
from hvp._runtime.scalars import real as real
from hvp._runtime.scalars import seed as seed
from hvp._runtime.types import Array, PyTree, Scalar
from hvp._runtime.xla import is_top_level
from hvp._runtime.xla import is_traced as is_traced
from hvp._solvers.core.stepping import goes_by_columns

MOST_PRODUCTS = 2**30  # counters are int32
_SAMPLED_LONG_BATCHES, _SAMPLED_SHORT_BATCHES = 2, 16


def operator(a: Operator | Array, name: str = "A") -> Operator:
    if isinstance(a, Operator) or is_array(a):
        return interface.settled(as_operator(a))
    if isinstance(a, LinearMap):
        raise TypeError(
            f"{name} is a LinearMap, which need not be symmetric. If it is, as M @ M.T is, declare "
            "that with as_operator(map)."
        )
    raise TypeError(
        f"{name} must be an Operator or a square array, but is a {type(a).__name__}. Build one "
        "with Hessian(loss, params, *args) or as_operator(function, n)."
    )


def symmetric_operator(a: Operator | Array) -> Operator:
    """For a method that has no residual, and so would not notice an asymmetric Hessian."""
    require_symmetric(A := operator(a))
    return A


def budget(value: int | None, default: int, least: int = 1) -> int:
    """`max_products`, held to what a counter can reach."""
    return min(default if value is None else count(value, "max_products", least), MOST_PRODUCTS)


def switch(value: bool | jax.Array, name: str) -> jax.Array | np.bool_:
    """A flag that may be traced."""
    if isinstance(value, jax.Array) and value.shape == () and value.dtype == np.dtype(bool):
        return value if is_traced(value) else np.bool_(jax.device_get(value))
    return np.bool_(flag(value, name))


def damped(A: Operator, damping: PyTree) -> tuple[Operator, Array]:
    """An operator and a scalar that add up to A + damping, which may be a diagonal."""
    if not is_diagonal(damping):
        return A, real(damping, "damping", A.dtype)
    diagonal = read_diagonal(space_of(A), damping, "damping")
    return diagonally_shifted(A, diagonal), np.zeros((), A.dtype)


def right_hand_side(space: Space, b: PyTree) -> tuple[Vector, Form, int | None]:
    """Also gives the number of its columns, if it is a block."""
    given, form = space.to_vector(b, "b", block=True)
    columns = len(given[0]) if form is ArrayForm.BLOCK else None
    if columns == 0:
        raise ValueError(f"b has shape {b.shape}, but needs at least one column.")
    return given, form, columns


def positive(value: Scalar, name: str, dtype: np.dtype) -> Array:
    value = real(value, name, dtype)
    if isinstance(value, np.ndarray) and value <= 0:
        raise ValueError(f"{name} must be positive, but is {value}.")
    return value


def tolerance(tol: Scalar | None, A: Operator) -> Array:
    """By default eps^(2/3), which leaves a third of the digits for rounding to use up."""
    return real(least_noise(A) ** (2 / 3) if tol is None else tol, "tol", A.dtype, least=0)


def least_noise(A: Operator) -> float:
    """The eps of the most accurate products that a solver can get."""
    return (interface.exact(A) or A).eps


def own_noise(A: Operator, width: int | None, may_read_all: bool = False) -> float:
    """The eps of its own products, in blocks of that width.

    Outside jit it is measured, on as many batches as pay.
    """
    if not is_top_level() or interface.exact(A) is None:
        return A.eps
    is_long, width = interface.traits_of(A).is_own_program, None if goes_by_columns(A) else width
    if by_batch.batch_count(A) and (is_long or not may_read_all):
        A = by_batch.sample_of(A, _SAMPLED_LONG_BATCHES if is_long else _SAMPLED_SHORT_BATCHES)
    return measured_eps(A, width)


def reliable(A: Operator, width: int | None, may_read_all: bool = False) -> Operator:
    """With true products in place of its own, if those round too badly."""
    rounds_badly = own_noise(A, width, may_read_all) > max(MOST_CHEAP_EPS, least_noise(A))
    return (rounds_badly and interface.exact(A)) or A


def is_below_noise(tol: Array, A: Operator) -> bool:
    return bool(tol < np.array(least_noise(A), A.dtype))


def noise_advice(A: Operator, option: str = "tol") -> str:
    eps = least_noise(A)
    remedy = "use float64 parameters" if eps < 1e-5 else 'build it with precision="highest"'
    remedy = "" if A.dtype == np.float64 else f", or {remedy}"
    return f"The operator's products have a noise of eps={eps:.0e}: raise {option}{remedy}."


def on_device(tree: PyTree, space: Space | None = None) -> PyTree:
    """Move the NumPy leaves in explicit transfers, which a transfer guard allows.

    If the space is sharded, each of its devices gets a copy.
    """
    everywhere = space.layout.sharding() if space and space.layout.is_concrete else None
    settings: Any = jax.config
    place = everywhere, settings.jax_default_device, settings.jax_enable_x64
    is_remembered = is_top_level() and jax.sharding.get_abstract_mesh().empty

    def move(leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array):
            return leaf
        if is_remembered and is_array(leaf) and leaf.size <= 2:
            return _option_on_device(leaf.tobytes(), leaf.dtype, leaf.shape, place)
        return jax.device_put(leaf, everywhere)

    return jax.tree.map(move, tree)


@memoize
def _option_on_device(
    content: bytes, dtype: np.dtype, shape: tuple[int, ...], place: tuple[Any, ...]
) -> jax.Array:
    """Options seldom change between calls, and each transfer takes as long as a small product."""
    return jax.device_put(np.frombuffer(content, dtype).reshape(shape), place[0])


def fetch(*arrays: PyTree) -> PyTree:
    """The arrays on the host, in one transfer, or None under jit and vmap."""
    if is_traced(arrays):
        arrays = jax.lax.stop_gradient(arrays)  # under `grad` alone, this uncovers the values
    return None if is_traced(arrays) else processes.to_host(arrays)


def warn_of_nan(A: Operator, text: str, ok: jax.Array | bool = False) -> None:
    """Unless `ok` is true or not known yet, warn and say where the NaN may come from."""
    if (fetched := fetch(ok)) and not fetched[0]:
        A = jax.lax.stop_gradient(A) if is_traced(A) else A
        warn(text, "" if is_traced(A) else interface.traits_of(A).non_finite_hint())


def temporaries(A: Operator, count: int) -> int:
    """The room, in vectors, for some temporaries that XLA makes for one piece after another."""
    return count * max(space_of(A).piece_bytes) // space_of(A).vector_bytes


def spare_vectors(A: Operator) -> int:
    """How many vectors the memory limit leaves room for."""
    spare = interface.traits_of(A).spare_bytes
    return MOST_PRODUCTS if spare is None else spare // space_of(A).vector_bytes


def affordable_vectors(A: Operator) -> int:
    """How many vectors to spend on speed alone: those that fit, or 2 GiB where no limit is set."""
    spare = interface.traits_of(A).spare_bytes
    return (2**31 if spare is None else spare) // space_of(A).vector_bytes
