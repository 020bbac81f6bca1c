"""The ledger: which request holds which KV blocks on this node, in the pool and in swap space.

Plans speak of counts; only the ledger knows block ids. A block is free exactly when it has
no holder, a plan is applied whole or not at all, and no step reads a cached block before
an earlier step has written it.

Each kind of layer group has a cache of its own: full attention a tree of shared blocks, sliding
windows the blocks that they have left behind, and recurrent layers checkpoints of their state.
"""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from operator import attrgetter
from typing import NamedTuple

from kvplane.contract.footprint import FULL_ATTENTION, Footprint
from kvplane.contract.snapshot import NO_RUN
from kvplane.dataplane.kv.account import NO_BLOCK, Account, Run
from kvplane.dataplane.kv.free_list import FreeList
from kvplane.dataplane.kv.group_cache import Gap, GroupCache, LookUp
from kvplane.dataplane.kv.parcels import Parcels
from kvplane.dataplane.kv.pool import Pool
from kvplane.dataplane.kv.prefix_cache import PrefixCache
from kvplane.dataplane.kv.state_cache import StateCache
from kvplane.dataplane.kv.window_cache import WindowCache
from kvplane.dataplane.protocol.cache_events import CacheEvent
from kvplane.dataplane.protocol.images import ImageSpan
from kvplane.dataplane.protocol.prefix_hashes import feed, start_hash

Chunks = Sequence[tuple[Account, int]]


class Holding(NamedTuple):
    """An account as a snapshot counts it. For a waiting one, what it would start with."""

    computed: int
    swapped: int  # the tokens' worth of KV that its admission copies from swap space
    shared_run: int  # the id of the last run that another account holds or hits too
    shared_blocks: int


class Moves(NamedTuple):
    """Blocks to copy before the step, as (from, to)."""

    outgoing: list[tuple[int, int]]
    incoming: list[tuple[int, int]]
    within: list[tuple[int, int]]


class Ledger:
    def __init__(
        self, footprint: Footprint, kv_blocks: int, prefix_caching: bool, swap_blocks: int = 0
    ) -> None:
        self._width = len(footprint.windows)
        self._full = footprint.windows.count(FULL_ATTENTION)
        assert not any(footprint.windows[: self._full]), "the groups with full attention lead"
        self.footprint = footprint
        self.kv_blocks = kv_blocks
        self.swap_blocks = swap_blocks
        self.prefix_caching = prefix_caching
        self._cache = PrefixCache(footprint.block_size, self._full)
        self._pool = Pool(kv_blocks)
        self._swap_space = FreeList(swap_blocks)
        self._windows: WindowCache | None = None
        if any(footprint.windows):
            self._windows = WindowCache(footprint, self._cache, self._pool)
        self._states: StateCache | None = None
        if footprint.state_blocks and prefix_caching:
            self._states = StateCache(footprint, self._cache, self._pool)
        self._group_caches: list[GroupCache] = [c for c in (self._windows, self._states) if c]
        self.parcels = Parcels(footprint, self._cache, self._pool)
        self._pool.caches += (self._cache, *self._group_caches, self.parcels)
        self._uncommitted: dict[Account, None] = {}  # each has a full block that awaits a token
        self._lent: dict[Account, int] = {}  # blocks at the end of its table, for a draft

    @property
    def free_blocks(self) -> int:
        return self._pool.free_blocks

    @property
    def lent_blocks(self) -> int:
        """These are free again once the running step lands, unless its drafts are accepted."""
        return sum(self._lent.values())

    @property
    def free_swap_blocks(self) -> int:
        return len(self._swap_space)

    def open(
        self,
        number: int,
        prompt: "array[int]",
        scope: str,
        twin: Account | None = None,
        images: Sequence[ImageSpan] = (),
    ) -> Account:
        """`twin` is an account with the same prompt, images and scope, so with the same hashes."""
        prompt_blocks = len(prompt) // self.footprint.block_size
        account = Account(
            tokens=prompt,
            prompt_tokens=len(prompt),
            prompt_blocks=prompt_blocks,
            hasher=start_hash(scope),
            leaf=self._cache.root,
            number=number,
            images=images,
            hashes=twin.hashes[:prompt_blocks] if twin else [],
        )
        feed(account.hasher, prompt, 0, len(account.hashes) * self.footprint.block_size, images)
        self._hash_blocks(account, prompt_blocks)
        self._cache.stale.add(account)
        return account

    def learn_output(self, account: Account) -> None:
        """It comes with output from another node, for which the cache may have blocks too."""
        self._hash_blocks(account, len(account.tokens) // self.footprint.block_size)

    def close(self, account: Account) -> None:
        self._release(account)
        self._drop_swapped(account)
        self.parcels.forget(account)
        self._cache.forget(account)
        for cache in self._group_caches:
            cache.close(account)

    def distrust(self, closed: Account) -> None:
        """Its KV gave no numbers. Take what nobody else holds of it out of the cache."""
        self._cache.follow(closed, len(closed.hashes))
        leaf = closed.leaf
        self._cache.forget(closed)
        self._pool.give_back(self._cache.drop(leaf))
        for cache in self._group_caches:
            self._pool.give_back(cache.drop(closed.hashes))

    def announce_cache(self) -> None:
        self._cache.announce()

    def take_cache_events(self) -> list[CacheEvent]:
        """All that has happened since the last call, from `announce_cache` on."""
        events = self._cache.events
        if not events:
            return []
        self._cache.events = []
        return events

    def changed_holdings(self) -> Iterator[tuple[int, Holding]]:
        """By account number, the holdings that have changed other than by growing in a step.

        This looks up the cache hits that `apply` will pin.
        """
        cache = self._cache
        block_size = self.footprint.block_size
        look_ups = [each.look_ups() for each in self._group_caches]
        # Sorted, because the order decides which blocks are reclaimed first.
        for account in sorted(cache.stale, key=attrgetter("number")):
            if not account.table:
                self._look_up(account, look_ups)
        stale = cache.stale
        cache.stale = set()
        for account in stale:
            computed = self._start(account)
            swaps_in = not account.table and account.swapped > account.hit * block_size
            uncached = self._uncached_blocks(account, computed) if swaps_in else 0
            shared = next((r for r in account.leaf.path() if len(r.members) > 1), cache.root)
            holding = Holding(
                computed=computed,
                swapped=self.footprint.tokens_worth(uncached),
                shared_run=shared.id,
                shared_blocks=shared.end * self._full,
            )
            yield account.number, holding

    def shared_runs(self, ids: list[int]) -> tuple[list[int], list[tuple[int, int, int]]]:
        """A snapshot's table of these runs and their ancestors, and the row of each id in it."""
        rows: list[tuple[int, int, int]] = []
        indexes = {self._cache.root: NO_RUN}
        leaves = [self._cache.runs[run_id] for run_id in ids]
        for leaf in leaves:
            unlisted = []
            run = leaf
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
        footprint = self.footprint
        block_size = self.footprint.block_size
        width = self._width
        admitted = []
        growing = []
        needed = 0
        for account, chunk in grants:
            if (account.computed + chunk) * width <= len(account.table) * block_size:
                continue
            start = self._start(account)
            growing.append((account, chunk))
            needed += footprint.growth(start, chunk)
            if not account.table:
                needed += self._uncached_blocks(account, start)
                admitted.append(account)
        assert needed <= self._free_after([a for a, _ in victims], admitted), "the pool overflows"
        leaving = sum(footprint.held(account.computed) for account, swap in victims if swap)
        assert leaving <= self.free_swap_blocks, "the swap space overflows"

        moves = Moves(outgoing=[], incoming=[], within=[])
        for account, swap in victims:
            if swap:
                self._swap_out(account, moves)
            self._release(account)
            self._cache.stale.add(account)
        # A cached block with no holder counts as free. Pin the hits first, or one request
        # could be handed a block that the next is about to reuse.
        for account, to_copy in [(account, self._pin_hit(account)) for account in admitted]:
            self._restore(account, to_copy, moves)
        counts = [footprint.table_length(a.computed + chunk) - len(a.table) for a, chunk in growing]
        taken = iter(self._pool.take(sum(counts)))
        for (account, _), count in zip(growing, counts, strict=True):
            account.table.extend(islice(taken, count))
        if self._states:
            moves.within.extend(self._states.replace_taken())
        return moves

    def checkpoints(
        self, accounts: Sequence[Account], chunks: Sequence[int]
    ) -> dict[int, Sequence[int]]:
        """Those of a step that has its blocks, by the index of their token in its batch."""
        return self._states.plan(accounts, chunks) if self._states else {}

    def reserve(self, accounts: Sequence[Account], chunks: Sequence[int]) -> None:
        """A step is launched or on a bridge, so later steps find its chunks in KV.

        They can share a block that it fills, unless that block's last token is yet to be drawn.
        """
        block_size = self.footprint.block_size
        caching = self.prefix_caching
        windows = self._windows
        for account, chunk in zip(accounts, chunks, strict=True):
            account.computed = computed = account.computed + chunk
            if computed // block_size > account.published and caching:
                self._publish_known(account)
            if windows:
                windows.slide(account, chunk)

    def commit(self) -> None:
        """A step has landed. Share the blocks that its accepted tokens fill in the next step."""
        uncommitted = self._uncommitted
        self._uncommitted = {}
        for account in uncommitted:
            self._publish_known(account)

    def lend(self, account: Account, draft: int) -> None:
        """Give a decode that is prepared, and yet to be launched, room for just this draft."""
        length = self.footprint.table_length
        decoded = account.computed + 1
        self._resize(account, length(decoded + draft))
        if draft:
            self._lent[account] = len(account.table) - length(decoded)
        else:
            self._lent.pop(account, None)

    def settle(self, account: Account) -> None:
        """If it had a draft, keep the KV of the tokens that it now has, and give back the rest."""
        if self._lent.pop(account, None) is not None:
            self.reserve([account], [len(account.tokens) - 1 - account.computed])
            self._resize(account, self.footprint.table_length(account.computed))

    def _resize(self, account: Account, length: int) -> None:
        table = account.table
        if length > len(table):
            table.extend(self._pool.take(length - len(table)))
        elif length < len(table):
            self._pool.give_back(table[length:].tolist())
            del table[length:]

    def _publish_known(self, account: Account) -> None:
        block_size = self.footprint.block_size
        known = min(account.computed, len(account.tokens)) // block_size
        if known > account.published:
            self._publish(account, known)
        if known < account.computed // block_size:
            self._uncommitted[account] = None

    def _look_up(self, account: Account, look_ups: list[LookUp]) -> None:
        cache = self._cache
        block_size = self.footprint.block_size
        # The last token is always computed, since its logits are wanted.
        usable = min((len(account.tokens) - 1) // block_size, len(account.hashes))
        if not account.reads_cache:
            usable = account.leaf.end
        cache.follow(account, usable)
        account.kv_hit = account.leaf.end
        account.hit = account.kv_hit if self._full else usable
        if look_ups:
            account.hit = _agreed_hit(account, account.hit, look_ups)
            cache.retreat(account, self._start(account) // block_size)
        cache.await_block(account, account.hashes[account.hit] if account.hit < usable else None)

    def _start(self, account: Account) -> int:
        """The position at which the account's next chunk starts."""
        if account.table:
            return account.computed
        return max(account.hit * self.footprint.block_size, account.swapped, account.brought)

    def _uncached_blocks(self, account: Account, computed: int) -> int:
        """Of the blocks that hold `computed` tokens, those outside its runs of the cache."""
        return self.footprint.held(computed) - account.leaf.end * self._full

    def _pin_hit(self, account: Account) -> list[Gap]:
        """Begin its tables with what is cached. Return what must be copied from other holders."""
        self._cache.pin(account.leaf)
        self._cache.await_block(account, None)
        self._cache.stale.add(account)
        for cache in self._group_caches:
            cache.forget(account)
        account.computed = self._start(account)
        account.published = account.leaf.end
        account.table = array("i", [NO_BLOCK]) * self.footprint.table_length(account.computed)
        account.state = array("i", [NO_BLOCK]) * self.footprint.state_blocks
        self._adopt_runs(account)
        if account.computed > account.hit * self.footprint.block_size:
            if account.brought:
                self.parcels.take(account)
            return []
        self._drop_swapped(account)
        self.parcels.forget(account)
        return [gap for cache in self._group_caches for gap in cache.take(account)]

    def _restore(self, account: Account, to_copy: list[Gap], moves: Moves) -> None:
        """Fill the rest of its tables, from other holders' blocks or from swap space."""
        places = ((t, place) for t in (account.table, account.state) for place in range(len(t)))
        to_load = [
            Gap(table, place, source)
            for source, (table, place) in zip(account.swap_table, places, strict=False)
            if source != NO_BLOCK and table[place] == NO_BLOCK
        ]
        for gaps, copies in ((to_copy, moves.within), (to_load, moves.incoming)):
            for gap, block in zip(gaps, self._pool.take(len(gaps)), strict=True):
                gap.table[gap.place] = block
                copies.append((gap.source, block))
        self._drop_swapped(account)
        if not account.computed:  # the kernels begin a state afresh
            account.state = array("i", self._pool.take(len(account.state)))

    def _swap_out(self, account: Account, moves: Moves) -> None:
        space = iter(self._swap_space.take(self.footprint.held(account.computed)))
        account.swapped = account.computed
        blocks = account.table + account.state
        account.swap_table = [NO_BLOCK if b == NO_BLOCK else next(space) for b in blocks]
        pairs = zip(blocks, account.swap_table, strict=True)
        moves.outgoing.extend(pair for pair in pairs if pair[0] != NO_BLOCK)

    def _release(self, account: Account) -> None:
        if account.table:
            for cache in self._group_caches:
                cache.release(account)
            self._pool.give_back(account.state.tolist())
            self._pool.give_back(self._full_blocks(account, account.leaf.end, len(account.table)))
            self._cache.unpin(account.leaf)
        self._uncommitted.pop(account, None)
        self._lent.pop(account, None)
        account.table = array("i")
        account.state = array("i")
        account.computed = 0

    def _drop_swapped(self, account: Account) -> None:
        self._swap_space.give_back([block for block in account.swap_table if block != NO_BLOCK])
        account.swap_table = []
        account.swapped = 0

    def _free_after(self, victims: Sequence[Account], admitted: Sequence[Account]) -> int:
        if not victims and not admitted:
            return self.free_blocks
        change = Counter(run for account in admitted for run in account.leaf.path())
        change.subtract(run for account in victims for run in account.leaf.path())
        private = sum(self._uncached_blocks(account, account.computed) for account in victims)
        shared = sum(
            len(run.blocks) * (bool(run.holders) - bool(run.holders + holders))
            for run, holders in change.items()
        )
        return self.free_blocks + private + shared

    def _publish(self, account: Account, full: int) -> None:
        self._hash_blocks(account, full)
        for cache in self._group_caches:
            cache.publish(account, range(account.published, full))
        account.published = full
        start = account.leaf
        self._cache.follow(account, full)
        twin = account.leaf
        if twin is not start:
            # Someone else has computed the same blocks. Keep one copy.
            self._cache.pin(twin)
            self._cache.unpin(start)
            self._pool.give_back(self._full_blocks(account, start.end, twin.end))
            self._adopt_runs(account)
        if blocks := self._full_blocks(account, twin.end, full):
            self._cache.extend(account, blocks)

    def _full_blocks(self, account: Account, first_row: int, end_row: int) -> list[int]:
        """Some rows of a table, without the groups that have a window."""
        blocks = account.table[first_row * self._width : end_row * self._width].tolist()
        if self._windows:
            return [block for at, block in enumerate(blocks) if at % self._width < self._full]
        return blocks

    def _adopt_runs(self, account: Account) -> None:
        blocks = _blocks_of(account.leaf)
        end = account.leaf.end * self._width
        for group in range(self._full):
            account.table[group : end : self._width] = array("i", blocks[group :: self._full])

    def _hash_blocks(self, account: Account, count: int) -> None:
        if not self.prefix_caching:
            return
        size = self.footprint.block_size
        hashes = account.hashes
        hasher = account.hasher
        for start in range(len(hashes) * size, count * size, size):
            feed(hasher, account.tokens, start, start + size, account.images)
            hashes.append(hasher.digest())


def _agreed_hit(account: Account, rows: int, look_ups: list[LookUp]) -> int:
    """One cache may be unable to restore the shorter hit that another has left."""
    turns = cycle(look_ups)
    agreeing = 0
    while agreeing < len(look_ups):
        found = next(turns)(account, rows)
        agreeing = agreeing + 1 if found == rows else 1
        rows = found
    return rows


def _blocks_of(leaf: Run) -> list[int]:
    return [block for run in reversed(list(leaf.path())) for block in run.blocks]
