"""The one reader of a caller's batches, for `from_batches` and `influence`.

A batch is an array or a tree of arrays, in which any mapping and any PyTorch tensor may occur.
Batches come in a list or from a loader, which is any other object that can be iterated repeatedly.

Where a single batch may stand in their place, it is taken for one unless it is a loader, or a list
of containers that are alike. So `[(x1, y1), (x2, y2)]` is always two batches, while `[x, y]`, which
is what a PyTorch `DataLoader` yields, is one batch there and two elsewhere.
"""

import contextlib
import itertools
import math
import operator
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from hvp._params.trees import is_array
from hvp._problems.batches.batch import Batch, from_torch
from hvp._problems.batches.mappings import is_tensor
from hvp._runtime.frames import caller_level
from hvp._runtime.types import Array, PyTree, Scalar

_MOST_PARTS = 3  # of a batch that could be mistaken for batches: inputs, labels and a mask
_FEW_PROGRAMS = 4
_SPENT = (
    "batches gave nothing on a later pass, so it is spent after one. Pass list(batches), or an "
    "object whose __iter__ starts anew."
)


class Batches:
    def __init__(self, given: Any, name: str, *, may_be_one: bool) -> None:
        if isinstance(given, Iterator):
            raise TypeError(
                f"{name} is a {type(given).__name__}, which is spent after one pass, but several "
                f"are needed. Pass list({name}), or an object whose __iter__ starts anew."
            )
        self.name, self._given = name, given
        self.left_out: set[int] = set()  # the numbers of those that had no weight in some pass
        self._begun: Iterator[PyTree] | None = None  # a pass whose first batch was looked at
        self._has_warned = False
        self._is_one = may_be_one and not (_is_loader(given) or _lists_containers(given))
        if not (self._is_one or _can_iterate(given)):
            raise TypeError(
                f"{name} must be a list or a loader of batches, but is a {type(given).__name__}. "
                "For a single batch, pass [batch]."
            )

    @property
    def is_loader(self) -> bool:
        """Whether a later pass could give something else."""
        return not (self._is_one or isinstance(self._given, list | tuple))

    def freeze(self) -> None:
        """Copy a list of batches, so that later changes to the caller's do not reach it."""
        self._given = list(self._given)

    def given(self) -> Iterator[PyTree]:
        """The batches as they were given."""
        begun, self._begun = self._begun, None
        return begun or iter([self._given] if self._is_one else self._given)

    def survey(self, is_worth_it: Callable[[PyTree], bool]) -> Iterator[PyTree]:
        """One more pass. A loader makes it only if its first batch `is_worth_it`."""
        if not self.is_loader:
            yield from self.given()
        elif any(map(is_worth_it, self._peek())):
            yield from self.given()
            if not self._peek():
                raise ValueError(_SPENT)

    def _peek(self) -> list[PyTree]:
        """The first batch of the next pass, if it has one."""
        first = list(itertools.islice(rest := self.given(), 1))
        self._begun = itertools.chain(first, rest)
        return first

    def warn_of_programs(self, count: int, other_way: str = "") -> None:
        """`count` is that of the whole list, or of as much as a loader has given."""
        if count > _FEW_PROGRAMS and not self._has_warned:
            self._has_warned, least = True, "at least " * self.is_loader
            warnings.warn(
                f"{self.name} make {least}{count} programs, as each shape has its own. Each takes "
                "about as long to compile as an operator on one batch. To avoid that, pad them to "
                "one or two lengths and mask the padding in the loss. A tokenizer pads so with "
                f"padding='max_length'.{other_way}",
                RuntimeWarning,
                stacklevel=caller_level(),
            )

    def name_of(self, number: int) -> str:
        return self.name if self._is_one else f"batch {number} of {self.name}"

    def __iter__(self) -> Iterator[Batch]:
        return (batch for _, batch in self._read())

    def weighted(self, weight: Callable[[PyTree], Scalar] | None) -> Iterator[Batch]:
        """The batches with the caller's weights, or else with 1.

        An empty batch, or one of weight 0, is left out, since its mean loss may well be NaN.
        """
        for number, (given, batch) in enumerate(self._read()):
            if weight is None:
                found: Any = float(batch.sizes != {0})
            else:
                found = checked_weight(weight(given), number)
            if isinstance(found, jax.core.Tracer) or found > 0:
                yield replace(batch, weight=found)
            elif weight:
                self.left_out.add(number)

    def _read(self) -> Iterator[tuple[PyTree, Batch]]:
        for number, given in enumerate(self.given()):
            batch = Batch.of(given)
            if not batch.arrays:
                one, each = f"Batch {number}", f"Each batch of {self.name}"
                one, each = (self.name,) * 2 if self._is_one else (one, each)
                raise TypeError(
                    f"{one} holds no array: it is a {type(given).__name__}. {each} must be an "
                    "array or a tree of arrays, such as a pair (inputs, labels)."
                )
            yield given, batch

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Adds to an error how a list or tuple was read, if it could be meant the other way."""
        try:
            yield
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            if isinstance(self._given, list | tuple) and self._is_one:
                error.add_note(
                    f"{self.name} was read as one batch. Several go in a list, each as a tuple or "
                    "a mapping, such as [(x1,), (x2,)]."
                )
            elif self._bare_arrays():
                error.add_note(
                    f"Each array in {self.name} was read as a batch of its own. For a single "
                    "batch, pass [batch]."
                )
            raise

    def refuse_parts_of_one(self, evaluate: Callable[[PyTree], jax.Array]) -> None:
        """Refuse `[x, y]` as two batches for a loss that takes `batch[0]` and `batch[1]`.

        It would be given two rows of x instead, and might well run.
        """
        arrays = self._bare_arrays()
        sizes = {len(array) if array.ndim else 0 for array in arrays}
        if not (1 < len(arrays) <= _MOST_PARTS and len(sizes) == 1 and sizes.pop() > len(arrays)):
            return
        read: set[int] = set()
        try:
            jax.eval_shape(lambda parts: evaluate(_OnlyIndexed(parts, read)), arrays)
        except Exception:  # noqa: BLE001 (so the loss takes arrays, and fails in its own way)
            return
        if len(read) == len(arrays):
            raise ValueError(
                f"{self.name} holds {len(arrays)} arrays, each of which would be a batch, but the "
                "loss indexes its batch as if they were the parts of one. For a single batch, "
                "pass [batch]."
            )

    def _bare_arrays(self) -> list[Array]:
        """The batches, if they are a list of arrays."""
        if self._is_one or self.is_loader:
            return []
        is_bare = all(is_array(item) or is_tensor(item) for item in self._given)
        return list(map(from_torch, self._given)) if is_bare else []


class _OnlyIndexed:
    """A sequence that allows nothing but an integer index, and records which were used."""

    __iter__ = None

    def __init__(self, parts: list[jax.Array], read: set[int]) -> None:
        self._parts, self._read = parts, read

    def __getitem__(self, index: int) -> jax.Array:
        self._read.add(operator.index(index) % len(self._parts))
        return self._parts[index]


def _can_iterate(given: object) -> bool:
    is_iterable = isinstance(given, Iterable) or hasattr(given, "__getitem__")
    return is_iterable and not isinstance(given, Mapping | str | bytes)


def _is_loader(given: object) -> bool:
    is_data = is_array(given) or is_tensor(given) or not jax.tree_util.all_leaves([given])
    return _can_iterate(given) and not is_data


def _lists_containers(given: object) -> bool:
    def form(item: PyTree) -> tuple[type, tuple[Hashable, ...]]:
        batch = Batch.of(item)
        return type(item), tuple(batch.structure.paths[position] for position in batch.positions)

    forms = set(map(form, given)) if isinstance(given, list) else set()
    return len(forms) == 1 and forms.pop()[1] not in ((), ("",))


def checked_weight(weight: Any, number: int) -> float | jax.Array:
    weight = from_torch(weight)
    if isinstance(weight, jax.Array) and isinstance(weight, jax.core.Tracer) and not weight.shape:
        return weight
    found = np.asarray(jax.device_get(weight))
    if found.shape != () or found.dtype.kind not in "iufV" or not 0 <= float(found) < math.inf:
        raise ValueError(
            f"weight must give a finite number, at least 0, but gave {weight!r} for batch {number}."
        )
    return float(found)


@dataclass(frozen=True)
class Tally:
    """Sums over one pass, which do not depend on the order of its examples."""

    weight: float
    checksum: int
    value: float
    magnitude: float

    @classmethod
    def of(
        cls, weights: Sequence[float], values: Sequence[float], checksums: Sequence[int]
    ) -> "Tally":
        """From each batch's weight, loss and checksum."""
        terms = [weight * value for weight, value in zip(weights, values, strict=True)]
        return cls(math.fsum(weights), sum(checksums) % 2**32, sum(terms), sum(map(abs, terms)))

    def has_loss_of(self, now: "Tally", noise: float) -> bool:
        """A loss that is not finite counts as the same, and is reported elsewhere."""
        most = max(1e-5, noise) * self.magnitude + 1e-7 * self.weight
        return not abs(now.value - self.value) > most

    def require_same(self, now: "Tally", noise: float, is_mean: bool, is_whole: bool) -> None:
        """`noise` is the relative error of a loss. A pass `is_whole` unless it left batches out.

        Shuffling moves examples in and out of those, and so changes the checksum.
        """
        fix = (
            "Every product must see the same data, in any order: turn off augmentation and "
            "sampling, and shuffling if there is drop_last or padding to each batch's own length. "
            "Or pass list(batches)."
        )
        if not now.weight:
            raise ValueError(_SPENT)
        if not math.isclose(now.weight, self.weight, rel_tol=1e-6):
            raise ValueError(
                f"The data of batches changed between passes: their total weight was "
                f"{self.weight:g} and is now {now.weight:g}. {fix}"
            )
        if is_whole and now.checksum != self.checksum:
            raise ValueError(f"The data of batches changed between passes. {fix}")
        if not self.has_loss_of(now, noise):
            divisor = self.weight if is_mean else 1.0
            raise ValueError(
                f"The loss changed between passes over batches, from {self.value / divisor:g} to "
                f"{now.value / divisor:g}. It depends on how examples are grouped, as with "
                "BatchNorm in training or dropout, or on a setting that has changed. Turn off "
                "shuffling, pass list(batches), or build the operator again."
            )
