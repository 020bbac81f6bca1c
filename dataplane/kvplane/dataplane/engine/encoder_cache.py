"""Which of the encoder's outputs the runner holds. It has the tensors, and this has their keys.

Outputs come and go when a step is prepared, and that step's batch tells the runner. Steps run in
order, so an output that one step drops is still there for the steps before it. Hence nothing is
pinned between steps, and a plan that is dropped leaves no trace. A safe plan's images fit together.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from kvplane.dataplane.runner.interface import ImageKey, RowImage


class Changes(NamedTuple):
    forgets: list[ImageKey]
    encodes: list[RowImage]


class EncoderCache:
    def __init__(self, capacity: int) -> None:
        self._free = capacity  # embedding tokens
        self._lengths: dict[ImageKey, int] = {}  # the least recently read first
        self._dropped: list[ImageKey] = []  # which the runner has yet to be told of

    def __contains__(self, key: ImageKey) -> bool:
        return key in self._lengths

    def drop(self, key: ImageKey) -> None:
        if key in self:
            self._free += self._lengths.pop(key)
            self._dropped.append(key)

    def read(
        self, images: Sequence[RowImage], still_needed: Callable[[], Iterable[ImageKey]]
    ) -> Changes:
        """A step reads these. `still_needed` gives the keys to drop last, the worthiest first."""
        encodes = []
        for image in images:
            if self._lengths.pop(image.key, None) is None:
                encodes.append(image)
                self._free -= image.span.length
            self._lengths[image.key] = image.span.length
        if self._free < 0:
            kept = dict.fromkeys([*(image.key for image in images), *still_needed()])
            spare = [key for key in self._lengths if key not in kept]
            for key in (*spare, *filter(self.__contains__, reversed(kept))):
                self.drop(key)
                if self._free >= 0:
                    break
            assert all(image.key in self for image in images), "the encoder's cache overflows"
        forgets = self._dropped
        self._dropped = []
        return Changes(forgets=forgets, encodes=encodes)
