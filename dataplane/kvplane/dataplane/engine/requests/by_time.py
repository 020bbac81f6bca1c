"""Things in order of a time, so that finding those that are due costs nothing for the others."""

from bisect import bisect_left, bisect_right, insort
from itertools import count
from math import inf
from typing import Generic, TypeVar

Item = TypeVar("Item")


class ByTime(Generic[Item]):
    def __init__(self) -> None:
        self._entries: list[tuple[int, int, Item]] = []
        self._keys: dict[Item, tuple[int, int]] = {}
        self._added = count()  # settles ties

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, item: Item) -> bool:
        return item in self._keys

    @property
    def earliest_ns(self) -> int | None:
        return self._entries[0][0] if self._entries else None

    def add(self, item: Item, at_ns: int) -> None:
        key = self._keys[item] = at_ns, next(self._added)
        insort(self._entries, (*key, item))

    def discard(self, item: Item) -> None:
        if key := self._keys.pop(item, None):
            del self._entries[bisect_left(self._entries, key)]

    def up_to(self, ns: int) -> list[Item]:
        end = bisect_right(self._entries, (ns, inf))
        return [item for _, _, item in self._entries[:end]]
