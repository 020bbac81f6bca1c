"""A step, from the plan that is asked for it to the batch that the runner gets.

A *row* is a request's place in a snapshot, a plan or a batch. An *index* is its place in the
request table, which stays the same until it ends.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import numpy as np

from kvplane.contract.cost import Work, pairs
from kvplane.contract.footprint import Column
from kvplane.contract.snapshot import Mask, Snapshot
from kvplane.dataplane.engine.cost_meter import Drafting
from kvplane.dataplane.engine.records.journal import Encoded, Turn
from kvplane.dataplane.engine.requests.request import Phase, Request
from kvplane.dataplane.engine.requests.table import Columns, RequestTable
from kvplane.dataplane.kv.account import Account
from kvplane.dataplane.kv.ledger import Moves
from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner.interface import Batch, PromptStretch, RowImage, SamplerState
from kvplane.dataplane.scheduler_client.decider import Answer, Pending


class Version(NamedTuple):
    """Counts the events that outdate a snapshot."""

    departures: int = 0  # these only free blocks, so most plans still fit
    upsets: int = 0  # arrivals, and all else that calls for a new plan


@dataclass(slots=True, kw_only=True)
class PendingPlan:
    snapshot: Snapshot
    indexes: Column  # for each row of the snapshot
    version: Version  # of the live requests, when the snapshot was taken
    ahead: bool  # whether it was asked for while a step ran
    asked_ns: int
    returned_ns: int  # from asking
    wait: Pending
    answer: Answer | None = None
    behind_drafts: bool = False  # the step that ran may give more tokens than the snapshot has

    def still_live(self, table: RequestTable) -> Mask:
        """For each row of the snapshot."""
        same: Mask = table.columns.number[self.indexes] == self.snapshot.requests.number
        return same


class Applied(NamedTuple):
    """What the journal is yet to be told of a plan that has been applied."""

    pending: PendingPlan
    answer: Answer
    admitted: list[Request]  # for the first time
    hidden: list[tuple[Request, int]]  # newly beyond the window of their queue


class Allowance(NamedTuple):
    """The drafts that a plan allows, by row of its step."""

    tokens: Column
    acceptance: Column  # that the plan went by


class Asked(NamedTuple):
    """What the drafter was asked for a step, and what it proposed."""

    rows: Column
    requests: list[Request]
    allowed: list[int]
    drafts: list[list[int]]


class Grants:
    """Who runs in a step, and with how many tokens. The steps of a lease share one."""

    def __init__(self, table: RequestTable, indexes: Column, chunks: Column, decodes: Mask) -> None:
        self.indexes = indexes
        self.chunks = chunks
        self.requests = table.requests(indexes)
        self.accounts = [request.account for request in self.requests]
        self.lengths: list[int] = chunks.tolist()
        self.prefills: list[int] = (~decodes).nonzero()[0].tolist()  # rows
        self.allowance: Allowance | None = None
        self._decodes = decodes
        self._sampling: list[SamplingParams | None] = [
            request.sampling for request in self.requests
        ]
        rows = table.columns.has_sampler_state[indexes].nonzero()[0].tolist()
        self._states = _sampler_states(self.requests, rows)
        self._images = _images(
            self.requests, table.columns.images_end[indexes].nonzero()[0].tolist()
        )

    @classmethod
    def to_decode(cls, table: RequestTable, indexes: Column) -> "Grants":
        chunks = np.ones(len(indexes), np.int64)
        return cls(table, indexes, chunks, decodes=np.ones(len(indexes), np.bool_))

    def needing_blocks(self, columns: Columns, block_size: int) -> list[tuple[Account, int]]:
        """All but the decodes that have room in their last block."""
        has_room = self._decodes & (columns.computed[self.indexes] % block_size > 0)
        rows = (~has_room).nonzero()[0].tolist()
        return [(self.accounts[row], self.lengths[row]) for row in rows]

    def batch(self, columns: Columns) -> tuple[Batch, Column]:
        """The next step's batch, and the indexes of its rows that sample."""
        # Lay every row out as a decode, which most are, and then mend the others.
        batch = Batch(
            token_ids=columns.last_token[self.indexes].tolist(),
            starts=columns.computed[self.indexes].tolist(),
            lengths=self.lengths,
            block_tables=[account.table for account in self.accounts],
            sampling=list(self._sampling) if self.prefills else self._sampling,
            states=self._states,
            images=self._images,
        )
        context = sum(batch.starts) + len(batch.starts)
        prefill_pairs = 0
        unfinished = []
        for row in reversed(self.prefills):
            request = self.requests[row]
            start = batch.starts[row]
            end = start + batch.lengths[row]
            batch.token_ids[row : row + 1] = request.tokens[start:end]
            if end < len(request.tokens):
                batch.sampling[row] = None
                unfinished.append(row)
            if end - start > 1:
                context -= start + 1
                prefill_pairs += pairs(start, end - start)
            if stretch := _prompt_stretch(request, start, end):
                batch.prompt_stretches[row] = stretch
        sampled = np.delete(self.indexes, unfinished) if unfinished else self.indexes
        batch.work = Work(
            tokens=len(batch.token_ids), samples=len(sampled), context=context, pairs=prefill_pairs
        )
        return batch, sampled


@dataclass(slots=True, kw_only=True)
class Step:
    """It is prepared, then launched, then started, and then it lands. engine.py says what each is.

    Other steps may share its lists, so they are replaced and never changed. The block tables in
    its batch are the ledger's own.
    """

    number: int
    grants: Grants
    batch: Batch
    requests: list[Request]  # for each row of the batch: those of `grants`, until one is dropped
    indexes: Column  # likewise
    sampled: Column  # the indexes of the rows that sample
    moves: Moves
    finishing: list[Request] = field(default_factory=list)  # their tokens will reach max_tokens
    applied: Applied | None = None  # None under a lease
    lease_left: int = 0  # the steps that may follow it without a new plan
    bridge: int = 0  # those of them that were prepared while it ran
    on_bridge: bool = False
    asked: Asked | None = None
    drifted: bool = False  # once it has landed: whether its drafts fare unlike their plan expected
    encodes: list[Encoded] = field(default_factory=list)

    overlapped: bool = False  # whether it was launched before the step before had landed
    launch_ns: int = 0  # how long its launch took, if so
    began_ns: int = 0  # to wait for its plan
    started_ns: int = 0
    draft_ns: int = 0  # how long the drafter took
    stalled_ns: int = 0  # how long the device stood still before that, for want of an overlap
    computing_ns: int = 0  # after its swaps and drafts
    expected_ns: int = 0  # how long the cost model expects it to compute
    landed_ns: int = 0
    turn: Turn = field(init=False)  # from its start on

    @property
    def due_ns(self) -> int:
        return self.computing_ns + self.expected_ns

    @property
    def drafting(self) -> Drafting | None:
        if self.asked is None:
            return None
        tokens = sum(self.batch.drafts.values())
        return Drafting(tokens=tokens, duration_ns=self.draft_ns + self.stalled_ns)

    def drop_ended(self) -> None:
        """From a step of decodes that has not been launched, take out the requests that ended."""
        kept = [request.phase is not Phase.ENDED for request in self.requests]
        if all(kept):
            return
        self.requests = list(compress(self.requests, kept))
        self.indexes = self.sampled = self.indexes[kept]
        starts = list(compress(self.batch.starts, kept))
        checkpoints = self.batch.checkpoints  # a decode's token has the index of its row
        rows = enumerate(compress(range(len(kept)), kept))
        self.batch = Batch(
            starts=starts,
            lengths=[1] * len(starts),
            block_tables=list(compress(self.batch.block_tables, kept)),
            sampling=list(compress(self.batch.sampling, kept)),
            state_tables=list(compress(self.batch.state_tables, kept)),
            checkpoints={row: checkpoints[old] for row, old in rows if old in checkpoints},
            work=Work.of(starts, [1] * len(starts), samples=len(starts)),
            states=_sampler_states(self.requests, range(len(starts))),
            images=_images(self.requests, range(len(starts))),
        )


def _sampler_states(requests: list[Request], rows: Iterable[int]) -> dict[int, SamplerState]:
    states = ((row, requests[row].sampler_state) for row in rows)
    return {row: state for row, state in states if state}


def _images(requests: list[Request], rows: Iterable[int]) -> dict[int, Sequence[RowImage]]:
    return {row: requests[row].images for row in rows if requests[row].images}


def _prompt_stretch(request: Request, start: int, end: int) -> PromptStretch | None:
    if request.prompt_logprobs is None:
        return None
    first = max(start, len(request.prompt_logprobs))  # later than `start` after an eviction
    following = request.tokens[first + 1 : min(end + 1, request.prompt_tokens)]
    if not following:
        return None
    alternatives = request.sampling.prompt_logprobs or 0
    return PromptStretch(first=first, following=following, alternatives=alternatives)
