"""A plan's grants, in the forms that each step under it needs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kvplane.contract.cost import Work, pairs
from kvplane.contract.footprint import Column
from kvplane.contract.snapshot import Mask
from kvplane.dataplane.engine.requests.table import Parts, RequestTable
from kvplane.dataplane.kv.account import Account
from kvplane.dataplane.runner.interface import Batch, PromptStretch


class Yielding(NamedTuple):
    """The rows that get a token from a step. Other steps may share these lists."""

    slots: Column
    parts: Parts


class Grants:
    def __init__(self, board: RequestTable, slots: Column, chunks: Column, decodes: Mask) -> None:
        """`decodes` says of each grant whether it is one."""
        self.slots, self.chunks = slots, chunks
        self._board, self._decodes, self._parts = board, decodes, board.parts(slots)
        self.requests = self._parts.requests
        self._lengths: list[int] = chunks.tolist()
        steered = board.steered[slots].nonzero()[0].tolist()
        self._steering = {row: how for row in steered if (how := self.requests[row].steering)}
        self.prefills: list[int] = (~decodes).nonzero()[0].tolist()

    @classmethod
    def to_decode(cls, board: RequestTable, slots: Column) -> "Grants":
        return cls(board, slots, np.ones(len(slots), np.int64), np.ones(len(slots), np.bool_))

    @property
    def by_account(self) -> Iterator[tuple[Account, int]]:
        return zip(self._parts.accounts, self._lengths, strict=True)

    def needing_blocks(self, block_size: int) -> list[tuple[Account, int]]:
        """All but the decodes that have room in their last block."""
        has_room = self._decodes & (self._board.cells.computed[self.slots] % block_size > 0)
        rows = (~has_room).nonzero()[0].tolist()
        return [(self._parts.accounts[row], self._lengths[row]) for row in rows]

    def batch(self) -> tuple[Batch, Yielding]:
        # Lay every row out as a decode, which most are, and then mend the others.
        starts: list[int] = self._board.cells.computed[self.slots].tolist()
        token_ids: list[int] = self._board.last_token[self.slots].tolist()
        context, prefill_pairs, unfinished = sum(starts) + len(starts), 0, []
        for row in reversed(self.prefills):
            request, start, length = self.requests[row], starts[row], self._lengths[row]
            token_ids[row : row + 1] = request.account.tokens[start : start + length]
            if start + length < len(request.account.tokens):
                unfinished.append(row)
            if length > 1:
                context -= start + 1
                prefill_pairs += pairs(start, length)
            request.recomputed_tokens += max(0, min(start + length, request.furthest) - start)
        sampling, yielding = self._parts.sampling, Yielding(self.slots, self._parts)
        if unfinished:
            sampling, yields = sampling.copy(), [True] * len(sampling)
            for row in unfinished:
                sampling[row], yields[row] = None, False
            yielding = Yielding(self.slots[yields], self._parts.only(yields))
        tables: list[Sequence[int]] = [account.table for account in self._parts.accounts]
        work = Work(len(token_ids), len(yielding.slots), context, prefill_pairs)
        batch = Batch(token_ids, starts, self._lengths, tables, sampling, work, self._steering)
        for row, state in self._steering.items():
            if state.prompt_logprobs is not None:
                first = max(starts[row], len(state.prompt_logprobs))
                end = min(starts[row] + self._lengths[row] + 1, state.prompt_tokens)
                if following := state.tokens[first + 1 : end]:
                    alternatives = state.sampling.prompt_logprobs or 0
                    batch.prompt_stretches[row] = PromptStretch(first, following, alternatives)
        return batch, yielding
