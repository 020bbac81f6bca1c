"""Which nodes cache which prefixes, by the hashes of their landmarks.

Nodes list what they cache. Until a node has computed a prompt that was sent to it, the router's own
*promise* stands in, so that a burst with one prefix can go to one node.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import islice
from typing import Generic, TypeVar

from kvplane.dataplane.protocol.cache_events import CacheEvent, Removed, Stored

Holder = TypeVar("Holder", bound=Hashable)
Landmarks = Mapping[int, int]  # hashes by length in tokens, shortest first


class PrefixIndex(Generic[Holder]):
    def __init__(self) -> None:
        # By hash. A holder counts once for its listing, and once for each promise.
        self._holders: dict[int, dict[Holder, int]] = {}
        self._listed: dict[Holder, set[int]] = {}

    def note(self, holder: Holder, event: CacheEvent) -> None:
        listed = self._listed.setdefault(holder, set())
        if isinstance(event, Stored):
            new = set(event.hashes) - listed
            listed |= new
            self.promise(holder, new)
        elif isinstance(event, Removed):
            gone = listed.intersection(event.hashes)
            listed -= gone
            self.withdraw(holder, gone)
        else:
            self.clear(holder)

    def clear(self, holder: Holder) -> None:
        """Forget its listing."""
        self.withdraw(holder, self._listed.pop(holder, ()))

    def promise(self, holder: Holder, hashes: Iterable[int]) -> None:
        for each in hashes:
            holders = self._holders.setdefault(each, {})
            holders[holder] = holders.get(holder, 0) + 1

    def withdraw(self, holder: Holder, hashes: Iterable[int]) -> None:
        for each in hashes:
            holders = self._holders[each]
            holders[holder] -= 1
            if not holders[holder]:
                del holders[holder]
                if not holders:
                    del self._holders[each]

    def best_holders(
        self, landmarks: Landmarks, most: int, usable: Callable[[Holder], bool]
    ) -> list[Holder]:
        """Those with the longest hits. Where very many have the same, they take turns."""
        found: dict[Holder, None] = {}
        seen = 0
        for each in reversed(list(landmarks.values())):
            holders = self._holders.get(each, {})
            if len(holders) == seen:  # the same ones as at the longer prefix
                continue
            seen = len(holders)
            for holder in list(islice(holders, most)):
                holders[holder] = holders.pop(holder)
                if usable(holder):
                    found[holder] = None
                if len(found) == most:
                    return list(found)
        return list(found)

    def hits(self, landmarks: Landmarks, wanted: Iterable[Holder]) -> dict[Holder, int]:
        """In tokens, for those that have any."""
        left = set(wanted)
        hits: dict[Holder, int] = {}
        for length, each in reversed(list(landmarks.items())):
            if left and (holders := self._holders.get(each)):
                here = holders.keys() & left
                hits |= dict.fromkeys(here, length)
                left -= here
        return hits
