"""The library's vectors as one tensor for each parameter, and back."""

from collections.abc import Sequence

import torch

from hvp._params.segments import Segment
from hvp._params.space import Space, Vector
from hvp._problems.torch.containers import Tensor
from hvp._runtime.tensors import to_array, to_tensor


def to_leaves(space: Space, vector: Vector, like: Sequence[Tensor]) -> list[Tensor]:
    """They have the vector's dtype and the devices of `like`, and are zero where nothing counts."""
    joined, pieces = _joined(space), [to_tensor(piece, like[0]) for piece in vector]
    parts = pieces.pop(0).split([space.segments[i].size for i in joined]) if joined else ()
    leaves = dict(zip(space.layout.apart, pieces, strict=True))
    for i, part in zip(joined, parts, strict=True):
        segment = space.segments[i]
        if segment.mask is None:
            leaves[i] = part.view(segment.shape)
        else:
            leaves[i] = part.new_zeros(segment.shape).masked_scatter(_mask(segment, part), part)
    return [leaves[i].to(x.device) for i, x in enumerate(like)]


def to_vector(space: Space, leaves: Sequence[Tensor]) -> Vector:
    dtype, device = getattr(torch, space.dtype.name), leaves[0].device
    wide = [x.to(device, dtype) for x in masked(space, leaves)]
    pairs = ((space.segments[i], wide[i]) for i in _joined(space))
    parts = [x.flatten() if s.mask is None else x.masked_select(_mask(s, x)) for s, x in pairs]
    flat = [to_array(torch.cat(parts), is_own=True)] if parts else []
    return (*flat, *(to_array(wide[i]) for i in space.layout.apart))


def masked(space: Space, leaves: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(space.segments, leaves, strict=True)
    return [x if s.mask is None else x.where(_mask(s, x), 0) for s, x in pairs]


def noise_like(tensors: Sequence[Tensor], seed: int) -> list[Tensor]:
    """Normal draws in at least float32, which leave PyTorch's own generators as they are."""
    generators = {x.device: torch.Generator(x.device).manual_seed(seed) for x in tensors}
    return [
        torch.empty(x.shape, dtype=widened(x.dtype), device=x.device).normal_(
            generator=generators[x.device]
        )
        for x in tensors
    ]


class Sums:
    """Weighted sums of PyTorch's results over batches. They are kept in at least float32."""

    def __init__(self, is_mean: bool) -> None:
        self._is_mean, self._terms, self.weight = is_mean, list[Tensor](), 0.0

    def add(self, weight: float, terms: Sequence[Tensor]) -> None:
        if self._terms:
            for total, term in zip(self._terms, terms, strict=True):
                total.add_(term, alpha=weight)
        else:
            self._terms = [term.to(widened(term.dtype)) * weight for term in terms]
        self.weight += weight

    @property
    def divisor(self) -> float:
        return self.weight if self._is_mean else 1.0

    def totals(self) -> list[Tensor]:
        return self._terms if self.divisor == 1 else [x / self.divisor for x in self._terms]


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _joined(space: Space) -> list[int]:
    apart = set(space.layout.apart)
    return [i for i in range(len(space.segments)) if i not in apart]


def _mask(segment: Segment, like: Tensor) -> Tensor:
    assert segment.mask is not None
    return torch.from_numpy(segment.mask.to_array()).to(like.device)
