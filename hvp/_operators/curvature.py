"""The Hessian, the Gauss-Newton matrix and the empirical Fisher matrix as operators."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hvp._compiler.call import Call
from hvp._compiler.curvature import Curvature
from hvp._compiler.linearization import Options, linearize
from hvp._compiler.memory import read_bytes
from hvp._compiler.precision import Precision, read_precision
from hvp._operators.linearized import require_float16_range, run_each, run_once
from hvp._operators.planned import Planned
from hvp._params.space import Vector


def read_flag(flag: Any, name: str) -> bool:
    if not isinstance(flag, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, but is {flag!r}.")
    return bool(flag)


def _options(curvature: Curvature, precision: Any, memory_limit: Any, has_aux: Any) -> Options:
    return Options(
        curvature,
        read_precision(precision),
        read_bytes(memory_limit),
        read_flag(has_aux, "has_aux"),
    )


class _OneBatch(Planned):
    _dynamic = ("_residuals", "_value", "_gradient")
    _static = ("_program", "_is_half", "_space", "_plan")

    def _linearize(self, call: Call, options: Options) -> None:
        linearization, data = linearize(call, options)
        inputs = [*data, *call.arrays]
        error, self._value, self._gradient, computed = run_once(
            linearization, inputs, len(call.space.piece_shapes)
        )
        require_float16_range(error)
        self._residuals = [inputs[position] for position in linearization.shared] + computed
        self._program, self._is_half = linearization.each, linearization.is_half
        self._space, self._plan = call.space, linearization.plan

    def _apply(self, vector: Vector) -> Vector:
        return run_each(self._program, self._is_half, self._residuals, vector)


class Hessian(_OneBatch):
    """H = ∇²loss(params, *args), as an operator.

    The gradient is linearized once, here, and each product runs only the linear part. The
    operator is a snapshot of the parameters and data, and can be built and used inside `jit`.

    Args:
        loss, params, *args, wrt, has_aux: As for `hvp`.
        precision: "highest" is true float32 throughout. "mixed" linearizes in true float32 and
            runs products on TF32 tensor cores. "fast" runs them in scaled float16. None follows
            JAX's setting. float64 parameters ignore this.
        memory_limit: Bytes, or text such as "6GiB". By default, most of the device's memory.

    Example:
        >>> import jax.numpy as jnp
        >>> H = Hessian(lambda w: jnp.sum(w**3), jnp.array([1.0, 2.0]))
        >>> H @ jnp.ones(2)
        Array([ 6., 12.], dtype=float32)
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        params: Any,
        *args: Any,
        wrt: Any = None,
        precision: Precision = "mixed",
        memory_limit: int | str | None = None,
        has_aux: bool = False,
    ) -> None:
        options = _options(Curvature.HESSIAN, precision, memory_limit, has_aux)
        self._linearize(Call({"loss": loss}, params, args, wrt), options)


class GaussNewton(_OneBatch):
    """G = Jᵀ·∇²criterion·J, where J is the Jacobian of `forward(params, *args)`.

    For squared error and softmax cross-entropy this is the Fisher matrix. It is positive
    semidefinite when `criterion(outputs, *args)` is convex in the outputs. The options are those
    of `Hessian`; with `has_aux`, `forward` returns `(outputs, aux)`.
    """

    def __init__(
        self,
        forward: Callable[..., Any],
        criterion: Callable[..., Any],
        params: Any,
        *args: Any,
        wrt: Any = None,
        precision: Precision = "mixed",
        memory_limit: int | str | None = None,
        has_aux: bool = False,
    ) -> None:
        options = _options(Curvature.GAUSS_NEWTON, precision, memory_limit, has_aux)
        functions = {"forward": forward, "criterion": criterion}
        self._linearize(Call(functions, params, args, wrt), options)


class EmpiricalFisher(_OneBatch):
    """F = (1/N)·Σᵢ ∇ℓᵢ·∇ℓᵢᵀ, where `losses(params, *args)` returns the N losses ℓᵢ.

    No gradient of a single example is formed. `.value` and `.gradient` are those of the mean
    loss, and the options are those of `Hessian`.
    """

    def __init__(
        self,
        losses: Callable[..., Any],
        params: Any,
        *args: Any,
        wrt: Any = None,
        precision: Precision = "mixed",
        memory_limit: int | str | None = None,
        has_aux: bool = False,
    ) -> None:
        options = _options(Curvature.EMPIRICAL_FISHER, precision, memory_limit, has_aux)
        self._linearize(Call({"losses": losses}, params, args, wrt), options)
