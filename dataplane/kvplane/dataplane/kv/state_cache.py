"""The prefix cache of the recurrent layers: checkpoints, which are copies of a request's state.

A state cannot be cut back, so a hit needs a checkpoint at exactly its last token. A step writes
them as it passes the end of a row:

    Near the end of a prompt   for the next turn of a chat that drops the answer's thought
    Where prompts fork         for those that share a system prompt, and the choices of a response
    Last in each chunk         for the next turn, or after an eviction. It *rolls*: the next one
                               replaces it, so one is left wherever the request stops.

Nobody holds a checkpoint. Its blocks count as free even while a step writes them, which is safe
since whoever gets them next writes them in a later step. So no plan knows of checkpoints, and
where there is no room, none is written.
"""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kvplane.contract.footprint import Footprint
from kvplane.dataplane.kv.account import Account
from kvplane.dataplane.kv.group_cache import Gap, LookUp
from kvplane.dataplane.kv.pool import Idleness, Pool, idlest_of
from kvplane.dataplane.kv.prefix_cache import PrefixCache

TEMPLATE_TAIL = 8
"""The last tokens of a prompt, which the next turn may lack. Qwen's `<think>` takes two or four."""


@dataclass(eq=False, slots=True)
class _Checkpoint:
    blocks: list[int]
    rows: int  # it has the state after so many
    rolls: bool
    writer: Account | None  # while that is resident
    digest: bytes | None = None  # of its last row, once it is published
    hit_by: set[Account] = field(default_factory=set)


class StateCache:
    def __init__(self, footprint: Footprint, tree: PrefixCache, pool: Pool) -> None:
        self._block_size = footprint.block_size
        self._state_blocks = footprint.state_blocks
        self._tree = tree
        self._pool = pool
        self._published: dict[bytes, _Checkpoint] = {}
        # With their last use: those that nobody hits, and those that somebody does.
        self._idle: tuple[OrderedDict[_Checkpoint, int], ...] = OrderedDict(), OrderedDict()
        self._taken: dict[_Checkpoint, None] = {}  # by hits, in the plan that is being applied
        self._hits: dict[Account, _Checkpoint] = {}
        self._written: dict[Account, list[_Checkpoint]] = {}  # by residents, the oldest first
        self._written_count = 0
        self._prompt_rows: dict[Account, int] = {}  # that a live account could hit
        self._prompts = Counter[bytes]()  # how many live accounts could hit each row

    @property
    def idle_blocks(self) -> int:
        return sum(map(len, self._idle)) * self._state_blocks

    @property
    def idlest(self) -> Idleness | None:
        return idlest_of(self._idle)

    def reclaim(self, wanted: int) -> list[int]:
        return self._remove(next(iter(self._idle[0] or self._idle[1])))

    def drop(self, hashes: list[bytes]) -> list[int]:
        found = filter(None, map(self._published.get, hashes))
        return [block for checkpoint in found for block in self._remove(checkpoint)]

    # Hits

    def look_ups(self) -> LookUp:
        return self._look_up

    def forget(self, account: Account) -> None:
        if checkpoint := self._hits.pop(account, None):
            checkpoint.hit_by.remove(account)
            if checkpoint not in self._taken:
                self._touch(checkpoint)

    def take(self, account: Account) -> list[Gap]:
        """The first hit takes the blocks, since the plan may have counted on them."""
        if not account.hit:
            return []
        checkpoint = self._published[account.hashes[account.hit - 1]]
        if checkpoint in self._taken:
            return [Gap(account.state, *entry) for entry in enumerate(checkpoint.blocks)]
        self._dequeue(checkpoint)
        self._taken[checkpoint] = None
        account.state[:] = array("i", checkpoint.blocks)
        return []

    def replace_taken(self) -> list[tuple[int, int]]:
        """Once a plan has its blocks, keep a copy of what its hits took. Return what to copy."""
        copies: list[tuple[int, int]] = []
        kept = []
        for checkpoint in self._taken:
            if blocks := self._spare_blocks():
                copies += zip(checkpoint.blocks, blocks, strict=True)
                checkpoint.blocks = blocks
                checkpoint.rolls = False
                kept.append(checkpoint)
            else:
                self._remove(checkpoint)
        self._taken = {}
        for checkpoint in kept:  # only now, or one copy could be given the blocks of another
            self._touch(checkpoint)
        return copies

    def close(self, account: Account) -> None:
        self.forget(account)
        for digest in account.hashes[: self._prompt_rows.pop(account, 0)]:
            self._prompts[digest] -= 1
            if not self._prompts[digest]:
                del self._prompts[digest]

    def _look_up(self, account: Account, rows: int) -> int:
        self.forget(account)
        if account not in self._prompt_rows:
            usable = (account.prompt_tokens - 1) // self._block_size
            self._prompt_rows[account] = usable
            self._prompts.update(account.hashes[:usable])
        while rows and account.hashes[rows - 1] not in self._published:
            rows -= 1
        if rows:
            checkpoint = self._hits[account] = self._published[account.hashes[rows - 1]]
            checkpoint.hit_by.add(account)
            self._touch(checkpoint)
        return rows

    # Writing

    def plan(self, accounts: Sequence[Account], chunks: Sequence[int]) -> dict[int, Sequence[int]]:
        """The checkpoints that a step is to write, by the index of their token in its batch."""
        size = self._block_size
        planned: dict[int, _Checkpoint] = {}
        by_digest: dict[bytes, _Checkpoint] = {}
        end = 0
        for account, chunk in zip(accounts, chunks, strict=True):
            end += chunk
            if account.computed % size + chunk < size:
                continue
            for rows, rolls in self._places(account, chunk):
                # A row of the answer has no hash yet. If it has a twin, `publish` finds that.
                digest = account.hashes[rows - 1] if rows <= len(account.hashes) else None
                if digest and (twin := self._published.get(digest) or by_digest.get(digest)):
                    twin.rolls &= rolls
                elif checkpoint := self._begin(account, rows, rolls):
                    planned[end - 1 - (account.computed + chunk - rows * size)] = checkpoint
                    if digest:
                        by_digest[digest] = checkpoint
        for checkpoint in planned.values():  # only now, or two could be given the same blocks
            self._touch(checkpoint)
        return {index: checkpoint.blocks for index, checkpoint in planned.items()}

    def publish(self, account: Account, rows: range) -> None:
        for checkpoint in list(self._written.get(account, ())):
            if checkpoint.digest or checkpoint.rows > rows.stop:
                continue
            self._pool.give_back(self._roll(account, before=checkpoint.rows))
            digest = account.hashes[checkpoint.rows - 1]
            if twin := self._published.get(digest):
                twin.rolls &= checkpoint.rolls
                self._pool.give_back(self._remove(checkpoint))
            else:
                checkpoint.digest = digest
                self._published[digest] = checkpoint
                self._wake(account, checkpoint.rows)

    def release(self, account: Account) -> None:
        for checkpoint in list(self._written.get(account, ())):
            if checkpoint.digest:
                self._disown(checkpoint)
                self._touch(checkpoint)  # it ages from now on, as its KV does
            else:
                self._pool.give_back(self._remove(checkpoint))
        self._written.pop(account, None)

    def _places(self, account: Account, chunk: int) -> Iterator[tuple[int, bool]]:
        """After how many rows the chunk should leave a checkpoint, and whether that rolls."""
        size = self._block_size
        last = (account.computed + chunk) // size
        prompt_end = (account.prompt_tokens - TEMPLATE_TAIL) // size
        kept = account.hit
        for rows in range(account.computed // size + 1, last + 1):
            # To spare one row's computing is not worth the blocks of a state.
            if rows == prompt_end or (rows > kept + 1 and self._forks(account, rows)):
                kept = rows
                yield rows, False
            elif rows == last:
                yield rows, True

    def _forks(self, account: Account, rows: int) -> bool:
        """Whether a cached or live prompt has just so many rows in common with this one."""
        return rows == account.kv_hit or (
            self._others(account, rows) > self._others(account, rows + 1)
        )

    def _others(self, account: Account, rows: int) -> int:
        """How many other live prompts could hit the account's first rows."""
        if rows > len(account.hashes):
            return 0
        return self._prompts[account.hashes[rows - 1]] - (rows <= self._prompt_rows[account])

    def _begin(self, account: Account, rows: int, rolls: bool) -> _Checkpoint | None:
        """Most checkpoints are never hit. Those of residents stop at half of the free blocks.

        Otherwise, in a busy pool, they would push out all that ended requests have left.
        """
        in_demand = rows <= account.kv_hit or self._others(account, rows)
        modest = 2 * self._written_count * self._state_blocks < self._pool.free_blocks
        blocks = self._spare_blocks() if in_demand or modest else []
        blocks = blocks or self._roll(account, before=rows)
        if not blocks:
            return None
        self._pool.give_back(blocks[self._state_blocks :])
        checkpoint = _Checkpoint(
            blocks=blocks[: self._state_blocks], rows=rows, rolls=rolls, writer=account
        )
        self._written.setdefault(account, []).append(checkpoint)
        self._written_count += 1
        return checkpoint

    def _spare_blocks(self) -> list[int]:
        if self._pool.free_blocks < self._state_blocks:
            return []
        return self._pool.take(self._state_blocks, sparing=True)

    def _roll(self, account: Account, before: int) -> list[int]:
        """Forget the account's earlier rolling checkpoints, and return their blocks."""
        passed = [c for c in self._written.get(account, ()) if c.rolls and c.rows < before]
        return [block for checkpoint in passed for block in self._remove(checkpoint)]

    def _wake(self, writer: Account, rows: int) -> None:
        if self._others(writer, rows):
            digest = writer.hashes[rows - 1]
            self._tree.stale.update(
                account
                for account, usable in self._prompt_rows.items()
                if not account.table and usable >= rows and account.hashes[rows - 1] == digest
            )

    # Bookkeeping

    def _remove(self, checkpoint: _Checkpoint) -> list[int]:
        self._dequeue(checkpoint)
        self._disown(checkpoint)
        if checkpoint.digest:
            del self._published[checkpoint.digest]
        for account in checkpoint.hit_by:
            del self._hits[account]
        self._tree.stale |= checkpoint.hit_by
        return checkpoint.blocks

    def _disown(self, checkpoint: _Checkpoint) -> None:
        if checkpoint.writer:
            self._written[checkpoint.writer].remove(checkpoint)
            self._written_count -= 1
            checkpoint.writer = None

    def _touch(self, checkpoint: _Checkpoint) -> None:
        self._dequeue(checkpoint)
        self._idle[bool(checkpoint.hit_by)][checkpoint] = next(self._tree.clock)

    def _dequeue(self, checkpoint: _Checkpoint) -> None:
        for queue in self._idle:
            queue.pop(checkpoint, None)
