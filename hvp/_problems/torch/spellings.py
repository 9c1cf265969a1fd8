"""PyTorch functions in other PyTorch operations, where their own derivatives are missing or wrong.

A replacement takes the function's own arguments. If it returns `NotImplemented`, the function
itself is to run.
"""

# ruff: noqa: A002

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp.decompositions import grid_sampler_2d
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes

from hvp._problems.torch.operations import ctc

Tensor = Any
Spelling = Callable[..., Any]


def _spelled(spelling: Spelling, *functions: Any, **harmless: Any) -> dict[Any, Spelling]:
    """Each function first runs unrecorded, to raise its own errors and to tell its result's dtype.

    `harmless` are the options with which that run changes nothing.
    """
    signature = inspect.signature(spelling)

    def replacement(function: Any) -> Spelling:
        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError:  # The call is wrong, or has an option such as `out`.
                return NotImplemented
            bound.arguments.update(harmless)
            with _disable_current_modes(), torch.no_grad():
                like = function(**bound.arguments) if harmless else function(*args, **kwargs)
            if not like.is_floating_point() or not like.numel():
                return NotImplemented
            with torch.autocast(like.device.type, enabled=False):
                result = spelling(*args, **kwargs)
            return result if result is NotImplemented else result.to(like.dtype)

        return run

    return {function: replacement(function) for function in functions}


def _wide(x: Tensor) -> Tensor:
    """PyTorch's kernels compute in at least float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _flat_at_zero(x: Tensor, exponent: float) -> Tensor:
    """A positive power, with derivatives of 0 at 0."""
    return x.masked_fill(x == 0, 1).pow(exponent).masked_fill(x == 0, 0)


def _length(x: Tensor, p: float, dim: Any = -1) -> Tensor:
    """A norm that keeps its axis. At zero, PyTorch's own has a second derivative of NaN."""
    x = _wide(x)
    if p <= 0 or p in (1, math.inf):
        return torch.linalg.vector_norm(x, p, dim, keepdim=True)
    powers = x * x if p == 2 else _flat_at_zero(x.abs(), p)
    return _flat_at_zero(powers.sum(dim, keepdim=True), 1 / p)


# PyTorch's second derivatives of these are wrong, or are NaN at points where they exist.


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _with_a_weight(norm: Any) -> Spelling:
    """With a bias and no weight, the second derivative leaves the bias out."""
    signature = inspect.signature(norm)

    def run(*args: Any, **kwargs: Any) -> Any:
        named = signature.bind(*args, **kwargs).arguments
        if named.get("weight") is not None or named.get("bias") is None:
            return NotImplemented
        return norm(**named | {"weight": torch.ones_like(named["bias"])})

    return run


def _prelu(input: Tensor, weight: Tensor) -> Tensor:
    """At 0, PyTorch's first derivative takes the left slope and its second takes the right."""
    slopes = weight.reshape(-1, *[1] * (input.ndim - 2)) if input.ndim else weight.reshape(())
    return input.where(input > 0, input * slopes.to(input.dtype))


def _power(input: Any, exponent: Any) -> Any:
    """PyTorch masks its first derivatives at a base or an exponent of 0, which spoils the next."""
    if not (input.requires_grad or exponent.requires_grad):
        return NotImplemented
    is_zero = (input == 0) & (exponent >= 0)
    if input.requires_grad:  # A small fractional power truly has no second derivative at 0.
        is_zero = is_zero & ((exponent > 2) | (exponent % 1 == 0))
    base = torch.where(is_zero, 1, input)
    result = base ** (exponent + (exponent == 0)) / base.where(exponent == 0, 1)
    near_zero, term = (exponent == 0).to(result.dtype), input.where(is_zero, 0)
    for degree in range(1, 5):
        near_zero = torch.where(exponent == degree, term**degree, near_zero)
    return near_zero.where(is_zero, result)


def _of_tensors(replacement: Spelling) -> Spelling:
    def run(*args: Any, **kwargs: Any) -> Any:
        applies = all(map(torch.is_tensor, (*args, *kwargs.values())))
        return replacement(*args, **kwargs) if applies else NotImplemented

    return run


def _without_own_entries(scatter: Any, scatter_reduce: Any) -> Spelling:
    """PyTorch shares a maximum's gradient with an equal entry that `include_self` left out."""

    def run(input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, **named: Any) -> Any:
        if reduce not in ("amax", "amin") or named != {"include_self": False} or not src.requires_grad:
            return NotImplemented
        cleared = scatter(input, dim, index, -math.inf if reduce == "amax" else math.inf)
        return scatter_reduce(cleared, dim, index, src, reduce)

    return run


def _sinc(input: Tensor) -> Tensor:
    """Near 0 it is its series, because the quotient's derivatives cancel there."""
    angle = math.pi * _wide(input)
    is_near = angle.abs() < 1
    square, far, series = angle.where(is_near, 0) ** 2, angle.masked_fill(is_near, 1), 1
    for n in range(20, 0, -2):
        series = 1 - series * square / (n * (n + 1))
    return torch.where(is_near, series, far.sin() / far)


def _logit(input: Tensor, eps: float | None = None) -> Any:
    if eps is None or not 0 <= eps <= 0.5:
        return NotImplemented
    x = _wide(input)
    return x.masked_fill(x < eps, eps).masked_fill(x > 1 - eps, 1 - eps).logit()


def _normalize(input: Tensor, p: float = 2, dim: Any = 1, eps: float = 1e-12, out: Any = None) -> Any:
    if out is not None or isinstance(p, str):
        return NotImplemented
    return input / _length(input, p, dim).clamp_min(eps)


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    a, b = (_normalize(x, 2, dim, eps) for x in torch.broadcast_tensors(x1, x2))
    return (a * b).sum(dim)


def _renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    length = _length(input, p, [axis for axis in range(input.ndim) if axis != dim % input.ndim])
    return input * torch.where(length > maxnorm, maxnorm / (length + 1e-7), 1)


# PyTorch has no second derivative of these.


def _cdist(
    x1: Tensor, x2: Tensor, p: float = 2, compute_mode: str = "use_mm_for_euclid_dist_if_necessary"
) -> Tensor:
    """It takes the way by matrix products when PyTorch does."""
    a, b = _wide(x1), _wide(x2)
    is_large = max(a.shape[-2], b.shape[-2]) > 25 and compute_mode.endswith("if_necessary")
    if p != 2 or not (is_large or compute_mode == "use_mm_for_euclid_dist"):
        return _length(a.unsqueeze(-2) - b.unsqueeze(-3), p).squeeze(-1)
    sizes = a.square().sum(-1, keepdim=True) + b.square().sum(-1).unsqueeze(-2)
    squares = sizes - 2 * a @ b.mT
    # The root of a rounding error would have a huge curvature.
    is_rounding = squares < 4 * torch.finfo(squares.dtype).eps * sizes
    return _flat_at_zero(squares.masked_fill(is_rounding, 0), 0.5)


def _pdist(input: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(input), len(input), 1, device=input.device)
    return _length(input[first] - input[second], p).squeeze(-1)


def _hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    result = (functional.hardtanh(_wide(input), -3, 3) + 3) / 6
    return input.copy_(result) if inplace else result


def _embedding(*args: Any, **kwargs: Any) -> Any:
    named = inspect.signature(functional.embedding).bind(*args, **kwargs).arguments
    return functional.embedding(**named | {"sparse": False}) if named.get("sparse") else NotImplemented


def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    if input.is_nested or input.is_floating_point() or scale_grad_by_freq:
        return NotImplemented
    words, places = input.flatten(), torch.arange(input.numel(), device=input.device)
    if input.ndim == 2:
        count, bags = len(input), places // input.shape[1]
    else:
        count = len(offsets) - include_last_offset
        starts = places.new_zeros(len(words) + 1)
        bags = starts.index_add(0, offsets, torch.ones_like(offsets).long()).cumsum(0)[:-1] - 1
    if padding_idx is not None:  # What belongs to no bag goes to a spare one.
        bags = bags.masked_fill(words == padding_idx % len(weight), count)
    rows = _wide(functional.embedding(words, weight, None, max_norm, norm_type))
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(-1, 1)
    zeros = rows.new_zeros(count + 1, weight.shape[1])
    if mode == "max":  # The first of equal entries wins.
        owners, places = bags[:, None].expand_as(rows), places[:, None].expand_as(rows)
        best = zeros.scatter_reduce(0, owners, rows, "amax", include_self=False)
        places = places.masked_fill(rows != best[bags], len(words))
        first = zeros.long().scatter_reduce(0, owners, places, "amin", include_self=False)
        rows = rows.where(places == first[bags], 0)
    sums = zeros.index_add(0, bags, rows)
    if mode == "mean":
        sums = sums / zeros[:, :1].index_add(0, bags, torch.ones_like(rows[:, :1])).clamp_min(1)
    return sums[:count]


def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    is_batch, device = log_probs.ndim == 3, log_probs.device
    frames, lengths = (
        torch.as_tensor(x).to(device, torch.long).reshape(-1, 1)
        for x in (input_lengths, target_lengths)
    )
    log_probs, targets = _wide(log_probs if is_batch else log_probs[:, None]), targets.to(device)
    if targets.ndim == 1 and len(lengths) > 1:  # They are concatenated.
        places = lengths.cumsum(0) - lengths + torch.arange(int(lengths.max()), device=device)
        targets = targets[places.clamp_max(len(targets) - 1)]
    targets = torch.atleast_2d(targets).long()
    targets = targets.where(torch.arange(targets.shape[1], device=device) < lengths, blank)
    states = torch.stack([torch.full_like(targets, blank), targets], -1).flatten(1)
    states = functional.pad(states, (0, 1), value=blank)
    places = torch.arange(states.shape[1], device=device)
    emissions = log_probs.gather(2, states.expand(len(log_probs), -1, -1))
    is_unused = torch.arange(len(log_probs), device=device)[:, None, None] >= frames
    is_unused = is_unused | (places > 2 * lengths) | (emissions < ctc.IMPOSSIBLE)
    emissions = emissions.masked_fill(is_unused, ctc.IMPOSSIBLE)
    scores = ctc.final_scores(emissions, states != states.roll(2, 1), frames[:, 0])
    losses = -scores.masked_fill(places < 2 * lengths - 1, ctc.IMPOSSIBLE).logsumexp(1)
    losses = losses.masked_fill(losses > -ctc.IMPOSSIBLE / 2, 0 if zero_infinity else math.inf)
    if reduction == "mean":
        return (losses / lengths[:, 0].clamp_min(1)).mean()
    return losses if reduction == "none" and is_batch else losses.sum()


def _multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1,
    weight: Tensor = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Any:
    if size_average is not None or reduce is not None:
        return NotImplemented
    scores, labels = torch.atleast_2d(input), target.reshape(-1, 1)
    misses = (margin - scores.gather(1, labels) + scores).relu() ** p
    losses = misses.scatter(1, labels, 0).mean(1).reshape(target.shape)
    losses = losses if weight is None else losses * weight.take(target)
    return losses if reduction == "none" else getattr(losses, reduction)()


def _grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Any:
    if input.ndim != 4:
        return NotImplemented
    if mode == "bilinear" and padding_mode != "zeros":  # PyTorch's kernel is flat on the border.
        edges = grid.new_tensor([1 if align_corners else 1 - 1 / n for n in input.shape[:1:-1]])
        grid = grid.where(grid.abs() != edges, grid.sign() * edges)
    way = ("bilinear", "nearest", "bicubic").index(mode)
    padding = ("zeros", "border", "reflection").index(padding_mode)
    return grid_sampler_2d(input, grid, way, padding, bool(align_corners))


# PyTorch's third derivatives of these are wrong, since it holds the saved statistics constant.


def _standardized(x: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    centered = _wide(x) - _wide(x).mean(axes, keepdim=True)
    return centered * (centered.square().mean(axes, keepdim=True) + eps).rsqrt()


def _affine(x: Tensor, weight: Tensor, bias: Tensor, later_axes: int = 0) -> Tensor:
    spread = (..., *[None] * later_axes)
    x = x if weight is None else x * weight[spread]
    return x if bias is None else x + bias[spread]


def _layer_norm(
    input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    return _affine(_standardized(input, [*range(-len(normalized_shape), 0)], eps), weight, bias)


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
    x = _wide(input)
    squares = x.square().mean([*range(-len(normalized_shape), 0)], keepdim=True)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    return _affine(x * (squares + eps).rsqrt(), weight, None)


def _group_norm(
    input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    y = _standardized(input.reshape(len(input), num_groups, -1), [2], eps)
    return _affine(y.reshape(input.shape), weight, bias, input.ndim - 2)


def _batch_norm(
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
        scale = (_wide(running_var) + eps).rsqrt()
        y = _affine(_affine(_wide(input), None, -running_mean, input.ndim - 2), scale, None, input.ndim - 2)
    return _affine(y, weight, bias, input.ndim - 2)


def _instance_norm(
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
        return _group_norm(input, input.shape[1], weight, bias, eps)
    return _batch_norm(input, running_mean, running_var, weight, bias, eps=eps)


_NORMS = functional.layer_norm, functional.batch_norm, functional.instance_norm, functional.group_norm
_POWERS = _spelled(_power, torch.pow, torch.Tensor.pow, torch.Tensor.__pow__)

SPELLINGS: dict[Any, Spelling] = {
    torch._weight_norm: _weight_norm,
    **{norm: _with_a_weight(norm) for norm in _NORMS},
    **{function: _of_tensors(replacement) for function, replacement in _POWERS.items()},
    **dict.fromkeys(
        (torch.scatter_reduce, torch.Tensor.scatter_reduce),
        _without_own_entries(torch.scatter, torch.scatter_reduce),
    ),
    torch.Tensor.scatter_reduce_: _without_own_entries(
        torch.Tensor.scatter_, torch.Tensor.scatter_reduce_
    ),
    **_spelled(_prelu, torch.prelu, torch.Tensor.prelu),
    **_spelled(_sinc, torch.sinc, torch.Tensor.sinc, torch.special.sinc),
    **_spelled(_logit, torch.logit, torch.Tensor.logit, torch.special.logit),
    **_spelled(_normalize, functional.normalize),
    **_spelled(_cosine_similarity, torch.cosine_similarity),
    **_spelled(_renorm, torch.renorm, torch.Tensor.renorm),
    **_spelled(_cdist, torch.cdist),
    **_spelled(_pdist, torch.pdist),
    **_spelled(_hardsigmoid, functional.hardsigmoid, inplace=False),
    functional.embedding: _embedding,
    **_spelled(_embedding_bag, functional.embedding_bag, max_norm=None),
    **_spelled(_ctc_loss, functional.ctc_loss),
    **_spelled(_multi_margin_loss, functional.multi_margin_loss),
    **_spelled(_grid_sample, functional.grid_sample),
}

FOR_INNER_DERIVATIVES: dict[Any, Spelling] = {
    **_spelled(_layer_norm, functional.layer_norm, torch.layer_norm),
    **_spelled(_rms_norm, functional.rms_norm, torch.rms_norm),
    **_spelled(_group_norm, functional.group_norm, torch.group_norm),
    **_spelled(_batch_norm, functional.batch_norm, momentum=0.0),
    **_spelled(_instance_norm, functional.instance_norm, momentum=0.0),
}
"""These go before `SPELLINGS`. They do not update running statistics."""
