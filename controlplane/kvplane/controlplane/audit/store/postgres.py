"""Connections to PostgreSQL that last through a failover, and work through a pooler.

Nothing is set for a whole session: PgBouncer may run each transaction on another connection.
"""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import sqlalchemy as sa
from sqlalchemy.engine.interfaces import DBAPIConnection, ExceptionContext

from kvplane.common.errors import UserError

READ_ONLY = "25006"

_DEFAULTS = {
    "connect_timeout": 5,
    # Without these three, a server that vanished in a failover holds a commit for hours.
    "keepalives_idle": 20,
    "keepalives_interval": 10,
    "tcp_user_timeout": 60_000,
}
_HOST_LIST = re.compile(r"(postgres[\w+]*://(?:[^:/]*(?::[^@]*)?@)?+)([^/?]*,[^/?]*)(.*)")
_HOST = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:\[\]]+))(?::(?P<port>[0-9]{1,5}))?")
_WRITER = sa.text(
    "SELECT set_config('DateStyle', 'ISO', true), "
    "set_config('lock_timeout', coalesce(:wait, current_setting('lock_timeout')), true), "
    # Or a replica that froze would keep an epoch's lock from the others.
    "set_config('idle_in_transaction_session_timeout', '60s', true)"
)
# A reader sees one state, whatever is stored or pruned meanwhile. psycopg reads only ISO dates.
_READER = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SET LOCAL DateStyle = ISO"


def as_one_host(url: str) -> str:
    """SQLAlchemy refuses libpq's `h1:5432,h2:5432`, but takes anything in brackets for a host."""
    found = _HOST_LIST.fullmatch(url)
    return f"{found[1]}[{found[2]}]{found[3]}" if found else url


def sqlstate(error: BaseException | None) -> str:
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""


def engine(url: sa.URL, wait_s: float) -> sa.Engine:
    options: dict[str, Any] = {k: v for k, v in _DEFAULTS.items() if k not in url.query}
    options["client_encoding"] = "utf8"  # on SQL_ASCII, the driver would otherwise give bytes
    if url.host and "," in url.host:
        options |= _hosts_and_ports(url.host)
    if url.get_driver_name() == "psycopg":
        options["prepare_threshold"] = None  # a prepared statement belongs to a session
    try:
        made = sa.create_engine(url, pool_pre_ping=True, pool_timeout=wait_s, connect_args=options)
    except (ImportError, sa.exc.NoSuchModuleError):
        raise UserError(
            f"There is no driver for {url.drivername}. Install kvplane's `postgres` extra, "
            "and give a postgresql:// URL."
        ) from None
    except sa.exc.ArgumentError as error:
        raise UserError(f"--db names its hosts or ports wrongly: {error}.") from None
    sa.event.listen(made, "do_connect", _prefer_primary)
    sa.event.listen(made, "handle_error", _leave_if_read_only)
    if url.get_driver_name() == "psycopg":
        from kvplane.controlplane.audit.store import escaping  # it needs the `postgres` extra

        sa.event.listen(made, "connect", escaping.install)
    return made


def begin(connection: sa.Connection, writes: bool, wait_s: float | None) -> None:
    """`wait_s` bounds a writer's wait for a lock."""
    if writes:
        connection.execute(_WRITER, {"wait": f"{round(1000 * wait_s)}ms" if wait_s else None})
    else:
        connection.exec_driver_sql(_READER)


def _hosts_and_ports(listed: str) -> dict[str, str]:
    found = [each for each in map(_HOST.fullmatch, listed.split(",")) if each]
    if len(found) <= listed.count(","):
        raise UserError("--db has a bad list of hosts. Write it as HOST:PORT,HOST:PORT.")
    return {
        "host": ",".join(unquote(each["ipv6"] or each["name"]) for each in found),
        "port": ",".join(each["port"] or "" for each in found),
    }


def _prefer_primary(
    dialect: sa.Dialect, _: object, args: list[Any], options: dict[str, Any]
) -> DBAPIConnection | None:
    """libpq would take the first host that answers. With None, that is what SQLAlchemy does."""
    if "," in options.get("host", "") and "target_session_attrs" not in options:
        with suppress(dialect.loaded_dbapi.OperationalError):
            return dialect.connect(*args, **options, target_session_attrs="read-write")
    return None


def _leave_if_read_only(context: ExceptionContext) -> None:
    """A demoted server answers every ping, so the pool would keep its connections for ever."""
    if sqlstate(context.original_exception) == READ_ONLY:
        context.is_disconnect = True
