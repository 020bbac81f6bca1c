"""Which requests the user asks for, as SQL: by the page's menus, and by the words in its search."""

from collections.abc import Mapping
from typing import NamedTuple

import sqlalchemy as sa

from kvplane.controlplane.audit.query.lookup import AmbiguousError, find
from kvplane.controlplane.audit.query.outcomes import OUTCOME
from kvplane.controlplane.audit.query.selection import on_node
from kvplane.controlplane.audit.store.tables import earlier_attempts, epochs, requests
from kvplane.tools.timeline.window import Window

Condition = sa.ColumnElement[bool]

MOST_CHOICES = 500

_CELLS = {"tenant": requests.c.tenant, "class": requests.c.service_class, "outcome": OUTCOME}
_MOST_READ = 100_000  # of the requests in the window, for the menus
_LATEST_REQUESTS = 10_000
_MOST_IDS = 1000  # in one statement


class Match(NamedTuple):
    by: str  # id, name or part
    condition: Condition


def conditions(connection: sa.Connection, asked: Mapping[str, str]) -> list[Condition]:
    """One for each filter that is set. `q` holds what is typed."""
    wanted = [cell == asked[name] for name, cell in _CELLS.items() if asked.get(name)]
    if node := asked.get("node"):
        passed = sa.select(earlier_attempts.c.id).where(of_node(connection, earlier_attempts, node))
        wanted.append(of_node(connection, requests, node) | requests.c.id.in_(passed))
    if words := asked.get("q"):
        wanted.append(_by_id(connection, words) | _by_name(words))
    return wanted


def of_node(connection: sa.Connection, table: sa.Table, name: str) -> Condition:
    """The rows of exactly this node. If no node has the name, those of the host that has it."""
    is_node = connection.scalar(sa.select(sa.exists().where(epochs.c.node == name)))
    return table.c.node == name if is_node else on_node(table, name)


def matches(connection: sa.Connection, words: str) -> list[Match]:
    """The ways to read a search. A later one counts only if the earlier ones find nothing."""
    cells = [requests.c.alias, requests.c.tenant] + [requests.c.id] * _may_be_an_id(words)
    parts = (cell.icontains(words, autoescape=True) for cell in cells)
    return [
        Match("id", _by_id(connection, words)),
        Match("name", _by_name(words)),
        Match("part", sa.or_(*parts)),
    ]


def choices(connection: sa.Connection, window: Window) -> dict[str, list[str]]:
    """For each menu, the commonest values in the window and then among the latest requests.

    No index has these columns, so all of a large audit would take too long.
    """
    cells = [*(cell.label(name) for name, cell in _CELLS.items()), requests.c.node]
    in_window = sa.select(*cells).where(window.live(connection.dialect)).limit(_MOST_READ)
    latest = sa.select(*cells).order_by(requests.c.arrived_at.desc()).limit(_LATEST_REQUESTS)
    found: dict[str, dict[str, None]] = {cell.name: {} for cell in cells}
    for rows in (in_window.subquery(), latest.subquery()):
        kinds = sa.select(rows).group_by(*rows.c).order_by(sa.func.count().desc())
        for kind in connection.execute(kinds).mappings():
            for name, values in found.items():
                if kind[name] and len(values) < MOST_CHOICES:
                    values[kind[name]] = None
    return {name: sorted(values) for name, values in found.items()}


def _by_name(words: str) -> Condition:
    return sa.or_(*(cell == words for cell in _CELLS.values()), on_node(requests, words))


def _by_id(connection: sa.Connection, words: str) -> Condition:
    """What `explain` takes. Where it would ask for more of an id, all that it could mean."""
    cell = requests.c
    if not _may_be_an_id(words):
        return cell.alias == words
    try:
        rows = find(connection, words)
    except AmbiguousError:
        start = words.rstrip(".…").removeprefix("chat").removeprefix("cmpl-")
        ids = (cell.id.startswith(k + start, autoescape=True) for k in ("", "cmpl-", "chatcmpl-"))
        return sa.or_(*ids, cell.trace_id.startswith(start.lower(), autoescape=True))
    if len(rows) <= _MOST_IDS:
        return cell.id.in_([row["id"] for row in rows])
    shared = "alias" if rows[0]["alias"] == words else "trace_id"
    return cell[shared].in_([rows[0][shared]])


def _may_be_an_id(words: str) -> bool:
    """Not if every id of a kind has these words, as with `chat`."""
    return words.lower() not in "chatcmpl-"
