"""Who caused a wait.

Each moment of a wait is shared among those who then held what was lacking, in proportion to how
much they held. A request that waits behind others lacks what the head of the queue lacks. So the
shares add up to the wait, and nobody's exceeds the time for which it was a holder.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import StrEnum, auto
from typing import NamedTuple

import numpy as np

from kvplane.contract.footprint import Column
from kvplane.contract.plan import Reason
from kvplane.contract.snapshot import Mask
from kvplane.controlplane.audit.query.spans import Amounts, Spans, overlap
from kvplane.controlplane.audit.query.usage import NO_REASON, Usage


class Resource(StrEnum):
    SLOTS = auto()
    BLOCKS = auto()
    BUDGET = auto()
    ENCODER = auto()
    ROOM = auto()  # a slot or blocks; the audit does not say which
    PREFILL = auto()  # the time that prefill adds to a step


_LACKS = {
    Reason.NO_SLOT: Resource.SLOTS,
    Reason.NO_BLOCKS: Resource.BLOCKS,
    Reason.NO_BUDGET: Resource.BUDGET,
    Reason.PREFILL_INTERVAL: Resource.BUDGET,
    Reason.NO_SLACK: Resource.BUDGET,
    Reason.PACED: Resource.BUDGET,
    Reason.NO_ENCODER_BUDGET: Resource.ENCODER,
}


class Charge(NamedTuple):
    resource: Resource
    reason: Reason | None  # the waiter's own, or that of the head of the queue
    waited: float  # microseconds; more than the shares, if nobody is known to have held it
    shares: Spans  # the holders' spans, each with the microseconds of waiting that it caused


class Holders(NamedTuple):
    """Pieces of time, each with how much its request held."""

    slots: Spans
    blocks: Spans
    budget: Spans
    encoder: Spans
    prefills: Spans

    @classmethod
    def of(cls, usage: Usage, pieces: Callable[[Spans], Spans]) -> "Holders":
        slots = pieces(usage.slots)
        kv, shared = usage.kv(slots)
        state = usage.footprint.tokens_worth(usage.footprint.state_blocks)
        return cls(
            slots=slots,
            blocks=replace(kv, value=kv.value - shared.value + state),
            budget=pieces(usage.budget),
            encoder=pieces(usage.encoder),
            prefills=pieces(usage.prefills),
        )

    def holding(self, resource: Resource) -> Spans:
        held = {
            Resource.BLOCKS: self.blocks,
            Resource.BUDGET: self.budget,
            Resource.ENCODER: self.encoder,
        }
        return held.get(resource, self.slots)


def has_own_reason(waits: Spans) -> Mask:
    """Among the queued, only the head of the queue has, and those that wait for the encoder."""
    return np.isin(waits.value, list(_LACKS))


def leads_the_queue(waits: Spans) -> Mask:
    """One that waits for the encoder keeps others behind it only for want of room."""
    leads: Mask = has_own_reason(waits) & (waits.value != Reason.NO_ENCODER_BUDGET)
    return leads


def charges(
    usage: Usage, holders: Holders, waiters: Mask, groups: Column | None = None
) -> Iterator[Charge]:
    """What the waits of these requests are due to. With `groups`, only shares within a group."""
    queued, paused = (spans[waiters[spans.request]] for spans in (usage.queued, usage.paused))
    behind = queued[~has_own_reason(queued)].counted()
    stated = queued[has_own_reason(queued)] + paused
    stated = replace(stated, value=np.where(has_own_reason(stated), stated.value, NO_REASON))
    heads = usage.queued[leads_the_queue(usage.queued)]
    everything = heads + behind + stated
    everything += holders.slots + holders.blocks + holders.budget + holders.encoder
    times = np.unique(np.concatenate((everything.start, everything.end)))
    lacking = np.where(heads.counted().total_at(times) == 1, heads.total_at(times), NO_REASON)
    for code in np.union1d(lacking, stated.value).tolist():
        reason = Reason(code) if code else None
        resource = _LACKS[reason] if reason else Resource.ROOM
        held = holders.holding(resource)
        total = held.total_at(times)
        if resource is Resource.SLOTS:  # or those on record would be blamed for the others too
            total = np.maximum(total, _mean_at(usage.unexplained, times))
        per_unit = np.divide(1, total, out=np.zeros(len(times)), where=total > 0)
        waited = 0.0
        caused = np.zeros(len(held))
        own = stated[stated.value == code].counted()
        for waits, counts in ((own, np.ones(len(times))), (behind, lacking == code)):
            counted = _clock(times, counts)
            waited += float((counted(waits.end) - counted(waits.start)).sum())
            caused += overlap(held, waits, clock=_clock(times, counts * per_unit), groups=groups)
        if waited:
            yield Charge(resource, reason, waited, replace(held, value=caused * held.value))
    if (delays := usage.requests.neighbour_prefill * waiters).any():
        yield _prefill_charge(usage, holders.prefills, delays, groups)


def _mean_at(spans: Spans, times: Column) -> Amounts:
    means: Amounts = spans.total_at(times) / np.maximum(spans.counted().total_at(times), 1)
    return means


def _clock(times: Column, rates: Amounts | Mask) -> Callable[[Column], Amounts]:
    """It runs at a rate from each of the times to the next."""
    readings = np.concatenate(([0], (np.diff(times) * rates[:-1]).cumsum()))
    return lambda moments: np.interp(moments, times, readings)


def _prefill_charge(usage: Usage, pieces: Spans, delays: Column, groups: Column | None) -> Charge:
    """Each request's measured delay is shared by the tokens that others prefilled meanwhile."""
    ever = usage.exposed[delays[usage.exposed.request] > 0]
    exposed = ever.within(*usage.during)
    # Of a delay, only as much counts as of the time in which it grew.
    inside, whole = (np.bincount(of.request, of.length, len(delays)) for of in (exposed, ever))
    delays = np.where(inside < whole, delays * (inside / np.maximum(whole, 1)), delays)
    each = np.arange(len(delays))
    tokens = overlap(exposed, usage.prefills) - overlap(exposed, usage.prefills, groups=each)
    met = np.bincount(exposed.request, tokens, len(delays))
    # Less than this is what rounding leaves of a request's own prefill.
    per_token = np.divide(delays, met, out=np.zeros(len(met)), where=met > 1e-3)
    rates = replace(exposed, value=per_token[exposed.request])
    caused = overlap(pieces, rates, groups=groups) - overlap(pieces, rates, groups=each)
    shares = replace(pieces, value=np.maximum(caused, 0) * pieces.value)
    return Charge(Resource.PREFILL, None, float(delays.sum()), shares)
