"""Opening the audit database, and keeping its schema at this release's revision."""

import sqlite3
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import sqlalchemy as sa

from kvplane import migrations
from kvplane.common.errors import UserError
from kvplane.controlplane.audit.store.tables import REVISIONS

_URL_FORMS = "Give sqlite:///FILE or postgresql://USER@HOST/NAME."
_DRIVERS = ("sqlite", "sqlite+pysqlite", "postgresql+psycopg", "postgresql+psycopg2")
_MIGRATION_LOCK = int.from_bytes(b"kvplane")
_SQLITE_BUSY_S = 30
# Without the last three, a server that vanished in a failover holds a commit for hours.
_TIMEOUTS = {
    "connect_timeout": 5,
    "keepalives_idle": 20,
    "keepalives_interval": 10,
    "tcp_user_timeout": 60_000,
}


class UnreachableError(UserError):
    """The database does not answer, which may pass."""


class Database:
    def __init__(self, url: str, *, create: bool) -> None:
        """`create` allows a new SQLite file. A reader must not leave an empty one behind."""
        self.url = _parse(url)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self.is_copy = False  # of an older file, so it gets nothing that is stored later
        self._engine = _sqlite(self.url, create) if self.is_sqlite else _postgres(self.url)

    def __str__(self) -> str:
        shown = self.url.difference_update_query(["password", "sslpassword"])
        return shown.render_as_string(hide_password=True)

    @contextmanager
    def transaction(self, *, writes: bool = False) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                if not self.is_sqlite and not writes:
                    # A reader sees one state, whatever is stored or pruned meanwhile.
                    connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
                if self.is_sqlite:
                    # A writer that began as a reader would fail at once rather than wait its turn.
                    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield connection
        except (sa.exc.IntegrityError, sa.exc.DataError):
            raise
        except sa.exc.DBAPIError as error:
            cause = str(error.orig).strip().splitlines()[0]
            message = f"Cannot use the database {self}: {cause}. Check --db."
            raise UnreachableError(message) from None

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
                command.upgrade(settings, "head")
            backfill(connection)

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

    def _revision(self, connection: sa.Connection) -> str | None:
        if not sa.inspect(connection).has_table("alembic_version"):
            return None
        revision: str | None = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
        if revision and revision not in REVISIONS:
            raise UserError(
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
        parsed = sa.make_url(url)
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


def _sqlite(url: sa.URL, create: bool) -> sa.Engine:
    if url.host or not url.database or url.database == ":memory:":
        raise UserError("--db names no SQLite file. Give sqlite:///FILE, with three slashes.")
    path = Path(url.database).absolute()
    if not path.parent.is_dir():
        raise UserError(f"The folder {path.parent} does not exist. Create it, or change --db.")
    if not create and not path.exists():
        raise UserError(f"There is no audit database at {path}. Give the --db of the scheduler.")
    # With no isolation level the driver opens no transactions, so ours cover DDL too.
    options = {"timeout": _SQLITE_BUSY_S, "isolation_level": None}
    engine = sa.create_engine(url, connect_args=options)
    if create:
        sa.event.listen(engine, "connect", _let_readers_in)
    return engine


def _let_readers_in(connection: sqlite3.Connection, _: object) -> None:
    # Of two that make this change at once, SQLite fails one without its usual wait.
    deadline = time.monotonic() + _SQLITE_BUSY_S
    while True:
        try:
            connection.execute("PRAGMA journal_mode=WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _postgres(url: sa.URL) -> sa.Engine:
    options = {name: value for name, value in _TIMEOUTS.items() if name not in url.query}
    try:
        return sa.create_engine(url, pool_pre_ping=True, connect_args=options)
    except (ImportError, sa.exc.NoSuchModuleError):
        raise UserError(
            f"There is no driver for {url.drivername}. Install kvplane's `postgres` extra, "
            "and give a postgresql:// URL."
        ) from None
