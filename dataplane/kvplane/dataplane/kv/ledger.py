"""The ledger: which request holds which KV blocks on this node, in the pool and in swap space.

Plans speak of counts; only the ledger knows block ids. A block is free exactly when it has
no holder, a plan is applied whole or not at all, and a block enters the prefix cache only
after its KV is written.
"""

import hashlib
import secrets
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from kvplane.contract.footprint import FULL_ATTENTION, Footprint
from kvplane.contract.snapshot import NO_RUN
from kvplane.dataplane.kv.account import Account, Run
from kvplane.dataplane.kv.free_list import FreeList
from kvplane.dataplane.kv.prefix_cache import PrefixCache

Chunks = Sequence[tuple[Account, int]]


class Holding(NamedTuple):
    """An account as a snapshot counts it. For a waiting one, what it would start with."""

    computed: int
    swapped: int
    shared_run: int  # the id of the last run that another account holds or hits too
    shared_blocks: int


class Moves(NamedTuple):
    """Blocks to copy before the step, as (from, to)."""

    outgoing: list[tuple[int, int]]
    incoming: list[tuple[int, int]]


class Ledger:
    def __init__(
        self, footprint: Footprint, kv_blocks: int, prefix_caching: bool, swap_blocks: int = 0
    ) -> None:
        assert footprint.windows == (FULL_ATTENTION,), "an account has one block table"
        self.footprint, self.kv_blocks, self.swap_blocks = footprint, kv_blocks, swap_blocks
        self._prefix_caching = prefix_caching
        self._cache = PrefixCache()
        self._pool, self._swap_space = FreeList(kv_blocks), FreeList(swap_blocks)
        # The audit stores these hashes. Without a secret, it would confirm a guessed prompt.
        self._key = secrets.token_bytes(16)

    @property
    def free_blocks(self) -> int:
        return len(self._pool) + self._cache.idle_blocks

    @property
    def free_swap_blocks(self) -> int:
        return len(self._swap_space)

    def open(self, number: int, prompt: "array[int]", scope: str) -> Account:
        digest = hashlib.blake2b(scope.encode(), key=self._key, digest_size=16).digest()
        prompt_blocks = len(prompt) // self.footprint.block_size
        account = Account(prompt, prompt_blocks, digest, self._cache.root, number)
        self._hash_blocks(account, prompt_blocks)
        self._cache.stale.add(account)
        return account

    def close(self, account: Account) -> None:
        self._release(account)
        self._drop_swapped(account)
        self._cache.forget(account)

    def changed_holdings(self) -> Iterator[tuple[int, Holding]]:
        """By account number, the holdings that have changed other than by growing in a step.

        This looks up the cache hits that `apply` will pin.
        """
        cache, block_size = self._cache, self.footprint.block_size
        # Sorted, because the order decides which blocks are reclaimed first.
        for account in sorted(cache.stale, key=attrgetter("number")):
            if not account.table:
                # The last token is always computed, since its logits are wanted.
                usable = min((len(account.tokens) - 1) // block_size, len(account.hashes))
                cache.follow(account, usable)
                end = account.leaf.end
                cache.await_block(account, account.hashes[end] if end < usable else None)
        stale, cache.stale = cache.stale, set()
        for account in stale:
            computed = self._start(account)
            swapped = 0 if account.table else computed - account.leaf.end * block_size
            shared = next((r for r in account.leaf.path() if len(r.members) > 1), cache.root)
            yield account.number, Holding(computed, swapped, shared.id, shared.end)

    def shared_runs(self, ids: list[int]) -> tuple[list[int], list[tuple[int, int, int]]]:
        """A snapshot's table of these runs and their ancestors, and the row of each id in it."""
        rows: list[tuple[int, int, int]] = []
        indexes = {self._cache.root: NO_RUN}
        leaves = [self._cache.runs[run_id] for run_id in ids]
        for leaf in leaves:
            unlisted, run = [], leaf
            while run not in indexes:
                unlisted.append(run)
                assert run.parent is not None
                run = run.parent
            index = indexes[run]
            for run in reversed(unlisted):
                rows.append((index, len(run.blocks), run.holders))
                index = indexes[run] = len(rows) - 1
        return [indexes[leaf] for leaf in leaves], rows

    def apply(self, victims: Sequence[tuple[Account, bool]], grants: Chunks) -> Moves:
        """Evict the victims, each with a swap or without, and give every grant its blocks."""
        footprint, block_size = self.footprint, self.footprint.block_size
        admitted, growing = [], []
        for account, chunk in grants:
            if account.computed + chunk <= len(account.table) * block_size:
                continue
            if account.table:
                growing.append((account, footprint.growth(account.computed, chunk)))
            else:
                peak = footprint.peak(self._start(account), chunk)
                growing.append((account, peak - account.leaf.end))
                admitted.append(account)
        needed = sum(blocks for _, blocks in growing)
        assert needed <= self._free_after([a for a, _ in victims], admitted), "the pool overflows"
        leaving = sum(len(account.table) for account, swap in victims if swap)
        assert leaving <= self.free_swap_blocks, "the swap space overflows"

        moves = Moves([], [])
        for account, swap in victims:
            if swap:
                account.swapped = account.computed
                account.swap_table = self._swap_space.take(len(account.table))
                moves.outgoing.extend(zip(account.table, account.swap_table, strict=True))
            self._release(account)
            self._cache.stale.add(account)
        # A cached block with no holder counts as free. Pin the hits first, or one request
        # could be handed a block that the next is about to reuse.
        for account in admitted:
            self._cache.pin(account.leaf)
            self._cache.await_block(account, None)
            self._cache.stale.add(account)
            account.computed, account.table = self._start(account), _blocks_of(account.leaf)
        for account, count in growing:
            account.table += (blocks := self._pool.take(count))
            if len(blocks) < count:
                account.table += self._cache.reclaim(count - len(blocks))
        for account in admitted:
            hit = account.leaf.end
            moves.incoming.extend(zip(account.swap_table[hit:], account.table[hit:], strict=False))
            self._drop_swapped(account)
        return moves

    def advance(self, grants: Chunks) -> None:
        """The step has run: its chunks are in KV, and their full blocks can be shared."""
        block_size, caching = self.footprint.block_size, self._prefix_caching
        for account, chunk in grants:
            account.computed += chunk
            if caching and account.computed // block_size > account.leaf.end:
                self._publish(account, account.computed // block_size)

    def _start(self, account: Account) -> int:
        """The position at which the account's next chunk starts."""
        if account.table:
            return account.computed
        return max(account.leaf.end * self.footprint.block_size, account.swapped)

    def _release(self, account: Account) -> None:
        if account.table:
            self._pool.give_back(account.table[account.leaf.end :])
            self._cache.unpin(account.leaf)
        account.table, account.computed = [], 0

    def _drop_swapped(self, account: Account) -> None:
        self._swap_space.give_back(account.swap_table)
        account.swap_table, account.swapped = [], 0

    def _free_after(self, victims: Sequence[Account], admitted: Sequence[Account]) -> int:
        if not victims and not admitted:
            return self.free_blocks
        change = Counter(run for account in admitted for run in account.leaf.path())
        change.subtract(run for account in victims for run in account.leaf.path())
        private = sum(len(account.table) - account.leaf.end for account in victims)
        shared = sum(
            len(run.blocks) * (bool(run.holders) - bool(run.holders + holders))
            for run, holders in change.items()
        )
        return self.free_blocks + private + shared

    def _publish(self, account: Account, full: int) -> None:
        self._hash_blocks(account, full)
        start = account.leaf
        self._cache.follow(account, full)
        if (twin := account.leaf) is not start:
            # Someone else has computed the same blocks. Keep one copy.
            self._cache.pin(twin)
            self._cache.unpin(start)
            self._pool.give_back(account.table[start.end : twin.end])
            account.table[: twin.end] = _blocks_of(twin)
        if twin.end < full:
            self._cache.extend(account, full)

    def _hash_blocks(self, account: Account, count: int) -> None:
        if not self._prefix_caching:
            return
        size, hashes = self.footprint.block_size, account.hashes
        digest = hashes[-1] if hashes else account.scope
        for start in range(len(hashes) * size, count * size, size):
            block = account.tokens[start : start + size].tobytes()
            digest = hashlib.blake2b(digest + block, digest_size=16).digest()
            hashes.append(digest)


def _blocks_of(leaf: Run) -> list[int]:
    return [block for run in reversed(list(leaf.path())) for block in run.blocks]
