"""The blocks that nobody holds: the unused, and those that a cache keeps until they are wanted."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from kvplane.dataplane.kv.free_list import FreeList

Idleness = tuple[bool, int]
"""Whether a waiting request wants an idle block, and when it was last used. Lowest goes first."""


def idlest_of(queues: Sequence[Mapping[Any, int]]) -> Idleness | None:
    """The queues give each entry's last use: first of those that nobody wants, then of the rest."""
    for wanted, queue in enumerate(queues):
        for used in queue.values():
            return bool(wanted), used
    return None


class Reclaimable(Protocol):
    @property
    def idle_blocks(self) -> int: ...

    @property
    def idlest(self) -> Idleness | None: ...

    def reclaim(self, wanted: int) -> list[int]:
        """Forget the idlest entry. That may give fewer blocks than wanted, or more."""


class Pool:
    def __init__(self, blocks: int) -> None:
        self.unused = FreeList(blocks)
        self.caches: list[Reclaimable] = []

    @property
    def free_blocks(self) -> int:
        blocks = len(self.unused)
        for cache in self.caches:
            blocks += cache.idle_blocks
        return blocks

    def take(self, count: int, sparing: bool = False) -> list[int]:
        """With `sparing`, give none if it would cost a waiting request its cache hit."""
        blocks = self.unused.take(count)
        while (missing := count - len(blocks)) > 0:
            (wanted, _), cache = min([(each, c) for c in self.caches if (each := c.idlest)])
            if sparing and wanted:
                self.unused.give_back(blocks)
                return []
            blocks += cache.reclaim(missing)
        if missing:
            self.unused.give_back(blocks[count:])
            del blocks[count:]
        return blocks

    def give_back(self, blocks: list[int]) -> None:
        self.unused.give_back(blocks)
