"""Let a request have several attempts, and add the routers' placements.

Every row that is there is of attempt 0, and keeps its cells and its checksum.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_TIME = sa.DateTime(timezone=True)
_EVENTS_KEY = ["request_id", "attempt", "step"]


def upgrade() -> None:
    for column in _of_an_attempt():
        op.add_column("requests", column)
    op.add_column("events", _attempt())
    _key_events_by_attempt()
    _add_earlier_attempts()
    _add_placements()


def _attempt() -> sa.Column[int]:
    return sa.Column("attempt", sa.BigInteger, nullable=False, server_default="0")


def _of_an_attempt() -> list[sa.Column[Any]]:
    return [_attempt(), sa.Column("resumed_at", _TIME), sa.Column("earlier_tokens", sa.BigInteger)]


def _key_events_by_attempt() -> None:
    connection = op.get_bind()
    if connection.dialect.name != "sqlite":
        op.drop_constraint("events_pkey", "events")
        op.create_primary_key("events_pkey", "events", _EVENTS_KEY)
        return
    # SQLite cannot change a key. Indexes and triggers go with the old table, a user's own too,
    # and renaming a table would rewrite the views on it.
    attached = "SELECT sql FROM sqlite_master WHERE tbl_name = 'events' AND type != 'table'"
    statements = [*filter(None, connection.scalars(sa.text(attached)))]
    columns = _columns_of("events")
    op.execute("CREATE TABLE events_of_0002 AS SELECT * FROM events")
    op.drop_table("events")
    op.create_table("events", *columns, sa.PrimaryKeyConstraint(*_EVENTS_KEY))
    op.execute("INSERT INTO events SELECT * FROM events_of_0002")
    op.drop_table("events_of_0002")
    for statement in statements:
        connection.exec_driver_sql(statement)


def _add_earlier_attempts() -> None:
    name = "earlier_attempts"
    op.create_table(name, *_columns_of("requests"), sa.PrimaryKeyConstraint("id", "attempt"))
    op.create_index(f"ix_{name}_segment", name, ["epoch", "sequence"])
    op.create_index(f"ix_{name}_ended_at", name, ["ended_at"])


def _add_placements() -> None:
    op.create_table(
        "placements",
        sa.Column("request_id", sa.Text, primary_key=True),
        sa.Column("attempt", sa.BigInteger, primary_key=True),
        sa.Column("at", _TIME, nullable=False),
        sa.Column("verdict", sa.Text, nullable=False),
        sa.Column("node", sa.Text, nullable=False),
        sa.Column("why", sa.Text, nullable=False),
        sa.Column("known_tokens", sa.BigInteger, nullable=False),
        sa.Column("cached_tokens", sa.BigInteger, nullable=False),
        sa.Column("expected_ns", sa.BigInteger, nullable=False),
        sa.Column("runner_up", sa.Text),
        sa.Column("runner_up_cached_tokens", sa.BigInteger),
        sa.Column("runner_up_expected_ns", sa.BigInteger),
        sa.Column("router", sa.Text, nullable=False),
        sa.Column("fallback", sa.Boolean, nullable=False),
        sa.Column("epoch", sa.Text, nullable=False),
        sa.Column("sequence", sa.BigInteger),
        sa.Column("checksum", sa.BigInteger),
    )
    op.create_index("ix_placements_segment", "placements", ["epoch", "sequence"])


def _columns_of(table: str) -> list[sa.Column[Any]]:
    return [
        sa.Column(
            column["name"],
            column["type"],
            nullable=column["nullable"],
            server_default=sa.text(column["default"]) if column["default"] else None,
        )
        for column in sa.inspect(op.get_bind()).get_columns(table)
    ]
