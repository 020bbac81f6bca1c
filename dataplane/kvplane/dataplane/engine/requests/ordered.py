"""Items in order of a key, such as a deadline. Finding the first costs nothing for the others."""

from bisect import bisect_left, bisect_right, insort
from itertools import count
from math import inf
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Ordered(Generic[Item]):
    def __init__(self) -> None:
        self._entries: list[tuple[int, int, Item]] = []
        self._places: dict[Item, tuple[int, int]] = {}
        self._added = count()  # settles ties

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, item: Item) -> bool:
        return item in self._places

    @property
    def lowest_key(self) -> int | None:
        return self._entries[0][0] if self._entries else None

    @property
    def highest_key(self) -> int | None:
        return self._entries[-1][0] if self._entries else None

    def add(self, item: Item, key: int) -> None:
        place = self._places[item] = key, next(self._added)
        insort(self._entries, (*place, item))

    def discard(self, item: Item) -> int | None:
        """Return its key, if it was there."""
        place = self._places.pop(item, None)
        if place is None:
            return None
        del self._entries[bisect_left(self._entries, place)]
        return place[0]

    def up_to(self, key: int) -> list[Item]:
        end = bisect_right(self._entries, (key, inf))
        return [item for _, _, item in self._entries[:end]]
