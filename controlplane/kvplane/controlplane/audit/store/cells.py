"""The columns' types. SQLite lets any cell hold anything, so each is checked as it is read."""

from collections.abc import Callable
from contextlib import suppress
from datetime import MAXYEAR, MINYEAR, UTC, datetime
from typing import Any

import sqlalchemy as sa

from kvplane.common.errors import UserError


class DamagedError(UserError):
    def __init__(self, cell: object, kind: str) -> None:
        shown = "NULL" if cell is None else repr(cell)[:80]
        super().__init__(
            f"The audit is damaged: it has {shown} in place of {kind}. "
            "`kvplane audit verify` names the row."
        )


class _Checked(sa.TypeDecorator[Any]):
    holds: type
    kind: str

    def result_processor(self, dialect: sa.Dialect, coltype: object) -> Callable[[Any], Any] | None:
        if dialect.name != "sqlite":
            return super().result_processor(dialect, coltype)
        return self._check

    def _check(self, cell: object) -> object:
        if cell is None or type(cell) is self.holds:
            return cell
        raise DamagedError(cell, self.kind)


class BigInteger(_Checked):
    impl = sa.BigInteger
    cache_ok = True
    holds = int
    kind = "a whole number"


class Text(_Checked):
    impl = sa.Text
    cache_ok = True
    holds = str
    kind = "text"


class LargeBinary(_Checked):
    impl = sa.LargeBinary
    cache_ok = True
    holds = bytes
    kind = "bytes"


class UtcTime(sa.TypeDecorator[datetime]):
    """SQLite drops the zone and PostgreSQL answers in the session's. This always gives UTC."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def result_processor(self, dialect: sa.Dialect, coltype: object) -> Callable[[Any], Any]:
        return _utc


def _utc(cell: Any) -> datetime | None:
    if cell is None:
        return None
    with suppress(TypeError, ValueError):
        moment = cell if isinstance(cell, datetime) else datetime.fromisoformat(cell)
        if MINYEAR < moment.year < MAXYEAR:  # or a margin around it would overflow
            return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    raise DamagedError(cell, "a time")
