"""Where each entry of a reshaped, transposed or broadcast array comes from."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax import lax


class _Run(NamedTuple):
    """`length` entries that lie `stride` apart in the flattened source."""

    length: int
    stride: int


@dataclass(frozen=True)
class Strides:
    """Like NumPy's strides, but an axis that a reshape has merged may have several.

    Two arrangements of one source are equal exactly if their strides are.
    """

    axes: tuple[tuple[_Run, ...], ...]

    @staticmethod
    def of(shape: Sequence[int]) -> "Strides":
        """An array as it is."""
        runs = (_Run(extent, math.prod(shape[axis + 1 :])) for axis, extent in enumerate(shape))
        return Strides(tuple(_merged([run]) for run in runs))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(run.length for run in axis) for axis in self.axes)

    def transposed(self, permutation: Sequence[int]) -> "Strides":
        return Strides(tuple(self.axes[axis] for axis in permutation))

    def broadcast(self, shape: Sequence[int], places: Sequence[int]) -> "Strides":
        """As `lax.broadcast_in_dim`: axis i becomes axis `places[i]` of `shape`."""
        kept = dict(zip(places, self.axes, strict=True))
        return Strides(tuple(kept.get(i) or _merged([_Run(n, 0)]) for i, n in enumerate(shape)))

    def reshaped(self, shape: Sequence[int]) -> "Strides | None":
        """None if strides cannot describe the result, as for a transposed 2×3 array made 2×3."""
        if 0 in shape or math.prod(shape) != math.prod(self.shape):
            return None
        runs = list(_merged(run for axis in self.axes for run in axis))
        axes = []
        for extent in shape:
            taken, left = [], extent
            while left > 1:
                count, stride = runs.pop(0)
                part = min(count, left)
                if count % part or left % part:
                    return None
                if count > part:
                    runs.insert(0, _Run(count // part, stride))
                taken.append(_Run(part, stride * count // part))
                left //= part
            axes.append(tuple(taken))
        return Strides(tuple(axes))

    def is_constant_along(self, axes: Iterable[int]) -> bool:
        return all(run.stride == 0 for axis in axes for run in self.axes[axis])

    def borders(self, axis: int) -> set[int]:
        """The lengths of the inner parts into which an axis's runs divide it."""
        lengths = [run.length for run in self.axes[axis]]
        return {math.prod(lengths[start:]) for start in range(len(lengths) + 1)}

    def arrange(self, source: jax.Array) -> jax.Array:
        """The array that these strides describe, with length 1 along axes where it is constant."""
        axes = [() if self.is_constant_along([i]) else axis for i, axis in enumerate(self.axes)]
        runs = [run for axis in axes for run in axis]
        moving = [i for i, run in enumerate(runs) if run.stride]
        stored = sorted(moving, key=lambda i: -runs[i].stride)
        array = source.reshape([runs[i].length for i in stored])
        array = array.transpose([stored.index(i) for i in moving])
        array = lax.broadcast_in_dim(array, [run.length for run in runs], moving)
        return array.reshape(Strides(tuple(axes)).shape)

    def memory_order(self) -> tuple[int, ...] | None:
        """The axes from the outermost in the source, if this only permutes the source's entries."""
        long = [i for i, axis in enumerate(self.axes) if axis]
        if any(len(self.axes[i]) > 1 or not self.axes[i][0].stride for i in long):
            return None
        outermost_first = iter(sorted(long, key=lambda i: -self.axes[i][0].stride))
        return tuple(next(outermost_first) if axis else i for i, axis in enumerate(self.axes))

    def place_of(self, source_shape: Sequence[int], axis: int) -> int | None:
        """Which axis here is that axis of the source, if it is still one of its own."""
        runs = Strides.of(source_shape).axes[axis]
        return self.axes.index(runs) if runs in self.axes else None


def _merged(runs: Iterable[_Run]) -> tuple[_Run, ...]:
    merged: list[_Run] = []
    for run in runs:
        if merged and merged[-1].stride == run.length * run.stride:
            merged[-1] = _Run(merged[-1].length * run.length, run.stride)
        elif run.length != 1:
            merged.append(run)
    return tuple(merged)


def first_channel_axis(shape: Sequence[int]) -> int | None:
    """Where channels-first images have their channels. Under `vmap` a batch of one comes before."""
    return next((axis for axis in range(1, len(shape) - 1) if shape[axis] > 1), None)
