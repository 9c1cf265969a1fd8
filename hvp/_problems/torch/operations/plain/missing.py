"""Functions of which some or all releases of PyTorch have no second derivative."""

# ruff: noqa: A002

import inspect
import math
from typing import Any

import torch
from torch._decomp.decompositions import grid_sampler_2d
from torch.nn import functional

from hvp._problems.torch.operations import ctc
from hvp._problems.torch.operations.plain.common import Tensor, flat_at_zero, length, wide

_IF_LARGE = "use_mm_for_euclid_dist_if_necessary"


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
    return (
        functional.embedding(**named | {"sparse": False}) if named.get("sparse") else NotImplemented
    )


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
    is_unused = is_unused | (places > 2 * lengths) | (emissions < ctc.IMPOSSIBLE)
    emissions = emissions.masked_fill(is_unused, ctc.IMPOSSIBLE)
    scores = ctc.final_scores(emissions, states != states.roll(2, 1), frames[:, 0])
    losses = -scores.masked_fill(places < 2 * lengths - 1, ctc.IMPOSSIBLE).logsumexp(1)
    losses = losses.masked_fill(losses > -ctc.IMPOSSIBLE / 2, 0 if zero_infinity else math.inf)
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
