"""Opening the audit database, and keeping its schema at this release's revision."""

import sqlite3
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import sqlalchemy as sa

from kvplane import migrations
from kvplane.common.errors import UserError
from kvplane.controlplane.audit.store import postgres, sqlite
from kvplane.controlplane.audit.store.tables import REVISIONS

_URL_FORMS = "Give sqlite:///FILE or postgresql://USER@HOST/NAME."
_DRIVERS = ("sqlite", "sqlite+pysqlite", "postgresql+psycopg", "postgresql+psycopg2")
_MIGRATION_LOCK = int.from_bytes(b"kvplane")
_ALEMBIC = threading.Lock()  # it keeps a migration's connection in a global
_WAIT_S = 30
# Classes of SQLSTATE that one row can cause: a limit, a trigger, a damaged page.
_OF_A_ROW = ("54", "P0", "XX")


class UnreachableError(UserError):
    """The database does not answer, or takes no writes, which may pass."""


class LockedError(UnreachableError):
    """Another process holds the SQLite file."""


class RowError(UnreachableError):
    """The database fails on some row, and may well work for others."""


class NewerSchemaError(UserError):
    """A later release has upgraded the database."""


class Database:
    def __init__(self, url: str, *, create: bool, wait_s: float | None = None) -> None:
        """`create` allows a new SQLite file. A reader must not leave an empty one behind.

        `wait_s` bounds each wait for a lock. By default PostgreSQL's own limit holds.
        """
        self.url = _parse(url)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self.is_copy = False  # of an older file, so it gets nothing that is stored later
        self._wait_s = wait_s
        wait_s = wait_s or _WAIT_S
        self._file = sqlite.SqliteFile(self.url, create, wait_s) if self.is_sqlite else None
        self._engine = self._file.engine if self._file else postgres.engine(self.url, wait_s)

    def __str__(self) -> str:
        shown = self.url.difference_update_query(["password", "sslpassword"])
        text = shown.render_as_string(hide_password=True)
        host = shown.host or ""
        return text.replace(f"[{host}]", host) if "," in host else text

    @contextmanager
    def transaction(self, *, writes: bool = False) -> Iterator[sa.Connection]:
        try:
            with self._file.transaction(writes) if self._file else self._engine.begin() as begun:
                if not self._file:
                    postgres.begin(begun, writes, self._wait_s)
                yield begun
        except (sa.exc.IntegrityError, sa.exc.DataError):
            raise
        except sa.exc.DBAPIError as error:
            raise self._explained(error.orig) from None
        except sa.exc.TimeoutError:
            raise self._explained(TimeoutError("all connections to it are busy")) from None

    def upgrade(self) -> None:
        """Bring the schema up to date. Several processes may do so at once."""
        # Imported only now: they take longer to load than `explain` takes to answer.
        from alembic import command, config

        from kvplane.controlplane.audit.store.backfill import backfill

        with self.transaction(writes=True) as connection:
            if not self.is_sqlite:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            if self._revision(connection) != REVISIONS[-1]:
                settings = config.Config(attributes={"connection": connection})
                folder = str(Path(migrations.__file__).parent)
                settings.set_main_option("script_location", folder.replace("%", "%%"))
                with _ALEMBIC:
                    command.upgrade(settings, "head")
            backfill(connection)

    def prepare(self) -> None:
        """For a scheduler. It upgrades a SQLite file itself, and leaves a server to its owner."""
        if self.is_sqlite:
            self.upgrade()
        self.require_current()

    def revision(self) -> str | None:
        with self.transaction() as connection:
            return self._revision(connection)

    def require_current(self) -> None:
        revision = self.revision()
        if revision != REVISIONS[-1]:
            state = f"has the older schema {revision}" if revision else "holds no kvplane audit"
            raise UserError(f"The database {self} {state}. Run `kvplane db upgrade --db {self}`.")

    def close(self) -> None:
        self._engine.dispose()

    def _explained(self, error: BaseException | None) -> UnreachableError:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        told = f"Cannot use the database {self}: {cause}."
        code = postgres.sqlstate(error)
        if sqlite.is_locked(error):
            return LockedError(f"{told} End the other process's transaction on the file.")
        if code == postgres.READ_ONLY:
            return UnreachableError(f"{told} Promote the server, or name the primary in --db.")
        return (RowError if code.startswith(_OF_A_ROW) else UnreachableError)(f"{told} Check --db.")

    def _revision(self, connection: sa.Connection) -> str | None:
        if not sa.inspect(connection).has_table("alembic_version"):
            return None
        revision: str | None = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
        if revision and revision not in REVISIONS:
            raise NewerSchemaError(
                f"The database {self} has schema {revision}, which this release does not know. "
                "Upgrade kvplane, or name another database with --db."
            )
        return revision


@contextmanager
def reading(url: str) -> Iterator[Database]:
    """The audit, to read and not to change. An older SQLite file is read by an upgraded copy."""
    with closing(Database(url, create=False)) as database:
        if not database.is_sqlite or database.revision() not in REVISIONS[:-1]:
            database.require_current()
            yield database
            return
        cure = f"`kvplane db upgrade --db {database}` spares that"
        print(f"kvplane: reading a copy, since the schema is older. {cure}.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        with (
            closing(sqlite3.connect(str(database.url.database))) as original,
            closing(sqlite3.connect(f"{folder}/copy.db")) as target,
        ):
            original.backup(target)
        with closing(Database(f"sqlite:///{folder}/copy.db", create=False)) as copy:
            copy.upgrade()
            copy.url = database.url  # for messages
            copy.is_copy = True
            yield copy


def _parse(url: str) -> sa.URL:
    try:
        parsed = sa.make_url(postgres.as_one_host(url))
    except (sa.exc.ArgumentError, ValueError):
        raise UserError(f"--db is not a database URL. {_URL_FORMS}") from None
    # The rest of such a password would pass for the host, which messages show.
    if parsed.password is not None and url.split(":", 2)[-1].count("@") > 1:
        raise UserError("--db has an @ in its password, or after its host. Write that as %40.")
    if parsed.drivername in ("postgres", "postgresql"):
        return parsed.set(drivername="postgresql+psycopg")
    if parsed.drivername not in _DRIVERS:
        raise UserError(f"--db names {parsed.drivername}, which is not supported. {_URL_FORMS}")
    return parsed
