"""The Hessian, the Gauss-Newton matrix and the empirical Fisher matrix as operators."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal, Self, TypeVar

import jax

from hvp._compiler.frontend.emptiness import refuse_by_value
from hvp._compiler.kernels.trust import with_checks_last
from hvp._compiler.options import Curvature, Method, Options, Precision
from hvp._operators.batches.resident import Resident
from hvp._operators.batches.streamed import Streamed
from hvp._operators.measuring import measure_noise
from hvp._operators.planned import Planned, Source
from hvp._operators.sources import Compiled, Hosted, OneBatch
from hvp._problems.batches.problem import BatchProblem, Data, no_batches_error
from hvp._problems.frameworks import problem_of
from hvp._problems.options import read_options
from hvp._problems.protocol import NotCompiled
from hvp._runtime.types import Function, PyTree, Scalar, Wrt

Matrix = TypeVar("Matrix", bound=Planned)
Decorated = TypeVar("Decorated", bound=Callable[..., Any])


def _on_batch(
    functions: dict[str, Function], params: PyTree, args: Sequence[Any], wrt: Wrt, options: Options
) -> Source:
    def build() -> Source:
        try:
            source: Source = problem_of(functions, params, wrt, options).on_batch(args, OneBatch)
        except NotCompiled as instead:
            source = Hosted(instead.host())
        refuse_by_value(source.value, lambda: source.gradient, args, [*functions][-1])
        source.spare_the_gradient()
        source.try_float16()
        return source

    return with_checks_last(build)


def _from_batches(
    cls: type[Matrix],
    functions: dict[str, Function],
    params: PyTree,
    batches: Iterable[PyTree],
    *,
    args: Sequence[Any] = (),
    reduction: Literal["mean", "sum"] = "mean",
    weight: Callable[[PyTree], Scalar] | None = None,
    sharding: jax.NamedSharding | None = None,
    wrt: Wrt = None,
    precision: Precision = "auto",
    memory_limit: int | str | None = None,
    has_aux: bool = False,
    method: Method = "autodiff",
) -> Matrix:
    options = read_options(cls._kind, precision, memory_limit, has_aux, method, True)

    def build(problem: BatchProblem, options: Options) -> Compiled:
        if problem.batches.is_loader:
            return Streamed(problem, options)
        if not (listed := list(problem.read())):
            raise no_batches_error()
        try:
            return Resident(problem, listed, options)
        except MemoryError:
            problem.batches.freeze()
            return Streamed(problem, options, ", because they do not fit on the device")

    def compiled_or_hosted() -> Source:
        data = Data(batches, args, reduction, weight, sharding)
        try:
            source: Source = problem_of(functions, params, wrt, options).over_batches(data, build)
        except NotCompiled as instead:
            source = Hosted(instead.host())
        if data.weigher:
            source.plan = replace(source.plan, notes=(*source.plan.notes, data.weigher.note))
        return source

    Planned.__init__(A := cls.__new__(cls), with_checks_last(compiled_or_hosted))
    return A


def _with_batch_options(method: Decorated) -> Decorated:
    """Shows in `help` the keywords that `**options` stands for."""
    own, shared = inspect.signature(method), inspect.signature(_from_batches)
    leading = [p for p in own.parameters.values() if p.kind is not p.VAR_KEYWORD]
    keywords = [p for p in shared.parameters.values() if p.kind is p.KEYWORD_ONLY]
    method.__signature__ = own.replace(parameters=leading + keywords)  # type: ignore[attr-defined]
    return method


class Hessian(Planned):
    """H = ∇²loss(params, *args), as an operator.

    A product H·v is the derivative of the gradient along v, after Pearlmutter, "Fast exact
    multiplication by the Hessian" (1994). The gradient is linearized once, here, and each product
    runs only the linear part. The operator is a snapshot of the parameters and data, and can be
    built and used inside `jit`.

    Args:
        loss, params, *args, wrt, has_aux, method: As for `hvp`.
        precision: "highest" is true float32 throughout. "mixed" linearizes in true float32 and
            runs products on TF32 tensor cores. "fast" runs them in scaled float16. "auto" is
            "mixed", but a large job takes float16 if a trial shows that it is about as accurate.
            None follows JAX's setting. Solvers certify their results against true float32 in any
            case. float64 parameters ignore this.
        memory_limit: Bytes, or text such as "6GiB". By default, most of the device's memory.

    Example:
        >>> import jax.numpy as jnp
        >>> H = Hessian(lambda w: jnp.sum(w**3), jnp.array([1.0, 2.0]))
        >>> H @ jnp.ones(2)
        Array([ 6., 12.], dtype=float32)
    """

    _kind = Curvature.HESSIAN

    def __init__(
        self,
        loss: Function,
        params: PyTree,
        *args: Any,
        wrt: Wrt = None,
        precision: Precision = "auto",
        memory_limit: int | str | None = None,
        has_aux: bool = False,
        method: Method = "autodiff",
    ) -> None:
        options = read_options(self._kind, precision, memory_limit, has_aux, method)
        source = _on_batch({"loss": loss}, params, args, wrt, options)
        if method == "finite_difference":
            source.plan = replace(source.plan, eps=measure_noise(Planned(source)))
        super().__init__(source)

    @classmethod
    @_with_batch_options
    def from_batches(
        cls,
        loss: Function,
        params: PyTree,
        batches: Iterable[PyTree],
        **options: Any,
    ) -> Self:
        """Σ wᵢ·Hᵢ / Σ wᵢ, where Hᵢ is the Hessian of `loss(params, batchᵢ, *args)`.

        Solvers take few passes and give `.data_stderr` also for shifts, factors, scalings, blocks
        and sums of it. A sum of two operators over batches is one opaque matrix to them.

        Args:
            batches: A list that fits in memory stays on the device. Anything else that can be
                iterated again and again (a PyTorch `DataLoader`) is streamed for each product, and
                must give the same examples each time; the operator is then not `.traceable`.
            args: Further arguments, the same for all batches.
            reduction: "mean" is right for a loss that averages over its batch, and "sum" (Σ Hᵢ)
                for one that sums.
            weight: Gives wᵢ from a batch. By default it is the count that the loss divides by,
                such as that of the real tokens, or else the leading size of the batch's arrays.
            sharding: Splits each batch's leading axis over a mesh. With several processes, each
                then passes its own batches, and those at the same position are joined into one.
            precision: Under "auto", a large job also tries to linearize in split precision.
            method: "pytorch" is as for `hvp`.
        """
        return _from_batches(cls, {"loss": loss}, params, batches, **options)


class GaussNewton(Planned):
    """G = Jᵀ·∇²criterion·J, where J is the Jacobian of `forward(params, *args)`.

    It is the Hessian without the curvature of the model itself, and its products are those of
    Schraudolph, "Fast curvature matrix-vector products for second-order gradient descent" (2002).
    For squared error and softmax cross-entropy it is the Fisher matrix. It is positive semidefinite
    when `criterion(outputs, *args)` is convex in the outputs. The options are those of `Hessian`;
    with `has_aux`, `forward` returns `(outputs, aux)`.

    Example:
        >>> import jax.numpy as jnp
        >>> G = GaussNewton(jnp.square, lambda out: jnp.sum(out**2) / 2, jnp.array([1.0, 2.0]))
        >>> G @ jnp.ones(2)
        Array([ 4., 16.], dtype=float32)
    """

    _kind = Curvature.GAUSS_NEWTON

    def __init__(
        self,
        forward: Function,
        criterion: Function,
        params: PyTree,
        *args: Any,
        wrt: Wrt = None,
        precision: Precision = "auto",
        memory_limit: int | str | None = None,
        has_aux: bool = False,
        method: Method = "autodiff",
    ) -> None:
        options = read_options(self._kind, precision, memory_limit, has_aux, method)
        functions = {"forward": forward, "criterion": criterion}
        super().__init__(_on_batch(functions, params, args, wrt, options))

    @classmethod
    @_with_batch_options
    def from_batches(
        cls,
        forward: Function,
        criterion: Function,
        params: PyTree,
        batches: Iterable[PyTree],
        **options: Any,
    ) -> Self:
        """As `Hessian.from_batches`. Both functions take the batch as their second argument."""
        return _from_batches(
            cls, {"forward": forward, "criterion": criterion}, params, batches, **options
        )


class EmpiricalFisher(Planned):
    """F = (1/N)·Σᵢ ∇ℓᵢ·∇ℓᵢᵀ, where `losses(params, *args)` returns the N losses ℓᵢ.

    No gradient of a single example is formed. `.value` and `.gradient` are those of the mean loss,
    and the options are those of `Hessian`. F is not the Fisher matrix, which `GaussNewton` gives:
    see Kunstner, Balles and Hennig, "Limitations of the empirical Fisher approximation for natural
    gradient descent" (2019).

    Example:
        >>> import jax.numpy as jnp
        >>> F = EmpiricalFisher(lambda w, x: x @ w, jnp.zeros(2), jnp.array([[2.0, 0], [0, 4]]))
        >>> F @ jnp.ones(2)
        Array([2., 8.], dtype=float32)
    """

    _kind = Curvature.EMPIRICAL_FISHER

    def __init__(
        self,
        losses: Function,
        params: PyTree,
        *args: Any,
        wrt: Wrt = None,
        precision: Precision = "auto",
        memory_limit: int | str | None = None,
        has_aux: bool = False,
        method: Method = "autodiff",
    ) -> None:
        options = read_options(self._kind, precision, memory_limit, has_aux, method)
        super().__init__(_on_batch({"losses": losses}, params, args, wrt, options))

    @classmethod
    @_with_batch_options
    def from_batches(
        cls,
        losses: Function,
        params: PyTree,
        batches: Iterable[PyTree],
        **options: Any,
    ) -> Self:
        """As `Hessian.from_batches`, for `losses(params, batch, *args)`."""
        return _from_batches(cls, {"losses": losses}, params, batches, **options)
