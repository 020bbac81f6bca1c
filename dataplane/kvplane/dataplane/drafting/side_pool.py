"""Where a draft model's KV lies, and which of it is there.

Each block of the pool has a side block for each of the draft model's layer groups. A request uses
those beside the blocks of its own first group, which is one of full attention if the model has any.

The ledger knows nothing of side blocks. It shares, swaps and replaces blocks as ever, and so leaves
requests with side blocks that hold nothing, or another request's KV. So each slot has a digest of
the tokens that its KV was computed from, and counts as read only for a request with that digest.
"""

from array import array
from collections.abc import Sequence
from itertools import accumulate, islice

import numpy as np
from numpy.typing import NDArray

from kvplane.contract.footprint import Footprint
from kvplane.dataplane.kv.account import NO_BLOCK

_UNREAD = 0


class Digests:
    """For each token of a request, a hash of the cache scope and all tokens up to that one.

    Python keys the hash of a text with a secret of the process, so no client can aim at another's.
    """

    def __init__(self, scope: str) -> None:
        self.values = array("q")
        self._first = hash(f"scope {scope}")

    def extend(self, tokens: Sequence[int]) -> None:
        last = self.values[-1] if self.values else self._first
        chain = accumulate(tokens, lambda digest, token: hash((digest, token)), initial=last)
        self.values.extend(islice(chain, 1, None))


class SidePool:
    def __init__(self, footprint: Footprint, kv_blocks: int, groups: int) -> None:
        """`footprint` is the target's, and `groups` are the draft model's."""
        self.size = (kv_blocks + 1) * groups
        self.blank = list(range(kv_blocks * groups, self.size))
        """These hold zeros, and stand in for blocks that the target's window has left behind."""
        self._footprint = footprint
        self._kv_blocks = kv_blocks
        self._groups = np.arange(groups, dtype=np.int32)
        self._digests = np.full((kv_blocks + 1, footprint.block_size), _UNREAD, np.int64)

    def hosts(self, block_table: Sequence[int]) -> NDArray[np.int32]:
        """For each block of a request's tokens, the block beside which their KV lies."""
        hosts = np.array(block_table[:: len(self._footprint.windows)], np.int32)
        hosts[hosts == NO_BLOCK] = self._kv_blocks
        return hosts

    def block_table(self, hosts: NDArray[np.int32]) -> "array[int]":
        return array("i", (hosts[:, None] * len(self._groups) + self._groups).tobytes())

    def first_unread(self, hosts: NDArray[np.int32], digests: Digests) -> int:
        """The first position that needs a pass. That of the last token always does."""
        size = self._footprint.block_size
        wanted = np.frombuffer(digests.values, np.int64)[:-1]
        hosts = hosts[: len(wanted) // size + 1]
        # A block's last slot vouches for the others, since a write clears the slots after it.
        is_read = self._digests[hosts[:-1], -1] == wanted[size - 1 :: size]
        is_read |= hosts[:-1] == self._kv_blocks
        block = _first_false(is_read)
        own = wanted[block * size :][:size]
        return block * size + _first_false(self._digests[hosts[block], : len(own)] == own)

    def note_read(self, hosts: NDArray[np.int32], digests: Digests, start: int, end: int) -> None:
        size = self._footprint.block_size
        blocks, offsets = np.divmod(np.arange(start, end), size)
        self._digests[hosts[blocks[-1]], offsets[-1] :] = _UNREAD
        self._digests[hosts[blocks], offsets] = digests.values[start:end]


def _first_false(flags: NDArray[np.bool_]) -> int:
    return len(flags) if flags.all() else int(flags.argmin())
