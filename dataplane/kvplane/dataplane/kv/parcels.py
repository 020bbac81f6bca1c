"""Parcels: the KV that another node has sent ahead of a request.

Nobody holds a parcel. Its blocks count as free, so no plan knows of it and it evicts nobody. It is
the last thing that the pool reclaims, and a request that loses its parcel computes the KV again.
A request that is admitted takes its parcel's blocks as they are, with no copy.
"""

import hashlib
import sys
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from kvplane.contract.footprint import Footprint
from kvplane.dataplane.kv.account import NO_BLOCK, Account
from kvplane.dataplane.kv.pool import Idleness, Pool
from kvplane.dataplane.kv.prefix_cache import PrefixCache
from kvplane.dataplane.protocol.images import ImageSpan
from kvplane.dataplane.protocol.kv_transfer import Seal, TransferError
from kvplane.dataplane.protocol.prefix_hashes import feed
from kvplane.dataplane.protocol.submission import Submission


@dataclass(eq=False, slots=True)
class Parcel:
    blocks: dict[int, int] = field(default_factory=dict)  # by place
    seal: Seal | None = None  # once it is complete
    account: Account | None = None  # which waits to be admitted with it


def seal_of(scope: str, tokens: "array[int]", length: int, images: Sequence[ImageSpan]) -> Seal:
    digest = hashlib.blake2b(hashlib.blake2b(scope.encode()).digest(), digest_size=32)
    feed(digest, tokens, 0, length, images)
    return Seal(tokens=length, digest=digest.digest())


def block_at(account: Account, place: int) -> int:
    return account.table[place] if place >= 0 else account.state[-1 - place]


def places_held(footprint: Footprint, tokens: int, first: int = 0) -> Iterator[int]:
    """Those of a request with so many tokens in KV: its table from `first` on, then its state."""
    width = len(footprint.windows)
    behind = [footprint.behind(tokens, window) for window in footprint.windows]
    for place in range(max(first, min(behind) * width), footprint.table_length(tokens)):
        if place // width >= behind[place % width]:
            yield place
    yield from range(-1, -1 - footprint.state_blocks, -1)


class Parcels:
    def __init__(self, footprint: Footprint, tree: PrefixCache, pool: Pool) -> None:
        self.idle_blocks = 0
        self.expected: dict[str, Parcel] = {}  # by the id of a request that has yet to come
        self._footprint = footprint
        self._tree = tree
        self._pool = pool
        self._kept: dict[Parcel, None] = {}  # the oldest first
        self._claimed: dict[Account, Parcel] = {}

    @property
    def idlest(self) -> Idleness | None:
        return (True, sys.maxsize) if self.idle_blocks else None

    def reclaim(self, wanted: int) -> list[int]:
        return self._remove(next(reversed(self._kept)))

    # Arriving

    def open(self) -> Parcel:
        parcel = Parcel()
        self._kept[parcel] = None
        return parcel

    def extend(self, parcel: Parcel, places: Sequence[int]) -> list[int]:
        """Return a block for each place. No waiting request loses its cache hit for them."""
        if parcel not in self._kept:
            raise TransferError("the target has needed the room for its own requests")
        if parcel.seal or len({*places} - parcel.blocks.keys()) < len(places):
            raise TransferError("the source has sent a block twice")
        has_room = len(places) <= self._pool.free_blocks - self.idle_blocks
        blocks = self._pool.take(len(places), sparing=True) if has_room else []
        if len(blocks) < len(places):
            raise TransferError("the target has too few free KV blocks")
        parcel.blocks.update(zip(places, blocks, strict=True))
        self.idle_blocks += len(blocks)
        return blocks

    def seal(self, parcel: Parcel, seal: Seal) -> None:
        """What a sliding window has left behind since it was sent goes back to the pool."""
        places = set(places_held(self._footprint, seal.tokens))
        if not places <= parcel.blocks.keys():
            raise TransferError("the source has left out a block")
        passed = [parcel.blocks.pop(place) for place in sorted(parcel.blocks.keys() - places)]
        self._pool.give_back(passed)
        self.idle_blocks -= len(passed)
        parcel.seal = seal

    def pretend(self, submission: Submission, tokens: int) -> None:
        """For a model without KV, before the request comes: it brings that of so many tokens."""
        parcel = self.expected[submission.id] = self.open()
        known = array("i", submission.prompt + submission.output)
        with suppress(TransferError):
            self.extend(parcel, list(places_held(self._footprint, tokens)))
            self.seal(parcel, seal_of(submission.scope, known, tokens, submission.images))

    def drop(self, parcel: Parcel) -> None:
        if parcel in self._kept:
            self._pool.give_back(self._remove(parcel))

    # Being used

    def claim(self, parcel: Parcel, account: Account, scope: str) -> None:
        """Give it to a new account, if it is the KV of that account's own prompt and scope."""
        seal = parcel.seal
        # The last token is always computed, since its logits are wanted.
        usable = seal and seal.tokens < len(account.tokens) and account.reads_cache
        if not (
            seal and usable and seal == seal_of(scope, account.tokens, seal.tokens, account.images)
        ):
            self.drop(parcel)
        elif parcel in self._kept:
            parcel.account = account
            account.brought = seal.tokens
            self._claimed[account] = parcel

    def take(self, account: Account) -> None:
        """Fill the gaps that its cache hit has left in its tables."""
        parcel = self._claimed[account]
        spare = []
        for place, block in parcel.blocks.items():
            if block_at(account, place) != NO_BLOCK:
                spare.append(block)
            elif place >= 0:
                account.table[place] = block
            else:
                account.state[-1 - place] = block
        self._remove(parcel)
        self._pool.give_back(spare)

    def forget(self, account: Account) -> None:
        if parcel := self._claimed.get(account):
            self.drop(parcel)

    def _remove(self, parcel: Parcel) -> list[int]:
        del self._kept[parcel]
        self.idle_blocks -= len(parcel.blocks)
        if account := parcel.account:
            del self._claimed[account]
            account.brought = 0
            self._tree.stale.add(account)
            parcel.account = None
        return list(parcel.blocks.values())
