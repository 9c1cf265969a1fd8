"""PyTorch's functions in plainer PyTorch operations. `spellings` says which replaces which.

PyTorch gets their second derivatives wrong, or gives NaN where they exist. From `cdist` on, some or
all of its releases have none.
"""

# ruff: noqa: A002

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp.decompositions import grid_sampler_2d
from torch.nn import functional

from hvp._problems.torch.operations import loops

Tensor = Any
Spelling = Callable[..., Any]

_IF_LARGE = "use_mm_for_euclid_dist_if_necessary"


def wide(x: Tensor) -> Tensor:
    """PyTorch's kernels compute in at least float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def flat_at_zero(x: Tensor, exponent: float) -> Tensor:
    """A positive power, with derivatives of 0 at 0."""
    return x.masked_fill(x == 0, 1).pow(exponent).masked_fill(x == 0, 0)


def length(x: Tensor, p: float, dim: Any = -1) -> Tensor:
    """A norm that keeps its axis. At zero, PyTorch's own has a second derivative of NaN."""
    x = wide(x)
    if p <= 0 or p in (1, math.inf):
        return torch.linalg.vector_norm(x, p, dim, keepdim=True)
    powers = x * x if p == 2 else flat_at_zero(x.abs(), p)
    return flat_at_zero(powers.sum(dim, keepdim=True), 1 / p)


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
        moved = (exponent - exponent.detach()).nan_to_num()
        result = result * (moved * base.abs().log().nan_to_num()).exp()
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


def cdist(x1: Tensor, x2: Tensor, p: float = 2, compute_mode: str = _IF_LARGE) -> Tensor:
    if p == 2:
        return flat_at_zero(squared_distances(x1, x2, compute_mode), 0.5)
    return length(wide(x1).unsqueeze(-2) - x2.unsqueeze(-3), p).squeeze(-1)


def squared_distances(x1: Tensor, x2: Tensor, compute_mode: str = _IF_LARGE) -> Tensor:
    """It takes the way by matrix products when PyTorch does."""
    a, b = wide(x1), wide(x2)
    is_large = max(a.shape[-2], b.shape[-2]) > 25 and compute_mode == _IF_LARGE
    if not is_large and compute_mode != "use_mm_for_euclid_dist":
        return (a.unsqueeze(-2) - b.unsqueeze(-3)).square().sum(-1)
    centre = a.detach().mean(-2, keepdim=True)  # Far from it, the sum below would cancel.
    a, b = a - centre, b - centre
    sizes = a.square().sum(-1, keepdim=True) + b.square().sum(-1).unsqueeze(-2)
    squares = sizes - 2 * a @ b.mT
    # The root of a rounding error would have a huge curvature, so such an error becomes 0.
    is_rounding = squares < 4 * torch.finfo(squares.dtype).eps * sizes
    return squares - squares.detach().where(is_rounding, 0)


def pdist(input: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(input), len(input), 1, device=input.device)
    return length(input[first] - input[second], p).squeeze(-1)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    result = (functional.hardtanh(wide(input.clone() if inplace else input), -3, 3) + 3) / 6
    return input.copy_(result) if inplace else result


def embedding(*args: Any, **kwargs: Any) -> Any:
    named = inspect.signature(functional.embedding).bind(*args, **kwargs).arguments
    if not named.get("sparse"):
        return NotImplemented
    return functional.embedding(**named | {"sparse": False})


def embedding_bag(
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
    rows = wide(functional.embedding(words, weight, None, max_norm, norm_type))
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


def ctc_loss(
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
    log_probs, targets = wide(log_probs if is_batch else log_probs[:, None]), targets.to(device)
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
    is_unused = is_unused | (places > 2 * lengths) | (emissions < loops.IMPOSSIBLE)
    emissions = emissions.masked_fill(is_unused, loops.IMPOSSIBLE)
    scores = loops.final_scores(emissions, states != states.roll(2, 1), frames[:, 0])
    losses = -scores.masked_fill(places < 2 * lengths - 1, loops.IMPOSSIBLE).logsumexp(1)
    losses = losses.masked_fill(losses > -loops.IMPOSSIBLE / 2, 0 if zero_infinity else math.inf)
    if reduction == "mean":
        return (losses / lengths[:, 0].clamp_min(1)).mean()
    return losses if reduction == "none" and is_batch else losses.sum()


def multi_margin_loss(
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


def grid_sample(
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
