"""A cheap summary of everything that a function can read, to tell when a trace is still good.

Where there is state that cannot be watched there is no summary, and the caller traces again. That
is slower, but never stale.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from hvp._compiler.ir.structure import content_of
from hvp._runtime.reach import ATOMS, IDENTITY, OPAQUE, Access, Walk

MOST_VALUES = 100_000
MOST_HOST_BYTES = 256 * 2**20


class Summary(NamedTuple):
    """`key` and `contents` are equal for two walks only if the function reads the same things."""

    key: tuple[Hashable, ...]
    contents: list[Hashable]  # of NumPy arrays, which can change in place
    pinned: list[object]  # the objects that `key` names by their id


def summarize(roots: Sequence[object]) -> Summary | None:
    """None when something that the roots can reach cannot be watched."""
    walk = Walk([list(roots)])
    numbers, named = walk.numbers, Access.ATTRIBUTE
    key: list[Hashable] = []
    pinned: list[object] = []
    for item, groups in walk:
        key += (id(type(item)), numbers[id(item)], len(groups))
        for members in groups:
            if members is IDENTITY:
                key.append(id(item))
                pinned.append(item)
                continue
            values = members.values
            if members is OPAQUE or len(key) + len(values) > MOST_VALUES:
                return None
            key.append(tuple(members.keys) if members.access is named else len(values))
            for x in values:
                if x is None or (kind := type(x)) is str:
                    key.append(x)
                else:
                    key.append(_atom(x) if kind in ATOMS else numbers[id(x)])
    arrays = [item for item in pinned if issubclass(type(item), np.ndarray)]
    if sum(array.nbytes for array in arrays) > MOST_HOST_BYTES:  # type: ignore[attr-defined]
        return None
    return Summary(tuple(key), list(map(content_of, arrays)), pinned)


def _atom(value: object) -> Hashable:
    # As numbers, 0.0 would equal -0.0, and NaN would not equal itself.
    return type(value), repr(value) if isinstance(value, float | complex) else value
