"""Drafts by finding a request's latest tokens among its earlier ones, and copying what followed.

Each request has an index of its own, so no request's text can change another's drafts. A lookup
reads a fixed number of slots and compares a bounded number of tokens, whatever the text is.
"""

from array import array
from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvplane.dataplane.drafting.options import LONGEST_DRAFT, LONGEST_NGRAM, SpeculativeConfig
from kvplane.dataplane.runner.interface import DraftAsk

INDEXED_IN_A_STEP = 16_384
"""Tokens, of all requests together. A longer prompt gets no draft for its first few steps."""

_FEWEST_SLOTS = 1 << 14
_SLOTS_FOR_AN_NGRAM = 2
_MULTIPLIERS = np.random.default_rng(0).integers(1 << 64, size=LONGEST_NGRAM, dtype=np.uint64) | 1

_SURE_MATCH = 5  # so long a match is taken for a copy
_EDIT_TOKENS = 24  # for so many tokens, a copy that broke off is expected to resume
_EDIT_SHIFTS = (0, 1, -1, 2, -2, 3, -3, 4, -4)  # what an edit may add to its length
_CREDIT = 8  # what the part before an edit adds to the match after it


class _Copy(NamedTuple):
    distance: int  # back to its source
    seen_at: int  # the request's length then

    def resuming(self, length: int) -> list[int]:
        """The distances at which it may go on, perhaps after an edit."""
        if length - self.seen_at > _EDIT_TOKENS:
            return []
        distances = (self.distance + shift for shift in _EDIT_SHIFTS)
        return [distance for distance in distances if 0 < distance < length]


class NgramDrafter:
    keeps_kv = False
    tokens_read = 0

    def __init__(self, config: SpeculativeConfig) -> None:
        self.most_tokens = config.num_speculative_tokens
        self._shortest = config.prompt_lookup_min
        self._hashing = _hashing(config.prompt_lookup_min, config.prompt_lookup_max)
        self._indexes: dict[int, _Index] = {}

    def propose(self, asks: Sequence[DraftAsk]) -> list[list[int]]:
        drafts = []
        allowance = INDEXED_IN_A_STEP
        for ask in asks:
            if ask.number not in self._indexes:
                self._indexes[ask.number] = _Index(self._hashing)
            index = self._indexes[ask.number]
            # Beyond the allowance, a request still keeps up with its own output.
            allowance -= index.extend(ask.tokens, max(allowance, 2 * (self.most_tokens + 1)))
            drafts.append(self._draft(ask, index))
        return drafts

    def forget(self, number: int) -> None:
        self._indexes.pop(number, None)

    def _draft(self, ask: DraftAsk, index: "_Index") -> list[int]:
        tokens = ask.tokens
        resuming = index.copy.resuming(len(tokens)) if index.copy else []
        matches = {each: _match(tokens, each) for each in dict.fromkeys(resuming + index.distances)}
        credited = matches | {each: matches[each] + _CREDIT for each in resuming if matches[each]}
        distance = max(credited, key=credited.__getitem__, default=0)  # of equals, the first
        if not distance or credited[distance] < self._shortest:
            return []
        if credited[distance] >= _SURE_MATCH and matches[distance] > 1:
            index.copy = _Copy(distance=distance, seen_at=len(tokens))
        # The longer a text has followed an earlier one, the longer it is likely to go on so.
        length = min(ask.most, credited[distance])
        source = tokens[len(tokens) - distance : len(tokens) - distance + length]
        return list(islice(cycle(source), length))  # A copy that runs into itself repeats.


class _Index:
    """Where each n-gram of a request last ended, for a few values of n.

    It is a hash table without chains: of two n-grams with one slot, the earlier is forgotten.
    """

    def __init__(self, hashing: NDArray[np.uint64]) -> None:
        self.distances: list[int] = []  # back to where the latest n-grams may have ended before
        self.copy: _Copy | None = None  # the latest
        self._hashing = hashing
        self._ends = np.zeros(0, np.int32)  # 0 in an empty slot
        self._length = 0  # of the tokens that it has been through

    def extend(self, tokens: "array[int]", most: int) -> int:
        """Go through up to `most` more tokens, and say how many it did."""
        longest, sizes = self._hashing.shape
        slots = len(tokens) * sizes * _SLOTS_FOR_AN_NGRAM
        if slots > len(self._ends):
            self._ends = np.zeros(max(_FEWEST_SLOTS, 1 << slots.bit_length()), np.int32)
            self._length = 0
        start = self._length
        end = self._length = min(len(tokens), start + most)
        if start == end:
            return 0
        padding = array("i", [-1]) * (longest - 1 - start)
        padded = padding + tokens[max(0, start + 1 - longest) : end]
        ngrams = np.ndarray((end - start, longest), np.uint32, padded, strides=(4, 4))
        bits = len(self._ends).bit_length() - 1
        hashes = (ngrams @ self._hashing) >> (64 - bits)
        self._ends[hashes[:-1]] = np.arange(start + 1, end)[:, None]
        before = self._ends[hashes[-1]].tolist() if end == len(tokens) else []
        self._ends[hashes[-1]] = end
        self.distances = [end - each for each in before if each]
        return end - start


def _hashing(shortest: int, longest: int) -> NDArray[np.uint64]:
    """Times the latest `longest` tokens, it gives a hash for each size of n-gram, longest first."""
    sizes = dict.fromkeys((longest, round((shortest * longest) ** 0.5), shortest))
    counts = np.arange(longest, 0, -1)[:, None] <= list(sizes)
    hashing: NDArray[np.uint64] = _MULTIPLIERS[:longest, None] * counts
    return hashing


def _match(tokens: "array[int]", distance: int) -> int:
    """How many of the latest tokens repeat those `distance` before them."""
    most = min(max(LONGEST_NGRAM, LONGEST_DRAFT), len(tokens) - distance)
    for back in range(1, most + 1):
        if tokens[-back] != tokens[-back - distance]:
            return back - 1
    return most
