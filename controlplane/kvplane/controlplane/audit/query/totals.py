"""Totals by group and by stretch of time: what requests got, what they held, and whom they delayed.

A request is counted in the bucket of its arrival. What it held, waited and caused is counted in
the buckets in which that happened, and only within the selected time.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import sqlalchemy as sa

from kvplane.common.errors import UserError
from kvplane.controlplane.audit.query.attribution import Holders, charges
from kvplane.controlplane.audit.query.decisions import footprint_of
from kvplane.controlplane.audit.query.outcomes import CELLS, LATENCY_NS
from kvplane.controlplane.audit.query.portions import Portion, portions
from kvplane.controlplane.audit.query.selection import Conditions, Selection
from kvplane.controlplane.audit.query.spans import Spans
from kvplane.controlplane.audit.query.sql import (
    MICROSECOND,
    Microseconds,
    from_microseconds,
    of_all_attempts,
    of_earlier_attempts,
)
from kvplane.controlplane.audit.query.usage import FOREVER, Usage
from kvplane.controlplane.audit.store.cells import DamagedError
from kvplane.controlplane.audit.store.database import Database
from kvplane.controlplane.audit.store.tables import requests

Row = dict[str, Any]

_NS_PER_S = 1e9
_US_PER_S = 1e6
_MOST_PIECES = 20_000_000
_PERCENTILES = (50, 90, 99)
_COUNTS = ("requests", "completed", "prompt_tokens", "cached_tokens", "output_tokens")
_COUNTS_AND_EVICTIONS = (*_COUNTS, "preemptions")
_TIMES = ("slot_s", "block_s", "waited_s", "delay_caused_s", "delay_to_others_s")


@dataclass
class _Total:
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_COUNTS_AND_EVICTIONS, 0))
    times_us: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_TIMES, 0.0))
    ttfts_ns: list[int] = field(default_factory=list)
    latencies_ns: list[int] = field(default_factory=list)

    @property
    def computed(self) -> int:
        counts = self.counts
        return counts["prompt_tokens"] - counts["cached_tokens"] + counts["output_tokens"]

    def row(self, all_computed: int) -> Row:
        ttfts = self.ttfts_ns
        return {
            **self.counts,
            "share": self.computed / all_computed if all_computed else None,
            "mean_ttft_s": sum(ttfts) / len(ttfts) / _NS_PER_S if ttfts else None,
            "max_latency_s": max(self.latencies_ns) / _NS_PER_S if self.latencies_ns else None,
            **{name: round(us / _US_PER_S, 9) for name, us in self.times_us.items()},
            **_percentiles("ttft_s", ttfts),
            **_percentiles("latency_s", self.latencies_ns),
        }


def totals(
    database: Database,
    selection: Selection,
    wanted: Conditions,
    by: str | None,
    bucket: timedelta | None,
) -> list[Row]:
    """By time, and within a bucket with the group that caused the most delay first."""
    table = _Table(bucket)
    with database.transaction() as connection:
        sources = sa.select(*requests.c["node", "epoch"]).where(*wanted)
        for node, epoch in connection.execute(sa.union(*of_all_attempts(sources))).all():
            footprint = footprint_of(connection, node, epoch)
            for portion in portions(connection, replace(selection, node=None, epoch=epoch)):
                if groups := table.count(connection, portion, wanted, by):
                    # Those that are not wanted still hold room and wait.
                    during = portion.since, portion.until
                    usage = Usage(connection, epoch, sa.and_(*portion.live), footprint, during)
                    table.measure(usage, groups)
    computed = defaultdict[int, int](int)
    for (place, _), total in table.cells.items():
        computed[place] += total.computed

    def rank(key: tuple[int, str | None]) -> tuple[Any, ...]:
        total = table.cells[key]
        times = (-round(total.times_us[name]) for name in ("delay_caused_s", "slot_s"))
        return key[0], *times, -total.computed, key[1] or ""

    return [
        ({"bucket": from_microseconds(place * table.width)} if bucket else {})
        | ({by: group} if by else {})
        | table.cells[place, group].row(computed[place])
        for place, group in sorted(table.cells, key=rank)
    ]


class _Table:
    def __init__(self, bucket: timedelta | None) -> None:
        self.cells = defaultdict[tuple[int, str | None], _Total](_Total)  # by bucket and group
        self.width = bucket // MICROSECOND if bucket else FOREVER

    def count(
        self, connection: sa.Connection, portion: Portion, wanted: Conditions, by: str | None
    ) -> dict[str, str | None]:
        """Return the group of each wanted request that was live in the portion."""
        cell = requests.c
        query = sa.select(
            *cell["id", "ttft_ns"],
            portion.is_new,
            LATENCY_NS,
            Microseconds(cell.arrived_at),
            CELLS[by] if by else sa.null(),
            sa.literal(1),
            sa.case((cell.outcome.in_(("stop", "length")), 1), else_=0),
            # A prompt counts unless it was turned away.
            sa.case((~cell.outcome.in_(("refused", "shed")), cell.prompt_tokens)),
            *cell["cached_tokens", "output_tokens", "preemptions"],
        )
        # An earlier attempt held room and waited here, but its request is counted where it ended.
        named = sa.select(cell.id, CELLS[by] if by else sa.null()).where(*portion.live, *wanted)
        earlier = connection.execute(of_earlier_attempts(named))
        groups: dict[str, str | None] = {row[0]: row[1] for row in earlier}
        rows = connection.execute(query.where(*portion.live, *wanted))
        for name, ttft_ns, is_new, latency_ns, arrived, group, *counts in rows:
            if arrived is None:
                raise DamagedError(None, "a time")
            groups[name] = group
            if not is_new:
                continue
            total = self.cells[max(arrived, portion.since) // self.width, group]
            for counted, count in zip(_COUNTS_AND_EVICTIONS, counts, strict=True):
                total.counts[counted] += count or 0
            total.ttfts_ns += [ttft_ns] * (ttft_ns is not None)
            total.latencies_ns += [latency_ns] * (latency_ns is not None)
        return groups

    def measure(self, usage: Usage, groups: dict[str, str | None]) -> None:
        names = list(dict.fromkeys(groups.values()))
        numbers = {name: number for number, name in enumerate(names)}
        group_of = np.array([numbers[groups[each]] if each in groups else -1 for each in usage.ids])
        for time, spans in _times(usage, partial(self._pieces, usage.during)):
            spans = spans[(group_of[spans.request] >= 0) & (spans.value != 0)]
            keys = spans.start // self.width * len(names) + group_of[spans.request]
            found, places = np.unique(keys, return_inverse=True)
            for key, us in zip(
                found.tolist(), np.bincount(places, spans.value).tolist(), strict=True
            ):
                place, number = divmod(key, len(names))
                self.cells[place, names[number]].times_us[time] += us

    def _pieces(self, during: tuple[int, int], spans: Spans) -> Spans:
        spans = spans.within(*during)
        if (spans.length // self.width).sum() > _MOST_PIECES:
            raise UserError("That makes too many buckets. Raise --bucket, or narrow --since.")
        return spans.cut(self.width)


def _times(usage: Usage, pieces: Callable[[Spans], Spans]) -> Iterator[tuple[str, Spans]]:
    """Terms of each of the times, as spans whose values are microseconds."""
    holders = Holders.of(usage, pieces)
    yield "slot_s", replace(holders.slots, value=holders.slots.length)
    kv, shared = usage.kv(holders.slots)
    state = usage.footprint.state_blocks  # which nobody shares
    blocks = (usage.footprint.held(kv.value) - state) * (1 - shared.value / kv.value) + state
    yield "block_s", replace(kv, value=blocks * kv.length)
    waits = pieces(usage.queued + usage.paused)
    yield "waited_s", replace(waits, value=waits.length)
    everyone = np.ones(len(usage.ids), np.bool_)
    for charge in charges(usage, holders, everyone):
        yield "delay_caused_s", charge.shares
        yield "delay_to_others_s", charge.shares
    for charge in charges(usage, holders, everyone, groups=usage.tenant):
        yield "delay_to_others_s", replace(charge.shares, value=-charge.shares.value)


def _percentiles(name: str, values_ns: list[int]) -> dict[str, float | None]:
    """By nearest rank, so that each is a value that occurred."""
    if not values_ns:
        return {f"p{share}_{name}": None for share in _PERCENTILES}
    found = np.percentile(values_ns, _PERCENTILES, method="inverted_cdf") / _NS_PER_S
    return {f"p{share}_{name}": s for share, s in zip(_PERCENTILES, found.tolist(), strict=True)}
