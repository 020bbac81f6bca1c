"""What each request of an epoch held, and when it waited, from `requests` and `events` alone.

The record keeps every admission and eviction, so it is exact in who held KV and a slot. How much
KV or budget a request held is worked out from its sizes, which makes that an estimate.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import sqlalchemy as sa

from kvplane.contract.footprint import Column, Footprint
from kvplane.contract.plan import Reason, Verdict
from kvplane.contract.snapshot import Mask
from kvplane.controlplane.audit.query.outcomes import CAME_AT, KNOWN_UNTIL
from kvplane.controlplane.audit.query.spans import Spans, overlap
from kvplane.controlplane.audit.query.sql import Microseconds, from_microseconds, of_all_attempts
from kvplane.controlplane.audit.store.cells import DamagedError
from kvplane.controlplane.audit.store.tables import epochs, events, requests, segments

NO_REASON = 0
FOREVER = 2**62
BEFORE_QUEUE = (  # parts of the split, in their order
    *("fetching", "images_queue", "images"),
    *("tokenizing_queue", "tokenizing", "grammar_queue", "grammar"),
)

_Nanoseconds = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_SPLIT = msgspec.json.Decoder(dict[str, _Nanoseconds])
_PARTS = ("neighbour_prefill", "encoding", "drafting")
_ROWS_AT_ONCE = 10_000
_CHANGES_IN_FULL = 100  # as many of a request's as every release records


class _Requests(NamedTuple):
    """A cell that is only known at the end is 0 until then."""

    priority: Column
    prompt: Column
    max_tokens: Column
    cached: Column
    output: Column
    arrived: Column
    first_token: Column
    ended: Column
    known_until: Column
    attempt: Column
    # Parts of its split.
    neighbour_prefill: Column
    encoding: Column
    drafting: Column


class _Events(NamedTuple):
    """By request, and then by step."""

    request: Column
    step: Column
    at: Column
    verdict: Column
    reason: Column
    tokens: Column
    available: Column
    coalesced: Column


def read_split(cell: str | None) -> dict[str, int]:
    try:
        return _SPLIT.decode(cell or "{}")
    except msgspec.MsgspecError:
        raise DamagedError(cell, "a split of the latency") from None


class Usage:
    """A request's number here is its place in `ids`, which has it once for each attempt.

    `numbers` gives the last of those. Times are microseconds since 1970.
    """

    def __init__(
        self,
        connection: sa.Connection,
        epoch: str,
        wanted: sa.ColumnElement[bool],
        footprint: Footprint,
        during: tuple[int, int] = (0, FOREVER),
    ) -> None:
        """`wanted` selects requests of the epoch: all that were live `during` that time."""
        self.footprint = footprint
        self.during = during
        start = connection.execute(sa.select(epochs).filter_by(epoch=epoch)).first()
        self.began_elsewhere = bool(start and start.pruned_head and not start.pruned)
        self.ids, tenants, self.requests = _read_requests(connection, wanted)
        self.numbers = {name: number for number, name in enumerate(self.ids)}
        numbered = {name: number for number, name in enumerate(sorted(set(tenants)))}
        self.tenants = list(numbered)
        self.tenant = np.array([numbered[name] for name in tenants], np.int64)
        attempts = zip(self.ids, self.requests.attempt.tolist(), strict=True)
        by_attempt = {attempt: number for number, attempt in enumerate(attempts)}
        self._events = told = _read_events(connection, wanted, by_attempt)

        is_last = np.diff(told.request, append=-1) != 0
        until = _before_gaps(connection, epoch, self.requests, told)
        ends = np.where(is_last, until[told.request], np.roll(told.at, -1))
        self._stretches = Spans(told.request, told.at, np.maximum(ends, told.at), told.reason)
        # The node leaves out changes of one that flaps, but never an admission or an eviction.
        changes = np.bincount(told.request, minlength=len(self.ids))
        may_flap = (self.requests.ended == 0) & (changes >= _CHANGES_IN_FULL)
        self._is_sure = np.where(is_last, ~may_flap[told.request], np.roll(told.coalesced, -1) == 0)
        self._is_first = np.diff(told.request, prepend=-1) != 0
        settles = self._is_first | (told.verdict != Verdict.DEFERRED)
        last_settled = np.maximum.accumulate(np.arange(len(settles)) * settles)
        self._is_resident: Mask = told.verdict[last_settled] == Verdict.GRANTED
        self._is_granted: Mask = told.verdict == Verdict.GRANTED

    @cached_property
    def queued(self) -> Spans:
        """Waits without KV. The value is the reason, if there is one that held throughout."""
        reasons = np.where(self._is_sure, self._events.reason, NO_REASON)
        return replace(self._stretches, value=reasons)[~self._is_resident]

    @cached_property
    def paused(self) -> Spans:
        """Waits with KV. The value is the reason."""
        return self._stretches[self._is_resident & ~self._is_granted & self._is_sure]

    @cached_property
    def slots(self) -> Spans:
        return self._stretches[self._is_resident].counted()

    @cached_property
    def unexplained(self) -> Spans:
        """Waits for a slot with holders in another database. The value is the number of slots."""
        for_a_slot = (self._events.reason == Reason.NO_SLOT) & self._is_sure & self.began_elsewhere
        waits = replace(self._stretches, value=self._events.available)[for_a_slot]
        return waits[self.slots.total_at(waits.start) < waits.value]

    @cached_property
    def admissions(self) -> Spans:
        was_resident = np.roll(self._is_resident, 1) & ~self._is_first
        return self._stretches[self._is_resident & ~was_resident]

    @cached_property
    def exposed(self) -> Spans:
        """When others' prefill could delay a request: as it ran, and before its first verdict."""
        first = self._stretches[self._is_first]
        intake = replace(first, start=self.requests.arrived[first.request], end=first.start)
        ran = self._stretches[self._is_resident & (self._is_granted | ~self._is_sure)]
        return (intake[intake.length > 0] + ran).counted()

    @cached_property
    def budget(self) -> Spans:
        """The value is the tokens that it got in each step."""
        granted = self._is_granted & self._is_sure
        prompt = (self.requests.prompt - self.requests.cached)[self._events.request]
        chunks = np.where(self._in_prompt, np.minimum(prompt, self._chunk), self._events.tokens)
        # What an eviction dropped is taken to come back in the step of the admission.
        first_step_ends = self._time_of(self._events.step + 1)
        first_token = self._first_token[self._events.request]
        ends = np.where(self._in_prompt, first_token, first_step_ends)[granted]
        spans = replace(self._stretches, value=np.maximum(chunks, 1))[granted]
        return spans.within(spans.start, ends) + spans.counted().within(ends, spans.end)

    @cached_property
    def encoder(self) -> Spans:
        """When a request that has had images encoded was computing its prompt."""
        encodes = (self.requests.encoding > 0)[self._events.request]
        spans = self._stretches[self._is_granted & self._in_prompt & encodes]
        return spans.within(spans.start, self._first_token[spans.request]).counted()

    @cached_property
    def prefills(self) -> Spans:
        """The value is the tokens of prefill in a microsecond."""
        is_timed = self._in_prompt & (self.requests.ended > 0)[self._events.request]
        timed = self._stretches[self._is_granted & self._is_sure & is_timed]
        timed = timed.within(timed.start, self._first_token[timed.request])
        lengths = np.bincount(timed.request, timed.length, len(self.ids))[timed.request]
        prompts = (self.requests.prompt - self.requests.cached)[timed.request]
        # Of any other prefill, the audit proves only the first chunk.
        chunks = replace(self._stretches, end=self._events.at + 1, value=self._events.tokens)
        proven = self._is_granted & ~is_timed & (self._events.tokens > 1)
        return replace(timed, value=prompts / lengths) + chunks[proven]

    def kv(self, slots: Spans) -> tuple[Spans, Spans]:
        """For pieces of `slots`: the mean tokens in KV, and how many of those others pay for.

        Requests of a tenant whose cache hits are equally long are taken to share that prefix.
        """
        cell = self.requests
        first_token = self._first_token[slots.request]
        spans = slots.within(slots.start, first_token) + slots.within(first_token, slots.end)
        own = spans.request
        middle = (spans.start + spans.end) // 2
        admitted = self._first_grant(self._events.at)
        begun = cell.cached + self._first_grant(self._events.tokens)
        output = np.where(cell.ended, cell.output, np.clip(self._output_so_far, 0, cell.max_tokens))
        prefilled = _progress(middle, admitted[own], self._first_token[own])
        decoded = _progress(middle, self._first_token[own], cell.known_until[own])
        tokens = begun[own] + (cell.prompt - begun)[own] * prefilled + output[own] * decoded
        hits = self.tenant * (cell.cached.max(initial=0) + 1) + cell.cached
        sharers = overlap(spans, self.slots, groups=hits) / spans.length
        shared = cell.cached[own] * (1 - 1 / np.maximum(sharers, 1))
        whole, spared = (np.rint(each).astype(np.int64) for each in (tokens, shared))
        return replace(spans, value=np.maximum(whole, spared + 1)), replace(spans, value=spared)

    @cached_property
    def _output_so_far(self) -> Any:
        """A token a step, or as many as the drafting requests that have ended got."""
        cell = self.requests
        steps = self._step_at(cell.known_until) - self._step_at(self._first_token)
        drafted = (cell.drafting > 0) & (cell.attempt == 0)
        return steps * max(1, (cell.output[drafted] - 1).sum() / max(1, steps[drafted].sum()))

    @cached_property
    def _chunk(self) -> int:
        """The largest grant on record stands in for the token budget."""
        return int(self._events.tokens[self._is_granted].max(initial=1))

    @cached_property
    def _first_token(self) -> Column:
        """When its prefill ended. An unfinished request's row does not yet say."""
        cell = self.requests
        rest = np.maximum(cell.prompt - self._first_grant(self._events.tokens), 0)
        guess = self._time_of(self._first_grant(self._events.step) + 1 - (-rest // self._chunk))
        return np.where(cell.first_token, cell.first_token, np.where(cell.ended, cell.ended, guess))

    @cached_property
    def _in_prompt(self) -> Mask:
        return self._events.at < self._first_token[self._events.request]

    def _first_grant(self, of_events: Column) -> Column:
        granted, first = np.unique(self._events.request[self._is_granted], return_index=True)
        cells = np.zeros(len(self.ids), np.int64)
        cells[granted] = of_events[self._is_granted][first]
        return cells

    @cached_property
    def _step_times(self) -> tuple[Column, Column]:
        """The steps that events name, and one far beyond them at their mean pace."""
        steps, first = np.unique(self._events.step, return_index=True)
        if not len(steps):
            return np.zeros(1, np.int64), np.zeros(1, np.int64)
        times = np.maximum.accumulate(self._events.at[first])
        passed = times[-1] - times[0] or self.requests.known_until.max() - times[0]
        pace = max(1, passed // max(1, steps[-1] - steps[0]))
        return np.append(steps, steps[-1] + 10**6), np.append(times, times[-1] + 10**6 * pace)

    def _time_of(self, steps: Column) -> Column:
        return np.interp(steps, *self._step_times).astype(np.int64)

    def _step_at(self, times: Column) -> Column:
        steps, their_times = self._step_times
        return np.interp(times, their_times, steps).astype(np.int64)


def _progress(now: Column, start: Column, end: Column) -> Any:
    return np.clip((now - start) / np.maximum(end - start, 1), 0, 1)


def _read_requests(
    connection: sa.Connection, wanted: sa.ColumnElement[bool]
) -> tuple[list[str], list[str], _Requests]:
    cell = requests.c
    numbers = _unchecked(
        *cell["priority", "prompt_tokens", "max_tokens"],
        sa.func.coalesce(cell.cached_tokens, 0),
        sa.func.coalesce(cell.output_tokens, 0),
        Microseconds(CAME_AT),
        sa.func.coalesce(Microseconds(cell.first_token_at), 0),
        sa.func.coalesce(Microseconds(cell.ended_at), 0),
        Microseconds(KNOWN_UNTIL),
        cell.attempt,
    )
    query = sa.select(cell.id, cell.tenant, cell.spent_ns, *numbers).where(wanted)
    ids: list[str] = []
    tenants: list[str] = []
    table = [np.zeros((len(_Requests._fields), 0), np.int64)]
    for names, owners, splits, *cells in _batches(connection, query):
        ids += names
        tenants += map(sys.intern, owners)
        spent = [*map(read_split, splits)]
        parts = ([each.get(part, 0) // 1000 for each in spent] for part in _PARTS)
        table.append(_as_array(*cells, *parts))
    return ids, tenants, _Requests(*np.concatenate(table, axis=1))


def _read_events(
    connection: sa.Connection, wanted: sa.ColumnElement[bool], numbers: dict[tuple[str, int], int]
) -> _Events:
    cell = events.c
    query = sa.select(
        *_unchecked(
            cell.request_id,
            cell.attempt,
            cell.step,
            Microseconds(cell.at),
            sa.case({each.name.lower(): each.value for each in Verdict}, value=cell.verdict),
            sa.case({each.name.lower(): each.value for each in Reason}, value=cell.reason, else_=0),
            sa.func.coalesce(cell.tokens, 0),
            sa.func.coalesce(cell.available, 0),
            cell.coalesced,
        )
    )
    attempts = sa.select(requests.c.id, requests.c.attempt).where(wanted).subquery()
    query = query.where(cell.request_id == attempts.c.id, cell.attempt == attempts.c.attempt)
    table = [np.zeros((len(_Events._fields), 0), np.int64)]
    for names, tries, *cells in _batches(connection, query):
        table.append(_as_array([numbers[key] for key in zip(names, tries, strict=True)], *cells))
    told = _Events(*np.concatenate(table, axis=1))
    order = np.lexsort((told.step, told.request))
    return _Events(*(column[order] for column in told))


def _unchecked(*cells: sa.ColumnElement[Any]) -> list[sa.ColumnElement[Any]]:
    """`_as_array` checks whole columns, which is quicker than a check of each cell."""
    return [sa.type_coerce(cell, sa.types.NullType()) for cell in cells]


def _batches(
    connection: sa.Connection, query: sa.Select[*tuple[Any, ...]]
) -> Iterator[list[tuple[Any, ...]]]:
    """The columns of some rows at a time."""
    for each in of_all_attempts(query.execution_options(yield_per=_ROWS_AT_ONCE)):
        for rows in connection.execute(each).partitions():
            yield list(zip(*rows, strict=True))


def _as_array(*columns: Sequence[Any]) -> Column:
    try:
        return np.array(columns, np.int64)
    except (TypeError, ValueError, OverflowError):  # SQL makes NULL of what it cannot convert
        wrong = next(cell for cell in chain(*columns) if not isinstance(cell, int))
        raise DamagedError(wrong, "a number, a time or a verdict") from None


def _before_gaps(connection: sa.Connection, epoch: str, cell: _Requests, told: _Events) -> Column:
    """Until when each is known to have been live. A gap may have swallowed its end."""
    if cell.ended.all():
        return cell.known_until
    last_seen = cell.arrived.copy()
    np.maximum.at(last_seen, told.request, told.at)
    before = segments.alias("before")
    is_before = sa.and_(*(before.c[name] == segments.c[name] for name in ("node", "epoch")))
    is_before &= before.c.sequence == segments.c.sequence - 1
    query = sa.select(Microseconds(before.c.closed_at)).join_from(segments, before, is_before)
    query = query.where(
        segments.c.opened_at >= from_microseconds(int(last_seen[cell.ended == 0].min())),
        segments.c.lost_entries > 0,
        # As a sum it is no use to an index, so the one that covers the gaps is taken.
        segments.c.epoch + "" == epoch,
    )
    gaps = np.array([*sorted(filter(None, connection.scalars(query))), FOREVER])
    next_gap = gaps[gaps.searchsorted(last_seen)]
    return np.where(cell.ended, cell.ended, np.minimum(cell.known_until, next_gap))
