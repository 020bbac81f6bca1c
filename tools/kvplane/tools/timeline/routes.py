"""What each route under /api answers. These routes are the page's own, and change with it."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import sqlalchemy as sa

from kvplane.common.errors import UserError
from kvplane.controlplane.audit.query.outcomes import COLUMNS
from kvplane.controlplane.audit.query.story import tell
from kvplane.controlplane.audit.store.database import Database
from kvplane.controlplane.audit.store.tables import requests
from kvplane.tools.timeline import filters, history, listing
from kvplane.tools.timeline.load import load
from kvplane.tools.timeline.ranking import RANKS
from kvplane.tools.timeline.window import Window

Query = Mapping[str, str]

_LATEST_MS = 10**14  # about the year 5000
_LISTED = "50"


def read(database: Database, route: str, query: Query) -> object:
    """None if there is no such route."""
    if any("\0" in value for value in query.values()):
        raise UserError("No id or name holds a NUL character. Leave it out.")
    with database.transaction() as connection:
        if not database.is_sqlite:  # compiling a ranking takes it longer than running one
            connection.exec_driver_sql("SET LOCAL jit = off")
        match route:
            case "api/extent":
                return history.extent(connection) | _source(database)
            case "api/latest":
                return history.latest(connection, filters.conditions(connection, query))
            case "api/outline":
                wanted = filters.conditions(connection, query)
                return history.outline(connection, _window(query), wanted)
            case "api/choices":
                return filters.choices(connection, _window(query))
            case "api/window":
                return _in_window(connection, query)
            case "api/request":
                return _request(connection, query.get("id", ""))
            case "api/search":
                return listing.search(connection, query.get("q", ""), _listed(query))
    return None


def _request(connection: sa.Connection, request_id: str) -> dict[str, object]:
    """Only by its whole id. A caller's id may name thousands, which a search lists."""
    rows = connection.execute(sa.select(*COLUMNS).where(requests.c.id == request_id)).mappings()
    return {"story": next(iter(tell(connection, rows.all())), None)}


def _source(database: Database) -> dict[str, object]:
    """A relative path means little to someone who cannot see where `kvplane ui` was started."""
    file = Path(database.url.database or "").absolute()
    name = f"sqlite:///{file}" if database.is_sqlite else str(database)
    return {"database": name, "is_copy": database.is_copy}


def _in_window(connection: sa.Connection, query: Query) -> dict[str, object]:
    window = _window(query)
    rank = query.get("rank", RANKS[0])
    if rank not in RANKS:
        raise UserError(f"There is no `rank` {rank!r}. Give {' or '.join(RANKS)}.")
    found = listing.in_window(
        connection,
        window,
        filters.conditions(connection, query),
        rank=rank,
        listed=_listed(query),
        selected=query.get("id", ""),
        newest=bool(query.get("follow")),
    )
    return found | {"load": load(connection, window, query.get("node", ""))}


def _window(query: Query) -> Window:
    with suppress(KeyError, ValueError):
        start_ms = float(query["from"])
        end_ms = float(query["to"])
        if 0 <= start_ms <= end_ms - 0.001 <= _LATEST_MS:
            return Window(start_ms=start_ms, end_ms=end_ms)
    raise UserError("Give `from` and a later `to`, in milliseconds since 1970.")


def _listed(query: Query) -> int:
    with suppress(ValueError):
        listed = int(query.get("listed", _LISTED))
        if listed > 0:
            return min(listed, listing.MOST_LANES)
    raise UserError("Give `listed` as a number of requests, such as 50.")
