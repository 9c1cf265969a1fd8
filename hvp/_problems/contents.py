"""What a problem consists of, as the few JSON values that a checkpoint keeps of it."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Literal

import numpy as np

from hvp._compiler.frontend.written import Reading, Written
from hvp._compiler.ir.digest import Term, constant
from hvp._results.checkpoints import Contents
from hvp._runtime.checksums import checksums, digest, mixed

Weighting = Literal["sum", "given", "default"]


class Ledger:
    """Takes in a pass, batch by batch. `examples` is the same however it was cut."""

    def __init__(self, weighting: Weighting = "sum") -> None:
        self._weighting, self._examples = weighting, 0
        self._batches: list[tuple[str, float, str]] = []  # each one's data, weight and function
        self._readings: dict[tuple[str, str], tuple[Reading, int]] = {}  # by shapes and digest
        self._terms: dict[int, tuple[Any, Term]] = {}  # of the last batch's other inputs, by id

    def read(self, written: Written, inputs: Sequence[Any], batch: Collection[int] = ()) -> Reading:
        """For a function in JAX. `batch` has the places of the batch's arrays among the inputs."""
        return self.with_terms(lambda term: written.read(lambda i: term(inputs[i]), batch))

    def with_terms(self, read: Callable[[Callable[[Any], Term]], Reading]) -> Reading:
        """Gives `read` a `constant` that does not sum the parameters again for each batch."""
        known, self._terms = self._terms, {}

        def term(array: Any) -> Term:
            self._terms[id(array)] = known.get(id(array)) or (array, constant(array))
            return self._terms[id(array)][1]

        return read(term)

    def add(self, reading: Reading, leaves: Iterable["Leaf"] = (), weight: float = 1.0) -> None:
        """`leaves` are those of the batch's arrays that the function reads."""
        leaves = list(leaves)
        sizes = {sums.shape for _, sums in leaves}
        # An example's arrays are joined first, so that labels cannot change places unnoticed.
        for size in sizes - {()} or sizes:
            joined = np.zeros(size or 1, np.uint32)
            for shape, sums in leaves:
                if sums.shape == size or not shape:
                    joined = mixed(joined * np.uint32(0x9E3779B1) + sums + np.uint32(1))
            self._examples += int(joined.sum(dtype=np.uint64))
        data = digest([(shape, sums.tolist()) for shape, sums in leaves])
        # Default weights follow from the loss, but their unit from whichever batch came first.
        weight = 1 if self._weighting == "default" else weight
        self._batches.append((data, float(np.float32(weight)), reading.digest))
        shapes = [shape for shape, _ in leaves]
        rows = next((shape[0] for shape in shapes if shape), 1)
        self._readings[digest(shapes), reading.digest] = reading, max(rows, 1)

    def contents(self, is_ordered: bool = False) -> Contents:
        batches = self._batches if is_ordered else sorted(self._batches)
        readings = [reading for reading, _ in self._readings.values()]
        spellings = [x.constants.spellings(rows) for x, rows in self._readings.values()]
        texts = [{text for choices in own for text in choices} for own in spellings]
        traces = dict(self._readings.keys())
        split = digest([data for data, _, _ in batches])
        total = math.fsum(weight for _, weight, _ in batches) if self._weighting == "given" else 1
        return {
            "parameters": readings[0].parameters,
            "examples": split if is_ordered else self._examples,
            "weight": None if self._weighting == "sum" else total,
            "order": digest([data for data, _, _ in self._batches]),
            "split": split,
            "whole": digest(batches),
            # Where the values in a batch choose the trace, other batches will have other traces.
            "traces": traces if len(traces) == len(readings) else {},
            "constants of all": [x for x in spellings[0] if all(own & set(x) for own in texts)],
            "constants of any": sorted(set().union(*texts)),
            "hidden": [root for reading in readings for root in reading.hidden],
        }


Leaf = tuple[tuple[int, ...], np.ndarray]
"""An array's shape, and the checksum of each of its rows."""


def leaf_of(array: Any) -> Leaf:
    shape = tuple(np.shape(array))
    return shape, checksums(array, len(shape[:1]))


def of_one_call(written: Written, inputs: Sequence[Any]) -> Contents:
    ledger = Ledger()
    ledger.add(ledger.read(written, inputs))
    return ledger.contents()
