"""Many requests at a glance: a list, or totals by some column."""

from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from kvplane.controlplane.audit.query.outcomes import AGE_NS, COLUMNS, LATENCY_NS
from kvplane.controlplane.audit.query.selection import Conditions, Selection
from kvplane.controlplane.audit.store.database import Database
from kvplane.controlplane.audit.store.tables import BOOKKEEPING, requests

_NS_PER_S = 1e9
_CELLS = {column.name: column for column in COLUMNS}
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
    wanted += (_CELLS[name] == value for name, value in equal.items() if value is not None)
    if slower_than is not None:
        wanted.append(slower_than.total_seconds() * _NS_PER_S < AGE_NS)
    return wanted


def listed(
    database: Database, wanted: Conditions, sort: str, limit: int | None
) -> list[dict[str, Any]]:
    """The newest or the slowest first."""
    hidden = (*BOOKKEEPING, "spent_ns", "latency_ns", "ttft_ns")
    query = sa.select(
        *(column for column in COLUMNS if column.name not in hidden),
        _seconds(requests.c.ttft_ns).label("ttft_s"),
        _seconds(LATENCY_NS).label("latency_s"),
    )
    return _fetch(database, query.order_by(_ORDERS[sort], requests.c.id).limit(limit), wanted)


def grouped(
    database: Database, wanted: Conditions, by: str, limit: int | None
) -> list[dict[str, Any]]:
    """The group with the most tokens first. A prompt counts unless it was turned away."""
    c = requests.c
    prompt = sa.case((c.outcome.in_(("refused", "shed")), 0), else_=c.prompt_tokens)
    computed = _total(prompt) - _total(c.cached_tokens) + _total(c.output_tokens)
    everyone = sa.func.nullif(sa.func.sum(computed).over(), 0)
    query = sa.select(
        _CELLS[by],
        sa.func.count().label("requests"),
        _total(sa.case((c.outcome.in_(("stop", "length")), 1), else_=0)).label("completed"),
        _total(prompt).label("prompt_tokens"),
        _total(c.cached_tokens).label("cached_tokens"),
        _total(c.output_tokens).label("output_tokens"),
        (sa.cast(computed, sa.Double) / sa.cast(everyone, sa.Double)).label("share"),
        _total(c.preemptions).label("preemptions"),
        _seconds(sa.func.avg(c.ttft_ns)).label("mean_ttft_s"),
        _seconds(sa.func.max(LATENCY_NS)).label("max_latency_s"),
    )
    return _fetch(
        database, query.group_by(sa.text("1")).order_by(computed.desc()).limit(limit), wanted
    )


def _total(cells: sa.ColumnElement[Any]) -> sa.ColumnElement[int]:
    return sa.cast(sa.func.coalesce(sa.func.sum(cells), 0), sa.BigInteger)


def _seconds(ns: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    return sa.cast(ns, sa.Double) / _NS_PER_S


def _fetch(
    database: Database, query: sa.Select[*tuple[Any, ...]], wanted: Conditions
) -> list[dict[str, Any]]:
    with database.transaction() as connection:
        rows = connection.execute(query.select_from(requests).where(*wanted))
        return [dict(row) for row in rows.mappings()]
