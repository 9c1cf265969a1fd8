"""The checkpoints of earlier releases, which knew the examples by a CRC of their arrays."""

import itertools
from collections.abc import Collection, Hashable, Iterator
from typing import Any

import jax
import numpy as np

from hvp._problems.batches.batch import leaf_signature
from hvp._problems.batches.examples import Dataset, Examples
from hvp._results.checkpoints import Identity
from hvp._runtime import processes


def migrated(saved: Identity, train: Dataset, test: Dataset | None) -> Identity:
    """Without the CRCs that these examples have. Any that is left is a difference."""
    options = dict(saved["options"])
    if options.get("the checksum of test") == "self":
        options["test"] = options.pop("the checksum of test")
    for name, dataset in (("the checksum of train", train), ("the checksum of test", test)):
        if name in options and dataset is not None and options[name] in _checksums(dataset):
            del options[name]
    return saved | {"options": options}


def _checksums(dataset: Dataset) -> Iterator[int]:
    """An integer that varied counted as an array too, unless the losses needed it to be static."""
    varying: set[int] = set()
    yield processes.checksum(_arrays(dataset, (), varying))
    for count in range(len(varying), 0, -1):
        for counted in itertools.combinations(varying, count):
            yield processes.checksum(_arrays(dataset, counted, set()))


def _arrays(dataset: Dataset, counted: Collection[int], varying: set[int]) -> Iterator[Any]:
    """It adds to `varying` the places of the integers that have differed within a form of batch."""
    values: dict[Hashable, set[int]] = {}
    for batch in dataset.batches:
        examples, form = Examples.of(batch), (batch.structure, *map(leaf_signature, batch.arrays))
        yield from examples.arrays
        for place, leaf in enumerate(batch.leaves):
            if type(leaf) in (int, np.int32, np.int64) and abs(int(leaf)) < 2**31:
                seen = values.setdefault((form, place), set())
                seen.add(int(leaf))
                varying.update([place] if len(seen) > 1 else [])
                if len(seen) > 1 and place in counted:
                    yield np.full(len(examples), leaf, jax.dtypes.canonicalize_dtype(int))
