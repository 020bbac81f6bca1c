"""Many requests at a glance, as a list."""

from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from kvplane.controlplane.audit.query.counts import read_counts
from kvplane.controlplane.audit.query.outcomes import AGE_NS, CELLS, COLUMNS, LATENCY_NS
from kvplane.controlplane.audit.query.selection import Conditions, Selection
from kvplane.controlplane.audit.store.database import Database
from kvplane.controlplane.audit.store.tables import requests

_NS_PER_S = 1e9
_ORDERS: dict[str, sa.UnaryExpression[Any]] = {
    "arrival": requests.c.arrived_at.desc(),
    "latency": LATENCY_NS.desc().nulls_last(),
    "ttft": requests.c.ttft_ns.desc().nulls_last(),
}


def conditions(
    selection: Selection, equal: dict[str, str | None], slower_than: timedelta | None
) -> Conditions:
    """`equal` has a value by column, where None takes any."""
    wanted = selection.of_requests()
    wanted += (CELLS[name] == value for name, value in equal.items() if value is not None)
    if slower_than is not None:
        wanted.append(slower_than.total_seconds() * _NS_PER_S < AGE_NS)
    return wanted


def listed(
    database: Database, wanted: Conditions, sort: str, limit: int | None
) -> list[dict[str, Any]]:
    """The newest or the slowest first."""
    hidden = ("checksum", "spent_ns", "latency_ns", "ttft_ns")
    query = sa.select(
        *(column for column in COLUMNS if column.name not in hidden),
        _seconds(requests.c.ttft_ns).label("ttft_s"),
        _seconds(LATENCY_NS).label("latency_s"),
    )
    query = query.where(*wanted).order_by(_ORDERS[sort], requests.c.id).limit(limit)
    with database.transaction() as connection:
        rows = [dict(row) for row in connection.execute(query).mappings()]
        for row, counts in zip(rows, read_counts(connection, rows), strict=True):
            del row["sequence"]
            row.update(counts)
    return rows


def _seconds(ns: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    return sa.cast(ns, sa.Double) / _NS_PER_S
