"""A stretch of time on the page, which counts in milliseconds since 1970."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from kvplane.controlplane.audit.query.selection import Selection
from kvplane.controlplane.audit.store.tables import requests

_JULIAN_1970 = 2440587.5
_MS_PER_DAY = 86_400_000


def to_ms(moment: datetime) -> float:
    return round(moment.timestamp() * 1000, 3)


@dataclass(frozen=True)
class Window:
    start_ms: float
    end_ms: float

    @property
    def start(self) -> datetime:
        return datetime.fromtimestamp(self.start_ms / 1000, UTC)

    @property
    def end(self) -> datetime:
        return datetime.fromtimestamp(self.end_ms / 1000, UTC)

    def live(self, dialect: sa.Dialect) -> sa.ColumnElement[bool]:
        """The requests that were live at any of its time."""
        arrived_at: sa.ColumnElement[datetime] = requests.c.arrived_at
        if dialect.name == "sqlite":
            # It has no statistics, and would read all that came before by the arrivals' index.
            # Most windows are recent, so what ended since their start is far less.
            arrived_at = sa.func.coalesce(arrived_at, arrived_at)
        return sa.and_(arrived_at <= self.end, *Selection(since=self.start).of_requests())

    def bucket(self, moment_ms: float, buckets: int) -> int:
        return int((moment_ms - self.start_ms) * buckets // (self.end_ms - self.start_ms))

    def bucket_of(self, column: sa.Column[Any], buckets: int, dialect: sa.Dialect) -> sa.Label[int]:
        """The same in SQL, for times that are not before the start."""
        per_ms = buckets / (self.end_ms - self.start_ms)
        if dialect.name == "sqlite":  # it may lack floor, and its cast rounds down
            ms = (sa.func.julianday(column) - _JULIAN_1970) * _MS_PER_DAY
            return sa.cast((ms - self.start_ms) * per_ms, sa.BigInteger).label("bucket")
        ms = sa.func.date_part("epoch", column) * 1000
        return sa.cast(sa.func.floor((ms - self.start_ms) * per_ms), sa.BigInteger).label("bucket")
