"""Rows as `verify` reads and compares them. Any cell may hold anything."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from typing import Any

import sqlalchemy as sa

from kvplane.controlplane.audit.store.cells import UtcTime
from kvplane.controlplane.audit.store.projection import Row
from kvplane.controlplane.audit.store.tables import earlier_attempts, requests

_NAMES = {
    "epochs": "epoch {epoch}",
    "segments": "segment {sequence} of epoch {epoch} on {node}",
    "requests": "request {id}",
    "earlier_attempts": "attempt {attempt} of request {id}",
    "events": "the event of request {request_id} at step {step}",
    "deliveries": "the delivery of request {request_id}",
    "placements": "the placement of attempt {attempt} of request {request_id}",
}


def tolerate_bad_text(connection: sa.Connection) -> None:
    """SQLite lets any column hold bytes that are marked as text and are not."""
    if connection.dialect.name == "sqlite":
        driver: Any = connection.connection.driver_connection
        driver.text_factory = lambda text: text.decode(errors="replace")


def read(
    connection: sa.Connection, table: sa.Table, *where: sa.ColumnElement[bool], many: bool = False
) -> Iterator[Row]:
    """With `many`, the rows are fetched as they are used."""
    query, times = _untyped(table)
    options = {"yield_per": 1000} if many else {}
    for found in connection.execute(query.where(*where), execution_options=options).mappings():
        row = dict(found)
        for time in times:
            if isinstance(row[time], str):
                with suppress(ValueError):
                    row[time] = datetime.fromisoformat(f"{row[time]}+00:00").astimezone(UTC)
        if type(row.get("fallback")) is int:  # SQLite has no booleans, and a checksum tells
            row["fallback"] = {0: False, 1: True}.get(row["fallback"], row["fallback"])
        yield row


def unchecked(column: sa.Column[Any]) -> sa.Label[Any]:
    return sa.type_coerce(column, sa.types.NullType()).label(column.name)


@cache
def _untyped(table: sa.Table) -> tuple[sa.Select[*tuple[Any, ...]], list[str]]:
    """A query that converts no cell, and the names of the times among them."""
    times = [column.name for column in table.c if isinstance(column.type, UtcTime)]
    return sa.select(*map(unchecked, table.c)), times


def name(table: sa.Table, row: Row) -> str:
    return f"{table.name}: {_NAMES[table.name].format(**row)}"


def key(table: sa.Table, row: Row) -> tuple[Any, ...]:
    return tuple(row[name] for name in key_names(table))


def key_names(table: sa.Table) -> list[str]:
    """Of the cells that tell one recorded row from another."""
    return (earlier_attempts if table is requests else table).primary_key.columns.keys()


def differences(stored: Row, recorded: Row) -> str:
    """Say how a row differs from what the record gives. Empty if it does not."""
    wrong = [column for column, cell in recorded.items() if stored[column] != cell]
    if len(wrong) > 1 and "checksum" in wrong:
        wrong.remove("checksum")
    return "; ".join(
        f"{column} is {_shown(stored[column])}, but the record has {_shown(recorded[column])}"
        for column in wrong
    )


def _shown(cell: object) -> str:
    if isinstance(cell, bytes):
        return cell[:8].hex() + "..." * (len(cell) > 8) or "empty"
    return "empty" if cell is None else str(cell) if isinstance(cell, datetime) else repr(cell)[:80]
