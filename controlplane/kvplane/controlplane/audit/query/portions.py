"""An epoch's time in portions, so that the requests of each fit in memory together."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import sqlalchemy as sa

from kvplane.controlplane.audit.query.outcomes import KNOWN_UNTIL
from kvplane.controlplane.audit.query.selection import Conditions, Selection
from kvplane.controlplane.audit.query.sql import of_all_attempts, to_microseconds
from kvplane.controlplane.audit.query.usage import FOREVER
from kvplane.controlplane.audit.store.tables import requests

_REQUESTS_IN_A_PORTION = 50_000
_SEGMENTS_IN_A_RUN = 64


class Portion(NamedTuple):
    """Times are microseconds since 1970."""

    since: int
    until: int
    live: Conditions  # for all requests that were live in it
    is_new: sa.ColumnElement[bool]  # whether one of them is in no earlier portion


def portions(connection: sa.Connection, selection: Selection) -> Iterator[Portion]:
    """They cover the selected time of the selected epoch, one after another."""
    cell = requests.c
    selected = selection.of_requests()
    # No index finds those that were live at a time, but one finds the rows of a run of segments.
    query = sa.select(
        sa.func.count().label("requests"),
        sa.func.min(cell.arrived_at).label("since"),
        sa.func.max(KNOWN_UNTIL).label("until"),
        sa.func.min(cell.sequence).label("first"),
        sa.func.max(cell.sequence).label("last"),
    )
    query = query.where(*selected).group_by(cell.sequence // _SEGMENTS_IN_A_RUN)
    runs = [run for each in of_all_attempts(query) for run in connection.execute(each)]
    runs.sort(key=attrgetter("until"))

    for since, until in pairwise([None, *_cuts(runs, selection.until), None]):
        live = [*selected]
        met = runs
        if since:
            live.append(since <= KNOWN_UNTIL)
            met = [run for run in met if run.until >= since]
        if until:
            live.append(cell.arrived_at <= until)
            met = [run for run in met if run.since <= until]
        if all(run.first is not None for run in met):  # else `backfill` has yet to place them
            live.append(cell.sequence.between(min(r.first for r in met), max(r.last for r in met)))
        start = since or selection.since
        end = until or selection.until
        yield Portion(
            since=to_microseconds(start) if start else 0,
            until=to_microseconds(end) if end else FOREVER,
            live=live,
            is_new=cell.arrived_at > since if since else sa.true(),
        )


def _cuts(runs: Sequence[sa.Row[*tuple[Any, ...]]], end: datetime | None) -> Iterator[datetime]:
    counted = 0
    for run in runs[:-1]:
        counted += run.requests
        if counted >= _REQUESTS_IN_A_PORTION and (end is None or run.until < end):
            yield run.until
            counted = 0
