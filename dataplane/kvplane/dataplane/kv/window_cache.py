"""The prefix cache of the layer groups with a sliding window.

Such a block has one holder at most, since two requests would give it back at different times
and a plan could not count that. A request that hits one takes it if it is idle, and otherwise
gets a copy. An idle block counts as free.
"""

from collections import OrderedDict
from collections.abc import Iterator
from functools import partial

from kvplane.contract.footprint import Footprint
from kvplane.dataplane.kv.account import NO_BLOCK, Account
from kvplane.dataplane.kv.group_cache import Gap, LookUp
from kvplane.dataplane.kv.pool import Idleness, Pool
from kvplane.dataplane.kv.prefix_cache import PrefixCache

_Key = tuple[int, bytes]  # a group, and the hash of a row
_Hit = tuple[int, set[bytes]]  # its rows, and the hashes of those whose window blocks it needs


class WindowCache:
    def __init__(self, footprint: Footprint, tree: PrefixCache, pool: Pool) -> None:
        self._footprint = footprint
        self._tree = tree
        self._pool = pool
        self._width = len(footprint.windows)
        self._groups = [(group, size) for group, size in enumerate(footprint.windows) if size]
        self._blocks: dict[_Key, int] = {}
        self._idle: OrderedDict[int, tuple[_Key, int]] = OrderedDict()  # with its last use
        self._hit_by: dict[bytes, set[Account]] = {}
        self._hits: dict[Account, set[bytes]] = {}

    @property
    def idle_blocks(self) -> int:
        return len(self._idle)

    @property
    def idlest(self) -> Idleness | None:
        for _, used in self._idle.values():
            return False, used
        return None

    def look_ups(self) -> LookUp:
        return partial(self._look_up, found={})

    def _look_up(self, account: Account, rows: int, found: dict[bytes, _Hit]) -> int:
        """The longest hit of up to `rows` whose last windows are cached in every group.

        `found` has the answers since the cache last changed, for the many that share a prefix.
        """
        self.forget(account)
        if not rows:
            return 0
        last = account.hashes[rows - 1]
        if last not in found:
            found[last] = self._find(account.hashes, rows)
        rows, self._hits[account] = found[last]
        for digest in self._hits[account]:
            self._hit_by.setdefault(digest, set()).add(account)
        return rows

    def forget(self, account: Account) -> None:
        for digest in self._hits.pop(account, ()):
            self._hit_by[digest].remove(account)
            if not self._hit_by[digest]:
                del self._hit_by[digest]

    def close(self, account: Account) -> None:
        self.forget(account)

    def take(self, account: Account) -> list[Gap]:
        held_by_others = []
        for row, group in self._seen_after(account.hit):
            block = self._blocks[group, account.hashes[row]]
            place = row * self._width + group
            if self._idle.pop(block, None):
                account.table[place] = block
            else:
                held_by_others.append(Gap(account.table, place, source=block))
        return held_by_others

    def publish(self, account: Account, rows: range) -> None:
        for row in rows:
            digest = account.hashes[row]
            self._tree.wake(digest)
            for group, _ in self._groups:
                block = account.table[row * self._width + group]
                if block != NO_BLOCK:
                    self._blocks.setdefault((group, digest), block)

    def slide(self, account: Account, chunk: int) -> None:
        """Give back the blocks that the last chunk has left behind."""
        behind = self._footprint.behind
        computed = account.computed
        for group, window in self._groups:
            for row in range(behind(computed - chunk, window), behind(computed, window)):
                self._give_back(account, row, group)

    def release(self, account: Account) -> None:
        for group, window in self._groups:
            first = self._footprint.behind(account.computed, window)
            for row in range(first, len(account.table) // self._width):
                self._give_back(account, row, group)

    def reclaim(self, wanted: int) -> list[int]:
        return [self._forget_idle(next(iter(self._idle)))]

    def drop(self, hashes: list[bytes]) -> list[int]:
        blocks = [self._blocks.get((g, digest)) for digest in hashes for g, _ in self._groups]
        return [self._forget_idle(b) for b in blocks if b is not None and b in self._idle]

    def _forget_idle(self, block: int) -> int:
        key, _ = self._idle.pop(block)
        del self._blocks[key]
        self._tree.stale.update(self._hit_by.get(key[1], ()))
        return block

    def _give_back(self, account: Account, row: int, group: int) -> None:
        place = row * self._width + group
        block = account.table[place]
        account.table[place] = NO_BLOCK
        written = row < min(account.computed // self._footprint.block_size, len(account.hashes))
        if written:
            key = group, account.hashes[row]
            if self._blocks.setdefault(key, block) == block:
                self._idle[block] = key, next(self._tree.clock)
                return
        self._pool.give_back([block])

    def _find(self, hashes: list[bytes], rows: int) -> _Hit:
        while (gap := self._last_gap(hashes, rows)) is not None:
            rows = gap
        keys = [(group, hashes[row]) for row, group in self._seen_after(rows)]
        for key in keys:
            block = self._blocks[key]
            if block in self._idle:
                self._idle[block] = key, next(self._tree.clock)
                self._idle.move_to_end(block)
        return rows, {digest for _, digest in keys}

    def _last_gap(self, hashes: list[bytes], rows: int) -> int | None:
        missing = (r for r, g in self._seen_after(rows) if (g, hashes[r]) not in self._blocks)
        return next(missing, None)

    def _seen_after(self, rows: int) -> Iterator[tuple[int, int]]:
        """Each row and group that the token after `rows` full ones attends to, the last first."""
        computed = rows * self._footprint.block_size
        for group, window in self._groups:
            for row in reversed(range(self._footprint.behind(computed, window), rows)):
                yield row, group
