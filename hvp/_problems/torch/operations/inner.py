"""Functions whose derivatives fail only in a loss that differentiates inside.

From the third derivative on, PyTorch holds the saved statistics of a layer, batch or instance
norm constant. The other norms are here because their backward operations have no translation.
"""

# ruff: noqa: A002

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from hvp._problems.torch.operations.plain import Spelling, Tensor, determinant, wide


def _standardized(x: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    centered = wide(x) - wide(x).mean(axes, keepdim=True)
    return centered * (centered.square().mean(axes, keepdim=True) + eps).rsqrt()


def _affine(x: Tensor, weight: Tensor, bias: Tensor, later_axes: int = 0) -> Tensor:
    spread = (..., *[None] * later_axes)
    x = x if weight is None else x * weight[spread]
    return x if bias is None else x + bias[spread]


def layer_norm(
    input: Tensor,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: bool,
) -> Tensor:
    return _affine(_standardized(input, [*range(-len(normalized_shape), 0)], eps), weight, bias)


def rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
    x = wide(input)
    squares = x.square().mean([*range(-len(normalized_shape), 0)], keepdim=True)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    return _affine(x * (squares + eps).rsqrt(), weight, None)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: bool,
) -> Tensor:
    y = _standardized(input.reshape(len(input), num_groups, -1), [2], eps)
    return _affine(y.reshape(input.shape), weight, bias, input.ndim - 2)


def batch_norm(
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor = None,
    bias: Tensor = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if training:
        y = _standardized(input, [0, *range(2, input.ndim)], eps)
    else:
        scale = (wide(running_var) + eps).rsqrt()
        centered = _affine(wide(input), None, -running_mean, input.ndim - 2)
        y = _affine(centered, scale, None, input.ndim - 2)
    return _affine(y, weight, bias, input.ndim - 2)


def instance_norm(
    input: Tensor,
    running_mean: Tensor = None,
    running_var: Tensor = None,
    weight: Tensor = None,
    bias: Tensor = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if use_input_stats:
        return group_norm(input, input.shape[1], weight, bias, eps)
    return batch_norm(input, running_mean, running_var, weight, bias, eps=eps)


def transposed_convolution(convolve: Any) -> Spelling:
    """With `output_padding`, PyTorch's third derivative raises."""

    def run(
        input: Tensor,
        weight: Tensor,
        bias: Tensor = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Any:
        cuts, extras = (
            np.broadcast_to(n, weight.ndim - 2).tolist() for n in (padding, output_padding)
        )
        if not any(extras):
            return NotImplemented
        whole = convolve(input, weight.to(input.dtype), None, stride, 0, 0, groups, dilation)
        edges = [n for cut, extra in zip(cuts, extras, strict=True) for n in (extra - cut, -cut)]
        return _affine(functional.pad(whole, edges[::-1]), None, bias, len(cuts))

    return run


def slogdet(*args: Any, **kwargs: Any) -> Any:
    """In forward mode, PyTorch holds the factors of a determinant or a solve constant."""
    if len(args) != 1 or kwargs or args[0].is_complex():
        return NotImplemented
    sign = torch.linalg.slogdet(args[0].detach()).sign
    pivots = torch.linalg.lu(args[0]).U.diagonal(0, -2, -1)
    return torch.return_types.linalg_slogdet((sign, pivots.abs().log().sum(-1)))


def logdet(input: Tensor) -> Tensor:
    sign, size = slogdet(input)
    return sign.log() + size


def any_determinant(input: Tensor) -> Tensor:
    if input.shape[-1] <= 3:
        return determinant(input)
    sign, size = slogdet(input)
    return sign * size.exp()


def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    if B.ndim == 1 or B.shape == A.shape[:-1]:
        return (A.inverse() @ B[..., None])[..., 0]
    return A.inverse() @ B if left else B @ A.inverse()
