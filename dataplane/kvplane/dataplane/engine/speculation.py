"""Speculation: a plan allows a decode a draft, the drafter proposes it, and the step verifies it.

Until a step lands, it counts as if no draft were accepted: each decode has reserved one position,
and its draft only borrows blocks. So nothing is ever taken back, and no rejected token is hashed,
cached, sent to another node or passed by a window.
"""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from kvplane.contract.cost import pairs
from kvplane.contract.footprint import Column
from kvplane.dataplane.engine.records.journal import Drafted
from kvplane.dataplane.engine.requests.acceptance import acceptance, has_drifted, learn, misses
from kvplane.dataplane.engine.requests.fair_shares import Shares
from kvplane.dataplane.engine.requests.live import LiveRequests
from kvplane.dataplane.engine.requests.request import ANY_TOKEN, Phase, Request
from kvplane.dataplane.engine.requests.table import Columns
from kvplane.dataplane.engine.step import Asked, Step
from kvplane.dataplane.runner.interface import Batch, DraftAsk, Drafter


class DraftColumns(NamedTuple):
    """Of a snapshot's requests."""

    draft_room: Column
    acceptance: Column
    draft_misses: Column
    draft_lag: Column


def draft_columns(cells: Columns, shares: Shares, drafter: Drafter | None) -> DraftColumns:
    zeros = np.zeros_like(cells.number)
    if drafter is None:
        return DraftColumns(zeros, zeros, zeros, zeros)
    every = slice(None)
    return DraftColumns(
        draft_room=_room(cells, every),
        acceptance=acceptance(cells, shares, every),
        draft_misses=misses(cells),
        draft_lag=cells.known - 1 - cells.drafter_read if drafter.keeps_kv else zeros,
    )


class Speculation:
    def __init__(self, requests: LiveRequests, drafter: Drafter) -> None:
        self._requests = requests
        self._table = requests.table
        self._ledger = requests.ledger
        self._drafter = drafter

    def draft(self, step: Step) -> None:
        """Add drafts to the batch of a step that is about to be launched."""
        assert step.grants.allowance is not None
        table = self._table.columns
        room = _room(table, step.indexes)
        most = np.minimum(step.grants.allowance.tokens, room)
        rows = most.nonzero()[0]
        if not len(rows):
            return
        indexes = step.indexes[rows]
        requests = self._table.requests(indexes)
        allowed: list[int] = most[rows].tolist()
        reads: list[int] = table.drafter_read[indexes].tolist()
        if self._drafter.keeps_kv:
            table.drafter_read[indexes] = table.known[indexes]
            for request, tokens in zip(requests, allowed, strict=True):
                self._ledger.lend(request.account, tokens)
        read_before = self._drafter.tokens_read
        drafts = self._drafter.propose(list(map(_ask, requests, allowed, reads)))
        # Less than the snapshot said, if the drafter has found a prefix that it had read before.
        lag = max(0, self._drafter.tokens_read - read_before - len(requests))

        step.asked = Asked(rows=rows, requests=requests, allowed=allowed, drafts=drafts)
        passes = passes_made(allowed, list(map(len, drafts)), self._drafter.keeps_kv)
        step.batch.work = step.batch.work._replace(
            draft_passes=max(passes), draft_tokens=sum(passes) + lag
        )
        by_row = {}
        for row, request, tokens, draft in zip(
            rows.tolist(), requests, allowed, drafts, strict=True
        ):
            assert len(draft) <= tokens
            if draft or self._drafter.keeps_kv:
                self._ledger.lend(request.account, len(draft))
            if draft:
                by_row[row] = draft
                if len(draft) == room[row]:  # it may reach max_tokens
                    request.notable = ANY_TOKEN
        if by_row:
            _add_drafts(step.batch, by_row)

    def settle(self, step: Step) -> None:
        """The requests have their tokens. Count those of drafts, and learn from them."""
        asked = step.asked
        assert asked is not None
        assert step.grants.allowance is not None
        accepted = [0] * len(asked.requests)
        for at, (request, draft) in enumerate(zip(asked.requests, asked.drafts, strict=True)):
            if draft:
                start = step.batch.starts[asked.rows[at]]
                accepted[at] = max(0, len(request.tokens) - start - 2)
                request.drafted_tokens += len(draft)
                request.accepted_tokens += accepted[at]
                self._ledger.settle(request.account)
        drafted = list(map(len, asked.drafts))
        step.turn.drafts = list(map(Drafted, asked.requests, asked.allowed, drafted, accepted))

        # The index of one that has ended may be another's by now.
        running = np.array([request.phase is Phase.RUNNING for request in asked.requests])
        rows = asked.rows[running]
        indexes = step.indexes[rows]
        lengths, gained = np.array((drafted, accepted))[:, running]
        table = self._table.columns
        shares = self._requests.shares
        if not step.batch.drafts:
            learn(table, shares, indexes, lengths, gained)
            return
        table.computed[indexes] += gained
        table.known[indexes] += gained
        if self._drafter.keeps_kv:  # It has not read the last token that it drafted.
            table.drafter_read[indexes] += np.minimum(gained, np.maximum(0, lengths - 1))
        self._requests.charge(indexes, gained)  # as plain decoding would
        learn(table, shares, indexes, lengths, gained)
        planned = step.grants.allowance.acceptance[rows]
        step.drifted = has_drifted(acceptance(table, shares, indexes), planned)


def passes_made(allowed: list[int], drafted: list[int], keeps_kv: bool) -> list[int]:
    """For each ask. A draft model stops where it is unsure, and must not look cheap for that."""
    return [max(1, tokens) for tokens in drafted] if keeps_kv else allowed


def _room(table: Columns, indexes: Column | slice) -> Column:
    """One more token follows a draft, and it too must be within max_tokens."""
    left = table.prompt[indexes] + table.max_tokens[indexes] - table.known[indexes]
    room: Column = np.maximum(0, left - 1)
    return room


def _ask(request: Request, most: int, read: int) -> DraftAsk:
    return DraftAsk(
        number=request.number,
        tokens=request.tokens,
        most=most,
        read=read,
        block_table=request.account.table,
        sampling=request.sampling,
        state=request.sampler_state,
        scope=request.submission.scope,
    )


def _add_drafts(batch: Batch, drafts: dict[int, list[int]]) -> None:
    ends = list(accumulate(batch.lengths))
    batch.drafts = {row: len(draft) for row, draft in drafts.items()}
    batch.lengths = list(batch.lengths)  # the steps of a lease share the old list
    more_pairs = 0
    for row, draft in reversed(drafts.items()):
        batch.token_ids[ends[row] : ends[row]] = draft
        batch.lengths[row] += len(draft)
        more_pairs += pairs(batch.starts[row] + 1, len(draft))
    work = batch.work
    more = len(batch.token_ids) - work.tokens
    batch.work = work._replace(
        tokens=work.tokens + more, samples=work.samples + more, pairs=work.pairs + more_pairs
    )
