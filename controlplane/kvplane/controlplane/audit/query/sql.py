"""What SQLite and PostgreSQL spell differently, or what an index needs spelled in a certain way."""

from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar, cast

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.sql.visitors import replacement_traverse

from kvplane.controlplane.audit.store.tables import earlier_attempts, requests

Clause = TypeVar("Clause", bound=sa.ClauseElement)

MICROSECOND = timedelta(microseconds=1)
_1970 = datetime.fromtimestamp(0, UTC)


class Microseconds(FunctionElement[int]):
    """A time as microseconds since 1970."""

    type = sa.BigInteger()
    inherit_cache = True


@compiles(Microseconds, "sqlite")
def _in_sqlite(element: Microseconds, compiler: SQLCompiler, **options: Any) -> str:
    # SQLite's own functions round to milliseconds, so the fraction is taken from the text.
    [time] = element.clauses
    seconds = sa.cast(sa.func.strftime("%s", sa.func.substr(time, 1, 19)), sa.BigInteger)
    fraction = sa.cast(sa.func.substr(time, 21, 6), sa.BigInteger)
    return f"({compiler.process(seconds * 10**6 + fraction, **options)})"


@compiles(Microseconds)
def _in_postgres(element: Microseconds, compiler: SQLCompiler, **options: Any) -> str:
    [time] = element.clauses
    return f"CAST(EXTRACT(epoch FROM {compiler.process(time, **options)}) * 1000000 AS BIGINT)"


def to_microseconds(moment: datetime) -> int:
    return (moment - _1970) // MICROSECOND


def from_microseconds(microseconds: int) -> datetime:
    return _1970 + microseconds * MICROSECOND


def part_of(text: sa.ColumnElement[str], part: slice) -> sa.ColumnElement[str]:
    return sa.func.substr(text, part.start + 1, part.stop - part.start)


def starts_with(ids: sa.ColumnElement[str], prefix: str) -> sa.ColumnElement[bool]:
    """For ids of letters, digits and hyphens. Unlike LIKE, a range is found by an index."""
    in_range = ids.between(prefix, prefix + "z" * 8)
    return in_range & (part_of(ids, slice(0, len(prefix))) == prefix)


def of_earlier_attempts(clause: Clause) -> Clause:
    """A query or an expression on `requests`, for the rows that later attempts have displaced."""

    def counterpart(element: Any, **_: Any) -> Any:
        if isinstance(element, sa.Column) and element.table is requests:
            return earlier_attempts.c[element.name]
        return earlier_attempts if element is requests else None

    adapted: Any = replacement_traverse(clause, {}, counterpart)
    return cast(Clause, adapted)


def of_all_attempts(query: Clause) -> tuple[Clause, Clause]:
    """For what a node held or did, which an attempt that was not the last is part of too."""
    return of_earlier_attempts(query), query
