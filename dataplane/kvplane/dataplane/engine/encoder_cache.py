"""Which of the encoder's outputs the runner holds. It has the tensors, and this has their keys.

Outputs come and go when a step is prepared, and that step's batch tells the runner. Steps run in
order, so an output that one step drops is still there for the steps before it. Hence nothing is
pinned between steps, and a plan that is dropped leaves no trace. A safe plan's images fit together.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from kvplane.dataplane.runner.interface import ImageKey, RowImage


class Changes(NamedTuple):
    forgets: list[ImageKey]
    encodes: list[RowImage]


class _Output(NamedTuple):
    length: int
    tenant: str  # that read it last


class EncoderCache:
    def __init__(self, capacity: int) -> None:
        self._free = capacity  # embedding tokens
        self._outputs: dict[ImageKey, _Output] = {}  # the least recently read first
        self._dropped: list[ImageKey] = []  # which the runner has yet to be told of

    def __contains__(self, key: ImageKey) -> bool:
        return key in self._outputs

    def drop(self, key: ImageKey) -> None:
        if key in self:
            self._free += self._outputs.pop(key).length
            self._dropped.append(key)

    def read(
        self, images: Sequence[tuple[str, RowImage]], still_needed: Callable[[], Iterable[ImageKey]]
    ) -> Changes:
        """A step reads these, each for a tenant.

        `still_needed` gives the keys to drop last, the worthiest first.
        """
        encodes = []
        for tenant, image in images:
            if self._outputs.pop(image.key, None) is None:
                encodes.append(image)
                self._free -= image.span.length
            self._outputs[image.key] = _Output(length=image.span.length, tenant=tenant)
        if self._free < 0:
            read = [image.key for _, image in images]
            kept = dict.fromkeys([*read, *still_needed()])
            for key in chain(self._spare(kept), reversed(kept)):
                self.drop(key)
                if self._free >= 0:
                    break
            assert all(key in self for key in read), "the encoder's cache overflows"
        forgets = self._dropped
        self._dropped = []
        return Changes(forgets=forgets, encodes=encodes)

    def _spare(self, kept: Container[ImageKey]) -> Iterator[ImageKey]:
        """Each is the oldest of the tenant that holds most, so a flood displaces its own."""
        held = Counter[str]()
        spare: dict[str, deque[ImageKey]] = defaultdict(deque)
        for key, (length, tenant) in self._outputs.items():
            held[tenant] += length
            if key not in kept:
                spare[tenant].append(key)
        while spare:
            tenant = max(spare, key=held.__getitem__)
            key = spare[tenant].popleft()
            held[tenant] -= self._outputs[key].length
            if not spare[tenant]:
                del spare[tenant]
            yield key
