"""Refusing a loader whose examples do not come in the same order each time."""

import array
import collections
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators.contents import read_hidden
from hvp._problems.batches.examples import Dataset, Examples
from hvp._problems.contents import Ledger, leaf_of
from hvp._problems.protocol import Gradients
from hvp._results.checkpoints import Contents
from hvp._runtime.checksums import checksums
from hvp._runtime.types import PyTree
from hvp._runtime.xla import is_top_level

# A loader that shuffles seldom begins twice with the same two batches, or eight examples.
_FIRST_EXAMPLES = 8
_RANDOM_SAMPLERS = {"RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler"}


class Ordered(Dataset):
    """Each pass over a loader is compared with the earlier ones, as far as those have gone.

    It begins one at once, so that even a single whole pass has something to repeat.
    """

    def __init__(self, given: PyTree, name: str, readers: Sequence[Gradients]) -> None:
        """`readers` are all the losses that will be taken of these examples."""
        traceable = [reader.losses for reader in readers if reader.losses]

        def total(batch: PyTree) -> jax.Array:
            return jnp.stack([losses(batch).sum(dtype=np.float32) for losses in traceable])

        super().__init__(given, name, total if traceable else None, readers[0].space.is_global)
        if self.batches.is_loader and _has_random_sampler(given):
            raise self._refusal("draws its examples at random")
        self._readers, self._ledger = readers, Ledger()
        self._seen = collections.defaultdict[int, array.array](lambda: array.array("I"))
        self._count: int | None = None
        batches = iter(self)
        self.first = next(batches)
        for _ in batches if self.batches.is_loader else ():
            if len(self._seen[0]) >= _FIRST_EXAMPLES:
                break

    def __iter__(self) -> Iterator[Examples]:
        count = 0
        for examples in super().__iter__():
            if self.batches.is_loader:
                self._compare(examples, count)
            count += len(examples)
            yield examples
        if count < len(self._seen[0]) or count != (self._count or count):
            raise self._refusal("gave another number of examples on a later pass")
        self._count = count

    def contents(self, gradients: Gradients) -> Contents:
        """Of the examples in their order, and of what `losses` does to them."""
        ledger = Ledger()
        for examples in self:
            reading = gradients.reading(examples, ledger)
            ledger.add(reading, [leaf_of(examples.arrays[place]) for place in reading.batch])
        found = ledger.contents(is_ordered=True)
        read_hidden(found)
        return found

    def _compare(self, examples: Examples, start: int) -> None:
        """By the checksum of each example's part of each array, whatever batch it comes in."""
        moved = set()
        for place, values in enumerate(examples.arrays):
            known = self._seen[place]
            is_traced = isinstance(values, jax.core.Tracer)
            sums = [0] * len(examples) if is_traced else checksums(values, 1).tolist()
            known.extend([0] * (start - len(known)))
            known.extend(sums[len(known) - start :])
            if known[start : start + len(sums)].tolist() != sums:
                moved.add(place)
        if moved and is_top_level():  # Under jit the parameters have no checksums to read.
            readings = (reader.reading(examples, self._ledger) for reader in self._readers)
            moved &= {place for reading in readings for place in reading.batch}
        if moved:
            raise self._refusal("gave other examples, or another order, on a later pass")

    def _refusal(self, fault: str) -> ValueError:
        return ValueError(
            f"{self.batches.name} {fault}, so nobody could tell which example a score is of. Turn "
            f"shuffling and augmentation off, or pass list({self.batches.name}) and keep that list."
        )


def _has_random_sampler(loader: object) -> bool:
    """As PyTorch's `DataLoader` has with `shuffle=True`."""
    holders = loader, getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None)
    kinds = (kind for x in holders for kind in type(getattr(x, "sampler", None)).__mro__)
    return any(x.__name__ in _RANDOM_SAMPLERS and x.__module__.startswith("torch") for x in kinds)
