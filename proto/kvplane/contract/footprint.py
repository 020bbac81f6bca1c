"""The one place where KV blocks are counted.

Pool sizing, `max_model_len`, the check of a request's length, the policy and the ledger all ask
this object, so whatever one of them lets in, the others can hold.
"""

from bisect import bisect_right
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Column = NDArray[np.int64]
Count = TypeVar("Count", int, Column)

FULL_ATTENTION = 0


@dataclass(frozen=True, slots=True)
class Footprint:
    """Blocks per request, for one request or a column of them.

    `windows` has an entry per layer group: its sliding window in tokens, or FULL_ATTENTION.
    Each group takes blocks of its own from the one pool. The recurrent layers together are a group
    of a third kind: their state takes `state_blocks` from a request's first token on.
    """

    block_size: int
    windows: tuple[int, ...] = (FULL_ATTENTION,)
    state_blocks: int = 0

    def held(self, computed: Count) -> Count:
        """Blocks held between steps, with `computed` tokens in KV."""
        blocks = self.table_length(computed)
        if self.state_blocks:
            blocks = blocks + (computed > 0) * self.state_blocks
        for window in filter(None, self.windows):
            behind = computed - window + 1
            blocks = blocks - (behind + abs(behind)) // 2 // self.block_size
        return blocks

    def table_length(self, tokens: Count) -> Count:
        """The entries of a block table: one for each block of tokens in each group with KV."""
        return self._spanned(tokens) * len(self.windows)

    def behind(self, computed: int, window: int) -> int:
        """How many blocks a group has given back, with `computed` tokens in KV."""
        return max(0, computed - window + 1) // self.block_size if window else 0

    def growth(self, computed: Count, chunk: Count) -> Count:
        """New blocks that computing `chunk` more tokens takes."""
        last = computed - 1
        blocks = ((last + chunk) // self.block_size - last // self.block_size) * len(self.windows)
        if self.state_blocks:
            blocks = blocks + (computed < 1) * (chunk > 0) * self.state_blocks
        return blocks

    def peak(self, computed: Count, chunk: Count) -> Count:
        """Blocks held during a step that computes `chunk` more tokens."""
        return self.held(computed) + self.growth(computed, chunk)

    def largest_chunk(self, computed: int, new_blocks: int) -> int:
        """The most tokens that can be added with `new_blocks` more blocks."""
        if not computed:
            new_blocks = max(0, new_blocks - self.state_blocks)
        blocks = self._spanned(computed) + new_blocks // len(self.windows)
        return blocks * self.block_size - computed

    def blocks(self, tokens: Count, max_chunk: int) -> Count:
        """The highest peak on the way to `tokens`, in chunks of up to `max_chunk`."""
        spanned = self._spanned(tokens)
        blocks = spanned * len(self.windows) + self.state_blocks
        for window in filter(None, self.windows):
            # The window may start anywhere in a block, hence one more.
            spared = spanned - (self._spanned(window - 1 + max_chunk) + 1)
            blocks = blocks - (spared + abs(spared)) // 2
        return blocks

    def most_tokens(self, kv_blocks: int, max_chunk: int, up_to: int) -> int:
        """The longest request, of `up_to` tokens at most, that an empty pool holds."""
        lengths = range(1, up_to + 1)
        return bisect_right(lengths, kv_blocks, key=lambda n: self.blocks(n, max_chunk))

    def tokens_worth(self, blocks: Count) -> Count:
        """How many tokens have as much KV as these blocks. A token has KV in every group."""
        return -(-blocks * self.block_size // len(self.windows))

    def prefix_tokens(self, shared_blocks: Count) -> Count:
        """The tokens that a victim need not compute again, thanks to a shared prefix.

        Only the groups with full attention share blocks. A state is computed from the start, since
        a pool that is full keeps no checkpoint.
        """
        if self.state_blocks:
            return shared_blocks * 0
        return shared_blocks // max(1, self.windows.count(FULL_ATTENTION)) * self.block_size

    def _spanned(self, tokens: Count) -> Count:
        return (tokens + (self.block_size - 1)) // self.block_size
