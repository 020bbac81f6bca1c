"""The prefix cache: a radix tree of runs.

Whoever holds a run holds all its ancestors. A run with no holder is idle: its blocks count as
free. They are reclaimed from the end of the least recently used run, and those that a waiting
request hits go last.

Each account's place in the tree is kept up to date, so a snapshot costs nothing for the many
whose hit and sharing have not changed. `stale` collects the others.
"""

from bisect import bisect_left
from collections import OrderedDict
from itertools import count

from kvplane.dataplane.kv.account import Account, Run


class PrefixCache:
    def __init__(self) -> None:
        self.root = Run(0, None, 0, [], [])
        self.runs = {0: self.root}
        self.idle_blocks = 0
        self.stale: set[Account] = set()
        self._ids = count(1)
        self._awaited: dict[bytes, set[Account]] = {}
        # Idle runs that nobody hits, and those that somebody does. Children stand before their
        # parents, so the first is always a leaf.
        self._idle: tuple[OrderedDict[Run, None], ...] = OrderedDict(), OrderedDict()

    def follow(self, account: Account, up_to: int) -> None:
        """Move an account down the tree as far as its first `up_to` hashes are cached."""
        start, hashes = account.leaf, account.hashes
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

    def extend(self, account: Account, up_to: int) -> None:
        """Add a holder's newly written blocks below its leaf."""
        leaf = account.leaf
        hashes, blocks = account.hashes[leaf.end : up_to], account.table[leaf.end : up_to]
        self.stale.update(self._awaited.pop(hashes[0], ()))
        if len(leaf.members) == 1 and not leaf.children:
            leaf.hashes += hashes
            leaf.blocks += blocks
            leaf.end = up_to
        else:
            account.leaf = self._add_run(leaf, hashes, blocks, {account}, holders=1)

    def reclaim(self, wanted: int) -> list[int]:
        """Forget some idle blocks and hand them over."""
        reclaimed: list[int] = []
        while (missing := wanted - len(reclaimed)) > 0:
            run = next(iter(self._idle[0] or self._idle[1]))
            assert run.parent is not None
            assert not run.children
            self.stale |= run.members
            if missing >= len(run.blocks):
                self._dequeue(run)
                del run.parent.children[run.hashes[0]], self.runs[run.id]
                for account in run.members:
                    account.leaf = run.parent
            reclaimed += run.blocks[-missing:]
            run.end -= min(missing, len(run.blocks))
            del run.blocks[-missing:], run.hashes[-missing:]
        self.idle_blocks -= wanted
        return reclaimed

    def _add_run(
        self,
        parent: Run,
        hashes: list[bytes],
        blocks: list[int],
        members: set[Account],
        holders: int,
    ) -> Run:
        run = Run(
            next(self._ids), parent, parent.end + len(blocks), hashes, blocks, members, holders
        )
        self.runs[run.id] = parent.children[hashes[0]] = run
        return run

    def _split(self, run: Run, length: int) -> Run:
        """Cut off the first `length` blocks as a new parent. `run` still ends where it did."""
        assert run.parent is not None
        upper = self._add_run(
            run.parent, run.hashes[:length], run.blocks[:length], set(run.members), run.holders
        )
        del run.hashes[:length], run.blocks[:length]
        upper.children[run.hashes[0]] = run
        run.parent = upper
        return upper

    def _touch(self, leaf: Run) -> None:
        for run in leaf.path():
            if run.holders:
                break
            self._dequeue(run)
            self._idle[bool(run.members)][run] = None

    def _dequeue(self, run: Run) -> None:
        for queue in self._idle:
            queue.pop(run, None)
