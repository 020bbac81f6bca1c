"""The prefix cache: a radix tree of runs of full blocks whose KV has been written.

Whoever holds a run holds all its ancestors. A run with no holder is idle: its blocks count
as free, and are reclaimed from the end of the least recently used.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Run:
    parent: "Run | None"
    end: int  # blocks from the start of the prefix to the end of this run
    hashes: list[bytes]  # each covers the whole prefix up to its block
    blocks: list[int]
    holders: int = 0
    children: dict[bytes, "Run"] = field(default_factory=dict)  # by their first hash

    def path(self) -> Iterator["Run"]:
        """This run and its ancestors, without the root."""
        run = self
        while run.parent is not None:
            yield run
            run = run.parent


class PrefixCache:
    def __init__(self) -> None:
        self.root = Run(None, 0, [], [])
        self.idle_blocks = 0
        # Children stand before their parents, so the first is always a leaf.
        self._idle: OrderedDict[Run, None] = OrderedDict()

    def match(self, start: Run, hashes: list[bytes], up_to: int) -> Run:
        """Follow `hashes[start.end:up_to]` down the tree. The result ends where the match does."""
        run = start
        while run.end < up_to and (child := run.children.get(hashes[run.end])):
            if child.end <= up_to and child.hashes[-1] == hashes[child.end - 1]:
                run = child
                continue
            pairs = list(zip(child.hashes, hashes[run.end : up_to], strict=False))
            run = self._split(child, bisect_left(pairs, True, key=lambda p: p[0] != p[1]))
            break
        for used in run.path():
            if used.holders:
                break
            self._idle[used] = None
            self._idle.move_to_end(used)
        return run

    def pin(self, leaf: Run) -> None:
        for run in leaf.path():
            if not run.holders:
                del self._idle[run]
                self.idle_blocks -= len(run.blocks)
            run.holders += 1

    def unpin(self, leaf: Run) -> None:
        for run in leaf.path():
            run.holders -= 1
            if not run.holders:
                self._idle[run] = None
                self.idle_blocks += len(run.blocks)

    def extend(self, leaf: Run, hashes: list[bytes], blocks: list[int]) -> Run:
        """Add a holder's newly written blocks below its leaf. Return its new leaf."""
        if leaf.holders == 1 and not leaf.children:
            leaf.hashes += hashes
            leaf.blocks += blocks
            leaf.end += len(blocks)
            return leaf
        child = Run(leaf, leaf.end + len(blocks), hashes, blocks, holders=1)
        leaf.children[hashes[0]] = child
        return child

    def reclaim(self, count: int) -> list[int]:
        """Forget `count` idle blocks and hand them over."""
        reclaimed: list[int] = []
        while (missing := count - len(reclaimed)) > 0:
            run = next(iter(self._idle))
            assert run.parent is not None
            assert not run.children
            if missing >= len(run.blocks):
                del self._idle[run], run.parent.children[run.hashes[0]]
            reclaimed += run.blocks[-missing:]
            run.end -= min(missing, len(run.blocks))
            del run.blocks[-missing:], run.hashes[-missing:]
        self.idle_blocks -= count
        return reclaimed

    def _split(self, run: Run, length: int) -> Run:
        """Cut off the first `length` blocks as a new parent. `run` still ends where it did."""
        parent = run.parent
        assert parent is not None
        upper = Run(
            parent, parent.end + length, run.hashes[:length], run.blocks[:length], run.holders
        )
        parent.children[upper.hashes[0]] = upper
        del run.hashes[:length], run.blocks[:length]
        upper.children[run.hashes[0]] = run
        run.parent = upper
        return upper
