"""Going through a caller's examples, a bounded number at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvp._params.layout import gathered
from hvp._params.trees import Structure
from hvp._problems.batches.batch import Batch, build, leaf_signature, with_leaves
from hvp._problems.batches.reading import Batches
from hvp._problems.batches.unread import UnreadLeaves
from hvp._runtime import processes
from hvp._runtime.caches import jit
from hvp._runtime.devices import to_device
from hvp._runtime.types import Array, PyTree
from hvp._runtime.xla import is_top_level

SAMPLE_SIZE = 8  # the examples on which a property of the losses is checked


@dataclass(frozen=True)
class BatchStructure:
    """A batch without its arrays."""

    structure: Structure
    positions: tuple[int, ...]  # of the arrays among its leaves
    leaves: list[Any] = field(compare=False)  # with None for each array
    signature: tuple[object, ...]  # of those leaves

    def build(self, arrays: Sequence[jax.Array]) -> PyTree:
        return build(self.structure, with_leaves(self.leaves, self.positions, arrays))


@dataclass(frozen=True)
class Examples:
    """One batch, whose arrays are still where the caller keeps them."""

    layout: BatchStructure
    arrays: list[Array]

    @staticmethod
    def of(batch: Batch) -> "Examples":
        leaves, positions = batch.leaves, tuple(_per_example(batch))
        others = with_leaves(leaves, positions, [None] * len(positions))
        signature = tuple(repr(x) if isinstance(x, float) else leaf_signature(x) for x in others)
        layout = BatchStructure(batch.structure, positions, others, signature)
        return Examples(layout, [leaves[position] for position in positions])

    def __len__(self) -> int:
        return len(self.arrays[0])

    def first(self, most: int) -> "Examples":
        """The leading examples, on the device."""
        size = min(most, len(self))
        return Examples(self.layout, [_cut(array, np.int32(0), size) for array in self.arrays])

    def chunk_size(self, most: int) -> int:
        """The size of the fewest equal chunks, of at most so many examples, that cover all."""
        chunks = -(-len(self) // most)
        return -(-len(self) // chunks)

    def chunk_types(self, size: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        if size == len(self):
            return tuple(jax.eval_shape(lambda arrays: arrays, self.arrays))
        return tuple(jax.eval_shape(lambda arrays: _slice(arrays, jnp.int32(0), size), self.arrays))


@dataclass(frozen=True)
class Stretch:
    """Consecutive examples of one batch, to be taken in chunks of one size."""

    examples: Examples
    size: int
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def map(self, function: Callable[[list[jax.Array]], PyTree]) -> PyTree:
        """`function` on each chunk, with its results joined along their first axis.

        The last chunk overlaps other examples, so that all share a program.
        """
        arrays, size = self.examples.arrays, self.size
        starts = np.arange(self.start, self.stop, size, dtype=np.int32).clip(max=self.stop - size)
        if size == len(self) == len(self.examples):
            return function(list(map(to_device, arrays)))
        if not is_top_level():
            placed = [to_device(array) for array in arrays]
            stacked = jax.lax.map(lambda start: function(_slice(placed, start, size)), starts)
            return _without_overlap(stacked, len(self))
        results = [function([_cut(x, start, size) for x in arrays]) for start in starts]
        if size == len(self):
            return results[0]
        return _without_overlap(jax.tree.map(lambda *parts: jnp.stack(parts), *results), len(self))


def _per_example(batch: Batch) -> list[int]:
    """The leaves that should have an entry for each example. A Python float stays as it is."""
    return [i for i in batch.positions if not isinstance(batch.leaves[i], float)]


def _sample(batch: Batch) -> Batch:
    positions, examples = _per_example(batch), Examples.of(batch).first(SAMPLE_SIZE)
    return replace(batch, leaves=with_leaves(batch.leaves, positions, examples.arrays))


def _slice_each(arrays: Sequence[jax.Array], start: jax.Array, size: int) -> list[jax.Array]:
    return [jax.lax.dynamic_slice_in_dim(gathered(array), start, size) for array in arrays]


_slice = jit(_slice_each, static_argnums=2)


def _cut(array: Array, start: np.int32, size: int) -> jax.Array:
    if isinstance(array, jax.Array):
        return _slice([array], jax.device_put(start), size)[0]
    return to_device(array[start : start + size])


def _join_chunks(stacked: PyTree, count: int) -> PyTree:
    def join(leaf: jax.Array) -> jax.Array:
        if leaf.ndim == 1:  # one number a chunk is a cost
            return leaf.sum(dtype=leaf.dtype)
        chunks, size, *rest = leaf.shape
        whole = leaf[:-1].reshape((chunks - 1) * size, *rest)
        return jnp.concatenate([whole, leaf[-1, chunks * size - count :]])

    return jax.tree.map(join, stacked)


_without_overlap = jit(_join_chunks, static_argnums=1)


class Dataset:
    """The examples of one batch, a list of batches or a loader, batch by batch."""

    def __init__(
        self,
        given: PyTree,
        name: str,
        losses: Callable[[PyTree], jax.Array] | None,
        is_global: bool,
    ) -> None:
        self.batches, self._is_global = Batches(given, name, may_be_one=True), is_global
        self._unread = UnreadLeaves(losses, _sample) if losses else None

    def __iter__(self) -> Iterator[Examples]:
        number = -1
        for number, batch in enumerate(self.batches):
            name, arrays = self.batches.name_of(number), _per_example(batch)
            with self.batches.explaining():
                _require_one_size([batch.leaves[position].shape for position in arrays], name)
            examples = Examples.of(self._unread.drop(batch) if self._unread else batch)
            if self._is_global:
                remedy = "Give all of them the same examples, or global arrays."
                processes.require_same(examples.arrays, name, remedy)
            yield examples
        if number < 0:
            raise ValueError(f"{self.batches.name} has no batch.")

    def stretches(self, most: int, chunks: int, skip: int) -> Iterator[Stretch]:
        """All but the first `skip` examples, in so many chunks of at most `most` at a time.

        Under jit a stretch is a whole batch, so that its loop is not unrolled.
        """
        for examples in self:
            size, count = examples.chunk_size(most), len(examples)
            length = chunks * size if is_top_level() else count
            for start in range(skip, count, length):
                yield Stretch(examples, size, start, min(start + length, count))
            skip = max(0, skip - count)


def _require_one_size(shapes: list[tuple[int, ...]], name: str) -> None:
    sizes = {shape[:1] for shape in shapes}
    if len(sizes) != 1 or sizes & {(), (0,)}:
        raise ValueError(
            f"The arrays of {name} must share a first axis with one entry an example, but have "
            f"the shapes {shapes}. For one example, index with [i : i + 1]. Let losses close over "
            "what all examples share."
        )
