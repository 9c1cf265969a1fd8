"""A sample of a data set's batches, which can be taken while they go by for the first time."""

import math
from typing import Generic, TypeVar

MOST_SAMPLED = 16

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2

Item = TypeVar("Item")


def rank_of(number: int) -> float:
    """However many of the lowest are taken, they lie evenly apart, and follow no short period."""
    return (number + 1) * _GOLDEN_RATIO % 1


class Reservoir(Generic[Item]):
    def __init__(self) -> None:
        self._items: dict[int, Item] = {}

    def offer(self, number: int, item: Item, most: int = MOST_SAMPLED) -> None:
        self._items[number] = item
        self._items = {x: self._items[x] for x in self._lowest(min(most, MOST_SAMPLED))}

    def first(self, count: int) -> list[Item]:
        return [self._items[number] for number in self._lowest(count)]

    def _lowest(self, count: int) -> list[int]:
        return sorted(self._items, key=rank_of)[:count]
