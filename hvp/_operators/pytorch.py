"""Operators of a PyTorch module: by translation if that is right, and else by PyTorch itself."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import torch

from hvp._compiler.options import Options
from hvp._compiler.planning.plan import Plan
from hvp._compiler.planning.single import single_product, value_and_gradient
from hvp._compiler.tracing.call import Call
from hvp._operators.blocks import from_host
from hvp._operators.planned import Planned
from hvp._params.selection import space_of
from hvp._params.space import Space, Vector
from hvp._params.trees import take_apart
from hvp._problems.batches.problem import no_batches_error
from hvp._problems.batches.reading import Batches
from hvp._problems.torch import double_backward
from hvp._problems.torch.adapter import Adapter, Bound
from hvp._problems.torch.own_rules import require_differentiable
from hvp._problems.torch.problem import Problem, Tensor, own_rules_in, tensors_of
from hvp._problems.torch.translation import Untranslatable
from hvp._runtime.capacity import default_memory_limit
from hvp._runtime.frames import caller_level
from hvp._runtime.noise import BFLOAT16_NOISE, rounding_noise
from hvp._runtime.tensors import share_the_gpu, to_array, to_tensor
from hvp._runtime.types import Function, PyTree, Wrt
from hvp._runtime.xla import is_top_level

Weighted = Callable[[], Iterable[tuple[Sequence[Any], float]]]
"""Gives one pass over the arguments of the loss, each with its weight."""


class Translator:
    """What the library's entry points need in place of a module and its arguments."""

    def __init__(
        self,
        functions: dict[str, Function],
        module: Any,
        wrt: Wrt,
        options: Options,
        args: Sequence[Any] = (),
    ) -> None:
        """`args` follow each batch."""
        if not is_top_level():
            raise TypeError(
                "A PyTorch module cannot be read under jit, vmap or grad. Build the operator "
                "outside them, and pass that in."
            )
        share_the_gpu()
        self._problem, self._args = Problem(functions, module, options.has_aux), args
        self._options = replace(options, has_aux=False)
        self.adapter, self.wrt = Adapter(self._problem, args), self._problem.read_wrt(wrt)
        self.space = space_of(*take_apart(self.adapter.params), self.wrt)

    @property
    def options(self) -> Options:
        """With a limit of the memory that PyTorch and other programs have left."""
        (device,) = next(iter(self.adapter.params.values())).devices()
        if (
            self._options.memory_limit
            or device.platform != "gpu"
            or not torch.cuda.is_initialized()
        ):
            return self._options
        torch.cuda.empty_cache()
        own = (device.memory_stats() or {}).get("pool_bytes", 0)
        left = int(0.9 * (torch.cuda.mem_get_info(device.local_hardware_id)[0] + own))
        step = 2 ** max(0, left.bit_length() - 4)  # so that like calls share a plan
        limit = min(default_memory_limit(device)[0], left // step * step)
        return replace(self._options, memory_limit=limit)

    def bind(self, args: Sequence[Any]) -> Bound:
        def gradient(bound: Bound) -> tuple[jax.Array, list[jax.Array]]:
            return value_and_gradient(
                self._call(bound, None),
                replace(self.options, precision="highest", method="autodiff"),
            )

        return self.adapter.bind(args, gradient)

    def call(self, args: Sequence[Any]) -> Call:
        return self._call(self.bind(args), self.wrt)

    def translated(self, args: Sequence[Any], purpose: str) -> Call:
        """`call`, for what has no way without a translation."""
        try:
            return self.call(args)
        except Untranslatable as reason:
            raise TypeError(
                f"{purpose} needs the module translated to JAX, which fails because {reason}."
            ) from reason

    def on_one_batch(
        self, args: Sequence[Any], build: Callable[[Call, Options], Planned]
    ) -> Planned:
        try:
            call = self.call(args)
        except Untranslatable as reason:
            return self.by_pytorch(lambda: [(args, 1.0)], True, reason)
        return build(call, self.options)

    def product(self, args: Sequence[Any], v: PyTree) -> PyTree:
        self.space.accept(v, "v")
        try:
            call = self.call(args)
        except Untranslatable as reason:
            return self.by_pytorch(lambda: [(args, 1.0)], True, reason) @ v
        return single_product(call, v, self.options)

    def over_batches(
        self,
        given: Iterable[PyTree],
        weight: Callable[[PyTree], Any] | None,
        is_mean: bool,
        build: Callable[[Iterable[Bound]], Planned],
    ) -> Planned:
        batches = Batches(given, "batches", may_be_one=False)
        weighted = weighted_passes(given, weight, is_mean)
        bound = _Again(lambda: (replace(self.bind(x), weight=share) for x, share in weighted()))
        try:
            return build(bound if batches.is_loader else list(bound))
        except Untranslatable as reason:
            return self.by_pytorch(weighted, is_mean, reason)

    def by_pytorch(self, weighted: Weighted, is_mean: bool, reason: Exception) -> "DoubleBackward":
        note = f"the loss runs on PyTorch's own double backward, because {reason}"
        warnings.warn(f"T{note[1:]}. That is slower.", RuntimeWarning, stacklevel=caller_level())
        passes = _Passes(self._problem, self.space, weighted, self._args, is_mean)
        return DoubleBackward(passes, self._options, note)

    def _call(self, bound: Bound, wrt: Wrt) -> Call:
        return Call(self.adapter.functions, self.adapter.params, (bound, self.adapter.fixed), wrt)


def weighted_passes(
    given: Iterable[PyTree], weight: Callable[[PyTree], Any] | None, is_mean: bool
) -> Weighted:
    batches = Batches(given, "batches", may_be_one=False)

    def weighted() -> Iterator[tuple[Sequence[Any], float]]:
        pairs = batches.with_weights(weight) if is_mean else ((x, 1.0) for x in given)
        return (((batch,), float(share)) for batch, share in pairs)

    return weighted


def probing_criterion(outputs: PyTree, *_: Any) -> Tensor:
    """A function of all outputs, by whose gradient a translation of them can be checked."""
    moving = [x.float().flatten() for x in tensors_of(outputs) if x.requires_grad]
    if not moving or len(moving) < sum(x.is_floating_point() for x in tensors_of(outputs)):
        raise TypeError("forward must return tensors, each of which depends on the parameters.")
    flat = torch.cat(moving)
    return (flat * (2 + torch.arange(len(flat), device=flat.device).float().cos())).mean()


class _Again:
    def __init__(self, start: Callable[[], Iterator[Bound]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Bound]:
        return self._start()


class _Passes:
    """Sums over the batches, by PyTorch."""

    def __init__(
        self, problem: Problem, space: Space, weighted: Weighted, args: Sequence[Any], is_mean: bool
    ) -> None:
        self.problem, self.space = problem, space
        self._weighted, self._args, self._is_mean = weighted, args, is_mean
        self._state = self._module_state()

    def value_and_gradient(self) -> tuple[jax.Array, Vector]:
        """This first pass also tests the backward rules that products will differentiate."""
        tested: set[Any] = set()

        def of_batch(args: Sequence[Any]) -> list[Tensor]:
            (value,) = self.problem.run(args)[-1]
            rules, gradient = own_rules_in(value) - tested, self.problem.gradient(value)
            if rules:
                require_differentiable(self.problem, args, rules)
                tested.update(rules)
            return [value.mean(), *gradient]

        value, *gradient = self._total(of_batch)
        return value, self._as_vector(gradient)

    def product(self, vector: Vector) -> Vector:
        v = self._as_tensors(vector)
        return self._as_vector(
            self._total(lambda args: double_backward.product(self.problem, args, v))
        )

    def outputs(self) -> jax.Array:
        """Flat. This and the two products with their Jacobian are for a single batch."""
        run = self.problem.run
        return self._total(lambda args: [torch.cat([x.flatten() for x in run(args)[0]])])[0]

    def jacobian_product(self, vector: Vector) -> jax.Array:
        v = self._as_tensors(vector)
        return self._total(lambda args: [double_backward.jacobian_product(self.problem, args, v)])[
            0
        ]

    def transposed_product(self, flat: jax.Array) -> Vector:
        self._require_unchanged()
        u = to_tensor(flat, next(iter(self.problem.counted.values())))
        return self._as_vector(
            self._total(lambda args: double_backward.transposed_product(self.problem, args, u))
        )

    def _as_tensors(self, vector: Vector) -> list[Tensor]:
        self._require_unchanged()
        tree, params = self.space.from_vector(vector, self.space.template), self.problem.counted
        return [to_tensor(tree[name], x).to(x.dtype) for name, x in params.items()]

    def _require_unchanged(self) -> None:
        if self._state != self._module_state():
            raise RuntimeError(
                "The module has changed since this operator was built, and PyTorch's own products "
                "read the module itself. Build the operator again, or from copy.deepcopy(model)."
            )

    def _total(self, of_batch: Callable[[Sequence[Any]], Sequence[Tensor]]) -> list[jax.Array]:
        sums: list[Tensor] = []
        total = 0.0
        for batch, weight in self._weighted():
            terms = [
                x.detach().to(torch.promote_types(x.dtype, torch.float32))
                for x in of_batch([*batch, *self._args])
            ]
            sums = [a + weight * b for a, b in zip(sums or [0] * len(terms), terms, strict=True)]
            total += weight
        if not sums:
            raise no_batches_error()
        return [to_array(x / total if self._is_mean else x) for x in sums]

    def _as_vector(self, leaves: Sequence[jax.Array]) -> Vector:
        return self.space.to_vector(dict(zip(self.problem.counted, leaves, strict=True)), "v")[0]

    def _module_state(self) -> list[Any]:
        module = self.problem.module
        versions = [(x.data_ptr(), x._version) for x in module.parameters()]
        return [*versions, *(part.training for part in module.modules())]


class DoubleBackward(Planned):
    traceable = False

    def __init__(self, passes: _Passes, options: Options, note: str) -> None:
        self.passes, self._space = passes, passes.space
        self.value, self.gradient = passes.value_and_gradient()
        self._is_exact, self._exact_block_size, self._trial_error = False, 0, None
        params = list(passes.problem.counted.values())
        is_narrow = any(x.element_size() < 4 for x in params)
        limit = options.memory_limit or default_memory_limit(self.value.device)[0]
        self.plan = Plan(
            device="cpu" if params[0].is_cpu else "gpu",
            mode="PyTorch's double backward",
            precision=None,
            arithmetic="16 bits" if is_narrow else str(self._space.dtype),
            eps=BFLOAT16_NOISE if is_narrow else rounding_noise(self._space.dtype),
            rewrites=(),
            memory="recompute",
            residual_bytes=0,
            peak_bytes=0,
            spare_bytes=limit // 2,  # the rest is for PyTorch
            memory_limit=limit,
            block_size=1,
            overlaps_kernels=False,
            notes=(note,),
        )

    def require_top_level(self) -> None:
        if not is_top_level():
            raise TypeError(
                "This operator's products run in PyTorch (A.traceable is False), so it cannot be "
                "used under jit, vmap or grad. Its .plan says why."
            )

    def _apply(self, vector: Vector) -> Vector:
        self.require_top_level()
        return self.passes.product(vector)

    def _apply_block(self, block: Vector) -> Vector:
        return from_host(self._apply, block)
