"""Whatever a cell holds, a reader answers or names the damage. It never fails by accident."""

import shutil
import sqlite3
from contextlib import closing, suppress
from functools import cache, partial
from unittest import mock

import pytest

from kvplane.app.cli import main
from kvplane.app.cli.commands import audit, explain, replay, requests
from kvplane.common.errors import UserError
from kvplane.controlplane.audit.store import tables
from kvplane.controlplane.audit.store.database import reading
from kvplane.tools.timeline import load, routes

pytestmark = pytest.mark.parametrize("db_url", ["sqlite"], indirect=True)

COMMANDS = [
    (explain, "explain mine"),
    (requests, "requests"),
    (requests, "requests --group-by tenant --bucket 1h"),
    (audit, "audit verify --json"),
    (audit, "audit export"),
    (replay, "replay --request background"),
    (audit, "audit prune --older-than 0 --requests-older-than 0"),  # last, since it writes
]
ROUTES = ("extent", "latest", "outline", "choices", "window", "search")
PAGE = {"from": "0", "to": "4e12", "id": "background", "q": "acme"}


@pytest.mark.parametrize(
    ("change", "line", "named"),
    [
        ("requests SET arrived_at = 5", "explain background", "5 in place of a time"),
        ("requests SET ended_at = '9999-12-31'", "replay --request urgent", "place of a time"),
        ("requests SET max_tokens = 'x'", "explain background", "'x' in place of a whole number"),
        ("requests SET spent_ns = '[1]'", "explain background", "in place of a split"),
        ("requests SET tenant = x'ff'", "requests", "in place of text"),
        ("events SET at = 'noon'", "audit export", "'noon' in place of a time"),
        ("epochs SET head = 7", "audit export --heads", "7 in place of bytes"),
        ("segments SET final_rows = NULL", "audit prune --older-than 0", "place of a count"),
        (f"segments SET final_rows = {2**63 - 1}", "audit prune --older-than 0", "of a count"),
        (f"epochs SET kept_rows = {2**63 - 1}", "audit prune --older-than 0", "of a count"),
    ],
)
def test_a_damaged_cell_is_shown_and_verify_finds_it(eviction, sql, command, change, line, named):
    sql(f"UPDATE {change}")
    complaint = command(*line.split(), status=2)
    assert named in complaint
    assert "`kvplane audit verify` names the row" in complaint
    assert f"FAULT {change.split()[0]}" in command("audit", "verify", status=1)


@cache
def parse(line, url):
    return main.parse([*line.split(), "--db", url])


def read_page(url, route):
    with reading(url) as database:
        routes.read(database, f"api/{route}", PAGE)
        if route == "window":
            with mock.patch.object(load, "_MOST_DECODED", 0):  # as in a long window
                routes.read(database, "api/window", PAGE)


def accidents(url):
    readers = {route: partial(read_page, url, route) for route in ROUTES}
    readers |= {line: partial(module.run, parse(line, url)) for module, line in COMMANDS}
    for name, read in readers.items():
        try:
            with suppress(UserError):
                read()
        except Exception as error:
            yield f"{name}: {error!r}"


@pytest.mark.system
@pytest.mark.parametrize("table", tables.metadata.tables)
def test_no_cell_gives_a_traceback(eviction, db_url, tmp_path, table):
    copy, found = tmp_path / "copy.db", []
    for column in tables.metadata.tables[table].c:
        wrong = "7" if isinstance(column.type, tables.LargeBinary) else "x'ff'"
        for cell in [wrong, *["NULL"] * column.nullable]:
            shutil.copy(db_url.removeprefix("sqlite:///"), copy)
            with closing(sqlite3.connect(copy)) as connection, connection:
                connection.execute(f"UPDATE OR IGNORE {table} SET {column.name} = {cell}")
            found += (f"{column.name} = {cell}: {each}" for each in accidents(f"sqlite:///{copy}"))
    assert found == []
