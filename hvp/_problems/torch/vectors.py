"""The library's vectors as one tensor for each parameter, and back."""

from collections.abc import Iterable, Iterator, Sequence

import torch

from hvp._params.segments import Segment
from hvp._params.space import Space, Vector
from hvp._problems.torch.containers import Tensor
from hvp._runtime.tensors import handed_over, to_tensor


def to_leaves(
    space: Space, vector: Vector, like: Sequence[Tensor], copy: bool = True
) -> list[Tensor]:
    """They have the vector's dtype and the devices of `like`, and are zero where nothing counts."""
    joined, pieces = _joined(space), [to_tensor(piece, like[0], copy) for piece in vector]
    parts = pieces.pop(0).split([space.segments[i].size for i in joined]) if joined else ()
    leaves = dict(zip(space.layout.apart, pieces, strict=True))
    for i, part in zip(joined, parts, strict=True):
        segment = space.segments[i]
        if segment.mask is None:
            leaves[i] = part.view(segment.shape)
        else:
            leaves[i] = part.new_zeros(segment.shape).masked_scatter(_mask(segment, part), part)
    return [leaves[i].to(x.device) for i, x in enumerate(like)]


def to_vector(space: Space, leaves: Iterable[Tensor]) -> Vector:
    """A leaf that has a piece of its own is handed over before the next ones are read."""
    dtype, apart = getattr(torch, space.dtype.name), set(space.layout.apart)

    def pieces() -> Iterator[Tensor]:
        parts, device = [], None
        for i, (segment, x) in enumerate(zip(space.segments, leaves, strict=True)):
            device = device or x.device
            wide = _masked(segment, x.to(device, dtype))
            if i in apart:
                yield wide.clone() if wide is x else wide
            elif segment.mask is None:
                parts.append(wide.flatten())
            else:
                parts.append(wide.masked_select(_mask(segment, wide)))
        if parts:
            yield torch.cat(parts)

    arrays = handed_over(pieces(), is_own=True)
    return (*arrays[len(apart) :], *arrays[: len(apart)])


def masked(space: Space, leaves: Sequence[Tensor], first: int = 0) -> list[Tensor]:
    return [_masked(*pair) for pair in zip(space.segments[first:], leaves, strict=True)]


def direction(space: Space, like: Sequence[Tensor], first: int) -> Iterator[Tensor]:
    """A random vector's leaves from the `first` on. They are drawn again, and never stored."""
    for place in range(first, len(like)):
        yield _masked(space.segments[place], noise_like([like[place]], seed=2**31 + place)[0])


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

    def add(self, weight: float, terms: Iterable[Tensor]) -> None:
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


def _masked(segment: Segment, x: Tensor) -> Tensor:
    return x if segment.mask is None else x.where(_mask(segment, x), 0)


def _mask(segment: Segment, like: Tensor) -> Tensor:
    assert segment.mask is not None
    return torch.from_numpy(segment.mask.to_array()).to(like.device)
