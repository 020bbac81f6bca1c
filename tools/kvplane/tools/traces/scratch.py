"""Where a file's requests wait to be sorted: on disk, so that memory holds only those that run."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple, Protocol

from kvplane.common.errors import UserError
from kvplane.dataplane.protocol.submission import DEFAULT_TENANT


class Request(NamedTuple):
    """A row, before it has its number and its pieces."""

    time_ns: int
    prompt_tokens: int
    output_tokens: int
    hash_ids: Sequence[object]
    block_size: int
    priority: int | None = None
    tenant: str = DEFAULT_TENANT


class Requests(Protocol):
    count: int

    def in_order(self, numbers: range) -> Iterator[Request]:
        """Those that have these places in the order of arrival."""


@contextmanager
def scratch_database() -> Iterator[sqlite3.Connection]:
    """A file with no name, which SQLite makes only when its cache of 2 MB is full."""
    try:
        with closing(sqlite3.connect("")) as database:
            database.execute("PRAGMA journal_mode = OFF")
            yield database
    except sqlite3.OperationalError as error:
        raise UserError(
            f"Cannot sort the trace on disk: {error}. Set TMPDIR to a folder with room for it."
        ) from None
