"""PyTorch's own products, for a loss that has no translation."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hvp._problems.torch.problem import Problem, Tensor, along, derivative, exactly, second

_NORMS = (
    functional.layer_norm,
    functional.batch_norm,
    functional.instance_norm,
    functional.group_norm,
)


class _Mended(TorchFunctionMode):
    """Respells the operations whose second derivative PyTorch gets wrong."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch._weight_norm:
            return _weight_norm(*args, **kwargs)
        if function in _NORMS:
            named = inspect.signature(function).bind(*args, **kwargs).arguments
            if named.get("weight") is None and named.get("bias") is not None:
                return function(**named | {"weight": torch.ones_like(named["bias"])})
        return function(*args, **kwargs)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _run(problem: Problem, args: Sequence[Any]) -> list[list[Tensor]]:
    return problem.run(args, lambda _: _Mended())


def product(problem: Problem, args: Sequence[Any], v: Sequence[Tensor]) -> Sequence[Tensor]:
    """With the Hessian, Gauss-Newton or empirical Fisher matrix, as the functions are named."""
    params, results = list(problem.counted.values()), _run(problem, args)
    outputs, (value,) = results[0], results[-1]
    with exactly():
        if "loss" in problem.functions:
            return _curvature(value, params, v)
        tangents = along(outputs, params, v)
        if "losses" in problem.functions:
            return derivative(outputs, params, [tangents[0] / len(value)])
        return derivative(outputs, params, _curvature(value, outputs, tangents))


def jacobian_product(problem: Problem, args: Sequence[Any], v: Sequence[Tensor]) -> Tensor:
    """J·v, flat, for the first function."""
    outputs = _run(problem, args)[0]
    with exactly():
        return torch.cat([x.flatten() for x in along(outputs, list(problem.counted.values()), v)])


def transposed_product(problem: Problem, args: Sequence[Any], u: Tensor) -> Sequence[Tensor]:
    outputs = problem.run(args)[0]
    pairs = zip(u.split([output.numel() for output in outputs]), outputs, strict=True)
    with exactly():
        cotangents = [part.view_as(output).to(output) for part, output in pairs]
        return derivative(outputs, list(problem.counted.values()), cotangents)


def _curvature(value: Tensor, inputs: Sequence[Tensor], v: Sequence[Tensor]) -> Sequence[Tensor]:
    return second(derivative([value], inputs, None, create_graph=True), inputs, v)
