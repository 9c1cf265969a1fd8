"""The grouped matmul of a mixture of experts, in PyTorch operations whose shapes are fixed."""

import math

import torch


def grouped_matmul(
    rows: torch.Tensor,
    weights: torch.Tensor,
    offs: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Each run of rows times its own matrix. `offs` says where the runs end.

    Every run is filled up to whole tiles of the mean run's length. However the rows are routed,
    twice as many tiles as runs are then enough, so this does about twice the work.
    """
    if (rows.ndim, weights.ndim) != (2, 3) or offs is None or bias is not None:
        raise NotImplementedError("of grouped matmuls, only runs of rows are translated")
    count, runs = len(rows), len(weights)
    size = math.ceil(count / runs)

    def numbers(stop: int) -> torch.Tensor:
        return torch.arange(stop, device=rows.device)

    def run_of(places: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        return (places[:, None] >= ends[:-1]).sum(1)

    starts = torch.cat([offs.new_zeros(1), offs[:-1]])
    tile_counts = (offs - starts + size - 1) // size
    tile_ends = tile_counts.cumsum(0)
    shifts = (tile_ends - tile_counts) * size - starts  # from a row's place to that in the tiles
    owners = run_of(numbers(2 * runs), tile_ends)
    sources = numbers(2 * runs * size).view(-1, size) - shifts[owners, None]
    products = torch.bmm(rows[sources.clamp(max=count - 1)], weights[owners]).flatten(0, 1)
    places = numbers(count) + shifts[run_of(numbers(count), offs)]
    return products[places].to(out_dtype or rows.dtype)
