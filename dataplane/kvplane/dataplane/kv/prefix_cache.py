"""The prefix cache: a radix tree of runs.

Whoever holds a run holds all its ancestors. A run with no holder is idle: its blocks count as
free. They are reclaimed from the end of the least recently used run, and those that a waiting
request hits go last.

Each account's place in the tree is kept up to date, so a snapshot costs nothing for the many
whose hit and sharing have not changed. `stale` collects the others.
"""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from itertools import count

from kvplane.dataplane.kv.account import Account, Run
from kvplane.dataplane.kv.pool import Idleness, idlest_of
from kvplane.dataplane.protocol.cache_events import CacheEvent, Cleared, Removed, Stored
from kvplane.dataplane.protocol.prefix_hashes import short_hash


class PrefixCache:
    def __init__(self, block_size: int, width: int) -> None:
        """`width` is the number of layer groups with full attention."""
        self.root = Run(id=0, parent=None, end=0, hashes=[], blocks=[], tokens=array("i"))
        self.runs = {0: self.root}
        self.idle_blocks = 0
        self.stale: set[Account] = set()
        self.events: list[CacheEvent] | None = None  # None until somebody listens
        self.clock = count()
        self._block_size = block_size
        self._width = width
        self._ids = count(1)
        self._awaited: dict[bytes, set[Account]] = {}
        # Idle runs that nobody hits, and those that somebody does. Children stand before their
        # parents, so the first is always a leaf.
        self._idle: tuple[OrderedDict[Run, int], ...] = OrderedDict(), OrderedDict()

    @property
    def idlest(self) -> Idleness | None:
        return idlest_of(self._idle)

    def announce(self) -> None:
        """Begin `events` anew, with all that is cached."""
        self.events = [Cleared()]
        runs = list(self.root.children.values())
        for run in runs:
            assert run.parent is not None
            self._note_stored(run.parent, run.hashes, run.tokens)
            runs += run.children.values()

    def follow(self, account: Account, up_to: int) -> None:
        """Move an account down the tree as far as its first `up_to` hashes are cached."""
        start = account.leaf
        hashes = account.hashes
        run = start
        while run.end < up_to and (child := run.children.get(hashes[run.end])):
            if child.end > up_to or child.hashes[-1] != hashes[child.end - 1]:
                pairs = list(zip(child.hashes, hashes[run.end : up_to], strict=False))
                child = self._split(child, bisect_left(pairs, True, key=lambda p: p[0] != p[1]))
            run = child
            if len(run.members) == 1:
                self.stale |= run.members
            run.members.add(account)
        if run is not start:
            account.leaf = run
            self.stale.add(account)
            self._touch(run)

    def retreat(self, account: Account, up_to: int) -> None:
        """Move an account that holds nothing back up the tree, to its first `up_to` hashes."""
        if account.leaf.end > up_to:
            self.forget(account)
            self.follow(account, up_to)
            self.stale.add(account)

    def wake(self, digest: bytes) -> None:
        self.stale.update(self._awaited.pop(digest, ()))

    def await_block(self, account: Account, digest: bytes | None) -> None:
        """Mark the account stale when the block with this hash is cached."""
        if account.awaits is not None and (others := self._awaited.get(account.awaits)):
            others.discard(account)
            if not others:
                del self._awaited[account.awaits]
        account.awaits = digest
        if digest is not None:
            self._awaited.setdefault(digest, set()).add(account)

    def forget(self, account: Account) -> None:
        """Take an account that holds nothing out of the tree."""
        for run in account.leaf.path():
            run.members.remove(account)
            if len(run.members) == 1:
                self.stale |= run.members
        self._touch(account.leaf)
        self.await_block(account, None)
        self.stale.discard(account)
        account.leaf = self.root

    def pin(self, leaf: Run) -> None:
        for run in leaf.path():
            if not run.holders:
                self._dequeue(run)
                self.idle_blocks -= len(run.blocks)
            run.holders += 1

    def unpin(self, leaf: Run) -> None:
        for run in leaf.path():
            run.holders -= 1
            if not run.holders:
                self.idle_blocks += len(run.blocks)
        self._touch(leaf)

    def extend(self, account: Account, blocks: list[int]) -> None:
        """Add a holder's newly written blocks below its leaf."""
        leaf = account.leaf
        size = self._block_size
        end = leaf.end + len(blocks) // self._width
        hashes = account.hashes[leaf.end : end]
        tokens = account.tokens[leaf.end * size : end * size]
        self.wake(hashes[0])
        self._note_stored(leaf, hashes, tokens)
        if len(leaf.members) == 1 and not leaf.children:
            leaf.hashes += hashes
            leaf.blocks += blocks
            leaf.tokens += tokens
            leaf.end = end
        else:
            account.leaf = Run(
                id=next(self._ids),
                parent=leaf,
                end=end,
                hashes=hashes,
                blocks=blocks,
                tokens=tokens,
                members={account},
                holders=1,
            )
            self._link(account.leaf)

    def reclaim(self, wanted: int) -> list[int]:
        """Forget the end of the idlest run. That may give fewer blocks than wanted, or more."""
        run = next(iter(self._idle[0] or self._idle[1]))
        return self._cut(run, max(0, (len(run.blocks) - wanted) // self._width))

    def drop(self, run: Run) -> list[int]:
        """Forget a run and its ancestors, as far as they are idle and lead to nothing else."""
        blocks = []
        while run.parent is not None and not run.holders and not run.children:
            blocks += self._cut(run, 0)
            run = run.parent
        return blocks

    def _cut(self, run: Run, kept: int) -> list[int]:
        assert run.parent is not None
        assert not run.children
        self.stale |= run.members
        if not kept:
            self._dequeue(run)
            del run.parent.children[run.hashes[0]], self.runs[run.id]
            for account in run.members:
                account.leaf = run.parent
        if self.events is not None:
            hashes = list(map(short_hash, run.hashes[kept:]))
            self.events.append(Removed(hashes, start=run.parent.end + kept))
        reclaimed = run.blocks[kept * self._width :]
        run.end -= len(run.hashes) - kept
        del run.hashes[kept:], run.blocks[kept * self._width :]
        del run.tokens[kept * self._block_size :]
        self.idle_blocks -= len(reclaimed)
        return reclaimed

    def _note_stored(self, parent: Run, hashes: list[bytes], tokens: "array[int]") -> None:
        if self.events is not None:
            before = short_hash(parent.hashes[-1]) if parent.hashes else None
            short = list(map(short_hash, hashes))
            self.events.append(Stored(before, short, tokens.tobytes(), start=parent.end))

    def _link(self, run: Run) -> None:
        assert run.parent is not None
        self.runs[run.id] = run.parent.children[run.hashes[0]] = run

    def _split(self, run: Run, length: int) -> Run:
        """Cut off the first `length` hashes as a new parent. `run` still ends where it did."""
        assert run.parent is not None
        blocks = length * self._width
        tokens = length * self._block_size
        upper = Run(
            id=next(self._ids),
            parent=run.parent,
            end=run.parent.end + length,
            hashes=run.hashes[:length],
            blocks=run.blocks[:blocks],
            tokens=run.tokens[:tokens],
            members=set(run.members),
            holders=run.holders,
        )
        del run.hashes[:length], run.blocks[:blocks], run.tokens[:tokens]
        run.parent = upper
        self._link(upper)
        self._link(run)
        return upper

    def _touch(self, leaf: Run) -> None:
        for run in leaf.path():
            if run.holders:
                break
            self._dequeue(run)
            self._idle[bool(run.members)][run] = next(self.clock)

    def _dequeue(self, run: Run) -> None:
        for queue in self._idle:
            queue.pop(run, None)
