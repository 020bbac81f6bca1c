"""Connections to the SQLite file that a path names now.

An open connection goes on writing to a file that is deleted or moved, and SQLite would apply the
log that it leaves behind to the next file of that name. So a writer looks at the path before and
after each transaction, and empties the log into the file. A reader keeps no connection open.
"""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.engine.interfaces import ExceptionContext

from kvplane.common.errors import UserError


class ReplacedError(UserError):
    """The path no longer names the file that was written. The next transaction uses the path."""


class _Seen(NamedTuple):
    """An inode is None if there is no such file."""

    inode: int | None
    log_inode: int | None
    index_inode: int | None
    modified_ns: int | None

    def has_files_of(self, other: "_Seen") -> bool:
        return self._replace(modified_ns=other.modified_ns) == other


class SqliteFile:
    def __init__(self, url: sa.URL, create: bool, wait_s: float) -> None:
        if url.host or not url.database or url.database == ":memory:":
            raise UserError("--db names no SQLite file. Give sqlite:///FILE, with three slashes.")
        self._path = Path(url.database).absolute()
        if not self._path.parent.is_dir():
            folder = self._path.parent
            raise UserError(f"The folder {folder} does not exist. Create it, or change --db.")
        self._log = Path(f"{self._path.resolve()}-wal")
        self._index = Path(f"{self._path.resolve()}-shm")
        self._create = create
        self._wait_s = wait_s
        self._seen: _Seen | None = None  # while connections are kept open
        self._turn = threading.Lock()
        self._require_file()
        self.engine = sa.create_engine(
            url,
            # With no isolation level the driver opens no transactions, so ours cover DDL too.
            connect_args={"timeout": wait_s, "isolation_level": None},
            poolclass=sa.QueuePool if create else sa.NullPool,
        )
        if create:
            sa.event.listen(self.engine, "connect", self._let_readers_in)
            sa.event.listen(self.engine, "handle_error", _reopen_if_read_only)

    @contextmanager
    def transaction(self, writes: bool) -> Iterator[sa.Connection]:
        self._require_file()
        found = self._follow()
        with self.engine.connect() as connection:
            inode = found or self._look().inode  # connecting may have created the file
            self._note(inode)
            with connection.begin():
                # A writer that began as a reader would fail at once rather than wait its turn.
                connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield connection
            if writes:
                self._empty_log(connection.connection.driver_connection)
            lost = writes and not self._note(inode)
        if lost:
            self._follow()  # it raises, unless another thread has noticed first
            raise self._replaced()

    def _require_file(self) -> None:
        if not self._create and not self._path.exists():
            raise UserError(
                f"There is no audit database at {self._path}. Give the --db of the scheduler."
            )

    def _note(self, inode: int | None) -> bool:
        """Remember how the file looks, if the path still names it. Return whether it does."""
        with self._turn:
            now = self._look()
            stayed = inode is not None and now.inode == inode
            if stayed and self._create and now.has_files_of(self._seen or now):
                self._seen = now
            return stayed

    def _follow(self) -> int | None:
        """Close the connections if anything has changed under them. Return the file's inode."""
        with self._turn:
            before = self._seen
            now = self._look()
            if before is None or before == now:
                return now.inode
            self._seen = None
            if before.inode == now.inode:  # cached pages may be stale, as after `cp`
                self.engine.dispose()
                return now.inode
            self._leave(before, now)
            raise self._replaced()

    def _leave(self, before: _Seen, now: _Seen) -> None:
        if self.engine.pool.checkedin():  # type: ignore[attr-defined]
            with closing(self.engine.raw_connection()) as old:
                self._empty_log(old.driver_connection)
        # Another process may hold these open, and so keep SQLite from starting them afresh.
        with suppress(OSError):
            if before.index_inode == now.index_inode:
                self._index.unlink()
        with suppress(OSError):
            if before.log_inode == now.log_inode and self._log.stat().st_size:
                self._log.rename(f"{self._log}.{before.inode}")  # a moved file needs these commits
            elif before.log_inode == now.log_inode:
                self._log.unlink()
        self.engine.dispose()

    def _replaced(self) -> ReplacedError:
        return ReplacedError(
            f"The audit database {self._path} was deleted, moved or replaced while in use. "
            "What it held went with it, and the audit goes on at the same path."
        )

    def _look(self) -> _Seen:
        file, log, index = map(_status, (self._path, self._log, self._index))
        return _Seen(
            inode=file.st_ino if file else None,
            log_inode=log.st_ino if log else None,
            index_inode=index.st_ino if index else None,
            modified_ns=file.st_mtime_ns if file else None,
        )

    def _empty_log(self, connection: Any) -> None:
        """So the file alone holds all that is committed. What a reader still needs goes later."""
        with suppress(sqlite3.Error):  # the commit stands, and the next one tries again
            connection.execute("PRAGMA busy_timeout = 0")
            try:
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            finally:
                connection.execute(f"PRAGMA busy_timeout = {round(1000 * self._wait_s)}")

    def _let_readers_in(self, connection: sqlite3.Connection, _: object) -> None:
        # Of two that make this change at once, SQLite fails one without its usual wait.
        deadline = time.monotonic() + self._wait_s
        while True:
            try:
                connection.execute("PRAGMA journal_mode=WAL")
                connection.execute("PRAGMA schema_version").fetchall()  # this opens the log
                return
            except sqlite3.OperationalError as error:
                if not is_locked(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)


def is_locked(error: BaseException | None) -> bool:
    return _primary_code(error) == sqlite3.SQLITE_BUSY


def _reopen_if_read_only(context: ExceptionContext) -> None:
    """A connection to a file that could not be written stays read-only, even once it can be."""
    if _primary_code(context.original_exception) == sqlite3.SQLITE_READONLY:
        context.is_disconnect = True


def _primary_code(error: BaseException | None) -> int:
    code: int = getattr(error, "sqlite_errorcode", 0)
    return code & 0xFF


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except OSError:
        return None
