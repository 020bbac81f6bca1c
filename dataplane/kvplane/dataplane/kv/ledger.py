"""The ledger: which request holds which KV blocks on this node.

Plans speak of counts; only the ledger knows block ids. A block is free exactly when it has
no holder, a plan is applied whole or not at all, and a block enters the prefix cache only
after its KV is written.
"""

import hashlib
import secrets
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvplane.contract.footprint import FULL_ATTENTION, Footprint
from kvplane.contract.snapshot import NO_RUN
from kvplane.dataplane.kv.prefix_cache import PrefixCache, Run

Triple = tuple[int, int, int]


@dataclass(eq=False, slots=True)
class Account:
    """One request's tokens, and the blocks that hold their KV."""

    tokens: "array[int]"
    prompt_blocks: int  # full blocks of the prompt
    scope: bytes  # only accounts of one scope share blocks
    leaf: Run  # the end of its cached blocks; while it waits, of its latest cache hit
    computed: int = 0
    table: list[int] = field(default_factory=list)  # empty exactly while it waits
    hashes: list[bytes] = field(default_factory=list)


class Ledger:
    def __init__(self, footprint: Footprint, kv_blocks: int, prefix_caching: bool) -> None:
        assert footprint.windows == (FULL_ATTENTION,), "an account has one block table"
        self.footprint, self.kv_blocks = footprint, kv_blocks
        self._prefix_caching = prefix_caching
        self._cache = PrefixCache()
        self._returned: list[int] = []
        self._never_used = range(kv_blocks)
        # The audit stores these hashes. Without a secret, it would confirm a guessed prompt.
        self._key = secrets.token_bytes(16)

    @property
    def free_blocks(self) -> int:
        return len(self._returned) + len(self._never_used) + self._cache.idle_blocks

    def open(self, prompt: "array[int]", scope: str) -> Account:
        digest = hashlib.blake2b(scope.encode(), key=self._key, digest_size=16).digest()
        prompt_blocks = len(prompt) // self.footprint.block_size
        account = Account(prompt, prompt_blocks, digest, self._cache.root)
        self._hash_blocks(account, prompt_blocks)
        return account

    def describe(self, accounts: Sequence[Account]) -> tuple[list[Triple], list[Triple]]:
        """Count for a snapshot, and look up the cache hits that `apply` will then pin.

        Returns (computed, leaf, private blocks) by account and (parent, blocks, holders) by run.
        """
        root, block_size = self._cache.root, self.footprint.block_size
        hitting = []
        for account in accounts:
            if account.hashes and not account.table:
                # The last token is always computed, since its logits are wanted.
                usable = min((len(account.tokens) - 1) // block_size, len(account.hashes))
                account.leaf = self._cache.match(root, account.hashes, usable)
                if account.leaf is not root:
                    hitting.append(account)
        hits = Counter(run for account in hitting for run in account.leaf.path())

        rows, runs = [], _RunTable(root)
        for account in accounts:
            run, blocks, computed = account.leaf, len(account.table), account.computed
            if not blocks:
                blocks, computed = run.end, run.end * block_size
            while run.parent is not None and run.holders + hits.get(run, 0) == 1:
                run = run.parent
            rows.append((computed, NO_RUN if run is root else runs.index(run), blocks - run.end))
        return rows, runs.rows

    def apply(self, victims: Sequence[Account], grants: Sequence[tuple[Account, int]]) -> None:
        """Evict the victims, then give every grant the blocks for its chunk."""
        block_size = self.footprint.block_size
        admitted, growing = [], []
        for account, chunk in grants:
            computed = account.computed
            if not account.table:
                admitted.append(account)
                computed = account.leaf.end * block_size
            elif computed + chunk <= len(account.table) * block_size:
                continue
            growing.append((account, self.footprint.growth(computed, chunk)))
        needed = sum(blocks for _, blocks in growing)
        assert needed <= self._free_after(victims, admitted), "the plan overdraws the pool"

        for account in victims:
            self.release(account)
        # A cached block with no holder counts as free. Pin the hits first, or one request
        # could be handed a block that the next is about to reuse.
        for account in admitted:
            self._cache.pin(account.leaf)
            account.table = _blocks_of(account.leaf)
            account.computed = len(account.table) * block_size
        for account, blocks in growing:
            account.table += self._allocate(blocks)

    def advance(self, grants: Sequence[tuple[Account, int]]) -> None:
        """The step has run: its chunks are in KV, and their full blocks can be shared."""
        block_size = self.footprint.block_size
        for account, chunk in grants:
            account.computed += chunk
            if self._prefix_caching and account.computed // block_size > account.leaf.end:
                self._publish(account, account.computed // block_size)

    def release(self, account: Account) -> None:
        if account.table:
            self._returned += account.table[account.leaf.end :]
            self._cache.unpin(account.leaf)
        account.table, account.computed, account.leaf = [], 0, self._cache.root

    def _free_after(self, victims: Sequence[Account], admitted: Sequence[Account]) -> int:
        change = Counter(run for account in admitted for run in account.leaf.path())
        change.subtract(run for account in victims for run in account.leaf.path())
        private = sum(len(account.table) - account.leaf.end for account in victims)
        shared = sum(
            len(run.blocks) * (bool(run.holders) - bool(run.holders + holders))
            for run, holders in change.items()
        )
        return self.free_blocks + private + shared

    def _allocate(self, count: int) -> list[int]:
        # Used blocks first, so that memory is touched only as the load requires.
        blocks = self._returned[-count:]
        del self._returned[-count:]
        if missing := count - len(blocks):
            blocks += self._never_used[:missing]
            self._never_used = self._never_used[missing:]
            blocks += self._cache.reclaim(count - len(blocks))
        return blocks

    def _publish(self, account: Account, full: int) -> None:
        self._hash_blocks(account, full)
        start = account.leaf
        twin = self._cache.match(start, account.hashes, full)
        if twin is not start:
            # Someone else has computed the same blocks. Keep one copy.
            self._cache.pin(twin)
            self._cache.unpin(start)
            self._returned += account.table[start.end : twin.end]
            account.table[: twin.end] = _blocks_of(twin)
            account.leaf = twin
        if twin.end < full:
            fresh = slice(twin.end, full)
            account.leaf = self._cache.extend(twin, account.hashes[fresh], account.table[fresh])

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


class _RunTable:
    """Numbers the runs of one snapshot, parents first."""

    def __init__(self, root: Run) -> None:
        self.rows: list[Triple] = []
        self._indexes = {root: NO_RUN}

    def index(self, leaf: Run) -> int:
        unlisted, run = [], leaf
        while run not in self._indexes:
            unlisted.append(run)
            assert run.parent is not None
            run = run.parent
        index = self._indexes[run]
        for run in reversed(unlisted):
            self.rows.append((index, len(run.blocks), run.holders))
            index = self._indexes[run] = len(self.rows) - 1
        return index
