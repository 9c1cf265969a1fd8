"""Functions whose second derivatives PyTorch gets wrong, or gives as NaN where they exist."""

# ruff: noqa: A002

import inspect
import math
from typing import Any

import torch
from torch.nn import functional

from hvp._problems.torch.operations.plain.common import Spelling, Tensor, length, wide


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def with_a_weight(norm: Any) -> Spelling:
    """With a bias and no weight, the second derivative leaves the bias out."""
    signature = inspect.signature(norm)

    def run(*args: Any, **kwargs: Any) -> Any:
        named = signature.bind(*args, **kwargs).arguments
        if named.get("weight") is not None or named.get("bias") is None:
            return NotImplemented
        return norm(**named | {"weight": torch.ones_like(named["bias"])})

    return run


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """At 0, PyTorch's first derivative takes the left slope and its second takes the right."""
    slopes = weight.reshape(-1, *[1] * (input.ndim - 2)) if input.ndim else weight.reshape(())
    return input.where(input > 0, input * slopes.to(input.dtype))


def power(input: Any, exponent: Any) -> Any:
    """PyTorch masks its first derivatives at a base or an exponent of 0, which spoils the next."""
    is_zero = (input == 0) & (exponent >= 0)
    if input.requires_grad:  # A small fractional power truly has no second derivative at 0.
        is_zero = is_zero & ((exponent > 2) | (exponent % 1 == 0))
    base = torch.where(is_zero, 1, input)
    result = base.detach().sign() ** exponent.detach() * base.abs() ** exponent.detach()
    if exponent.is_floating_point():
        result = (
            result
            * ((exponent - exponent.detach()).nan_to_num() * base.abs().log().nan_to_num()).exp()
        )
    near_zero, term = (exponent == 0).to(result.dtype), input.where(is_zero, 0)
    for degree in range(1, 5):
        near_zero = torch.where(exponent == degree, term**degree, near_zero)
    return near_zero.where(is_zero, result)


def without_own_entries(scatter: Any, scatter_reduce: Any) -> Spelling:
    """PyTorch shares a maximum's gradient with an equal entry that `include_self` left out."""

    def run(input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, **named: Any) -> Any:
        is_extreme = reduce in ("amax", "amin") and src.is_floating_point()
        if not is_extreme or named != {"include_self": False}:
            return NotImplemented
        cleared = scatter(input, dim, index, -math.inf if reduce == "amax" else math.inf)
        return scatter_reduce(cleared, dim, index, src, reduce)

    return run


def sinc(input: Tensor) -> Tensor:
    """Near 0 it is its series, because the quotient's derivatives cancel there."""
    angle = math.pi * wide(input)
    is_near = angle.abs() < 1
    square, far, series = angle.where(is_near, 0) ** 2, angle.masked_fill(is_near, 1), 1
    for n in range(20, 0, -2):
        series = 1 - series * square / (n * (n + 1))
    return torch.where(is_near, series, far.sin() / far)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """PyTorch's second derivative overflows for a large input."""
    x = wide(input.clone() if inplace else input)
    result = x * functional.softplus(x).tanh()
    return input.copy_(result) if inplace else result


def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """PyTorch's second derivative overflows where the two are far apart."""
    return wide(torch.stack(torch.broadcast_tensors(input, other))).logsumexp(0)


def logaddexp2(input: Tensor, other: Tensor) -> Tensor:
    return logaddexp(wide(input) * math.log(2), wide(other) * math.log(2)) / math.log(2)


def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """PyTorch takes the logarithm of the cotangent, and so loses the terms where that is 0."""
    x = torch.atleast_1d(wide(input)).movedim(dim, 0)
    lowest = torch.finfo(x.dtype).min
    x = x.masked_fill(x == -math.inf, lowest)
    for doubling in range((len(x) - 1).bit_length()):
        reach = 2**doubling
        x = torch.cat([x[:reach], logaddexp(x[reach:], x[:-reach])])
    return x.masked_fill(x == lowest, -math.inf).movedim(0, dim).reshape(input.shape)


def determinant(input: Tensor) -> Any:
    """A small one is expanded in minors, since PyTorch's derivatives fail where it is singular."""
    size = input.shape[-1]
    if not 0 < size <= 3:
        return NotImplemented
    if size == 1:
        return input[..., 0, 0].clone()
    rest = input[..., 1:, :]
    minors = (torch.cat([rest[..., :i], rest[..., i + 1 :]], -1) for i in range(size))
    return sum((-1) ** i * input[..., 0, i] * determinant(x) for i, x in enumerate(minors))


def logit(input: Tensor, eps: float | None = None) -> Any:
    """It is constant beyond `eps`, but PyTorch still divides by 0 at 0 and 1."""
    if eps is None or not 0 <= eps <= 0.5:
        return NotImplemented
    x = wide(input)
    return x.masked_fill(x < eps, eps).masked_fill(x > 1 - eps, 1 - eps).logit()


def normalize(
    input: Tensor, p: float = 2, dim: Any = 1, eps: float = 1e-12, out: Any = None
) -> Any:
    if out is not None or isinstance(p, str):
        return NotImplemented
    return input / length(input, p, dim).clamp_min(eps)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    a, b = (normalize(x, 2, dim, eps) for x in torch.broadcast_tensors(x1, x2))
    return (a * b).sum(dim)


def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    size = length(input, p, [axis for axis in range(input.ndim) if axis != dim % input.ndim])
    return input * torch.where(size > maxnorm, maxnorm / (size + 1e-7), 1)
