"""What a release has stored must open whole in every later one. Never rewrite these files."""

import json
import shutil
import sqlite3
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest

from kvplane.app.cli import main
from kvplane.common.errors import MalformedError
from kvplane.contract.record.deltas import COLUMNS, FORMAT_2_COLUMNS
from kvplane.contract.record.segment import Segment
from kvplane.controlplane.audit.store.commit import store
from kvplane.controlplane.audit.store.database import Database
from kvplane.controlplane.audit.store.pruning import tidy
from kvplane.controlplane.audit.store.retention import Retention
from support import recording

HERE = Path(__file__).parent


@pytest.fixture
def path(tmp_path):
    return tmp_path / "audit.db"


@pytest.fixture
def command(path, capsys):
    def run(*words, status=0):
        assert main.run([*words, "--db", f"sqlite:///{path}"]) == status
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in words else printed

    return run


def restore(folder, stored_as, path):
    if stored_as != "spool":
        shutil.copy(HERE / folder / "audit.db", path)
    if stored_as != "database as it is":
        with closing(Database(f"sqlite:///{path}", create=True)) as database:
            database.upgrade()
            for payload in recording.payloads(HERE / folder / "spool"):
                assert store(database, payload) == (stored_as == "spool")


in_every_form = pytest.mark.parametrize("stored_as", ["database as it is", "database", "spool"])


@in_every_form
def test_format_1_opens_whole(stored_as, path, command):
    restore("format-1", stored_as, path)
    victim = command("explain", "mine", "--json")
    counts = [victim[name] for name in ("id", "tenant", "outcome", "output_tokens", "swaps")]
    assert counts == ["background", "acme", "length", 6, 1]
    eviction = victim["events"][1]
    assert (eviction["step"], eviction["beneficiary"], eviction["kv"]) == (4, "urgent", "swapped")
    assert victim["latency_s"] == 0.007
    assert command("explain", "huge", "--json")["outcome"] == "refused"
    checked = command("audit", "verify", "--json")["checked"]
    counts = [checked[name] for name in ("segments", "decisions", "requests", "events")]
    assert counts == [2, 6, 3, 5]
    assert '"tenant_weights": [{"tenant": "acme", "weight": 2}]' in command("audit", "export")
    assert command("replay", "--json")["after"]["preemptions"] == 1
    if stored_as == "database as it is":
        assert path.read_bytes() == (HERE / "format-1/audit.db").read_bytes()


@in_every_form
def test_format_2_opens_whole(stored_as, path, command):
    restore("format-2", stored_as, path)
    victim = command("explain", "ab" * 16, "--json")
    names = ("id", "asked_priority", "service_class", "recomputed_tokens", "latency_s")
    assert [victim[name] for name in names] == ["background", 1, "batch", 6, 0.01725]
    assert {piece["part"]: piece["seconds"] for piece in victim["split"]}["slow_reader"] == 0.003
    findings = command("audit", "verify", "--json")
    assert (findings["checked"]["decisions"], findings["unsealed"]) == (6, [])
    assert command("replay", "--json")["after"]["preemptions"] == 1


@in_every_form
def test_format_3_opens_whole(stored_as, path, command):
    """A real node wrote it, with shared prefixes, a backlog and two swaps."""
    restore("format-3", stored_as, path)
    victim = command("explain", "background", "--json")
    names = ("service_class", "output_tokens", "swaps", "latency_s")
    assert [victim[name] for name in names] == ["batch", 70, 1, 5.796359916]
    assert victim["events"][1]["beneficiary"] == command("explain", "urgent", "--json")["id"]
    findings = command("audit", "verify", "--json")
    assert [findings["checked"][name] for name in ("segments", "decisions", "events")] == [
        8,
        19,
        19,
    ]
    assert (findings["unsealed"], findings["unknown_columns"]) == ([], {})
    lines = map(json.loads, command("audit", "export").splitlines())
    snapshots = [line["snapshot"] for line in lines if "snapshot" in line]
    assert sum(bool(each["runs"]["blocks"]) for each in snapshots) == 16
    assert sum(bool(each["backlog"]["hidden"]) for each in snapshots) == 12
    replayed = command("replay", "--json")
    assert replayed["after"] == replayed["before"]
    assert replayed["after"]["preemptions"] == 2


@in_every_form
def test_format_4_opens_whole(stored_as, path, command):
    """A real router and three nodes wrote it. `far` left b, which drained, and a, which died."""
    restore("format-4", stored_as, path)
    far = command("explain", "far", "--json")
    names = ("attempt", "earlier_tokens", "output_tokens", "latency_s")
    assert [far[name] for name in names] == [2, 91, 160, 4.066047048]
    assert [(event["verdict"], event["node"]) for event in far["events"]] == [
        *(("placed", "b"), ("granted", "b")),
        *(("moved", "a"), ("granted", "a")),
        *(("resumed", "c"), ("granted", "c")),
    ]
    assert [each["output_tokens"] for each in far["earlier_attempts"]] == [15, None]
    assert command("explain", "again").count("placed on b: 64 of 70 tokens cached there") == 2
    findings = command("audit", "verify", "--json")
    names = ("segments", "decisions", "requests", "earlier_attempts", "placements")
    assert [findings["checked"][name] for name in names] == [16, 8, 4, 2, 6]
    assert [each["node"] for each in findings["unsealed"]] == ["a"]
    lines = map(json.loads, command("audit", "export").splitlines())
    assert sum(len(line.get("assigned", ())) for line in lines) == 6
    replayed = command("replay", "--json")
    assert [epoch["retraced"] for epoch in replayed["epochs"]] == [True] * 3
    assert replayed["after"] == replayed["before"]
    assert replayed["after"]["output_tokens"] == 172


@pytest.mark.parametrize("folder", ["format-1", "format-2", "format-3"])
def test_the_waits_of_every_format_are_attributed(folder, path, command):
    restore(folder, "database as it is", path)
    victim = command("explain", "background", "--json")
    [room] = (wait for wait in victim["waits"] if wait["resource"] == "room")
    assert [each["id"] for each in room["requests"]] == [victim["events"][1]["beneficiary"]]


@pytest.mark.parametrize(
    ("suffix", "outcome"), [("", "lost"), (":8000", "lost"), ("2:8000", "unfinished")]
)
def test_an_earlier_releases_request_is_lost_once_its_hosts_next_node_starts(
    path, command, suffix, outcome
):
    with closing(Database(f"sqlite:///{path}", create=True)) as database:
        database.upgrade()
        for payload in recording.payloads(HERE / "format-3/spool")[:2]:
            store(database, payload)
    assert command("explain", "background", "--json")["outcome"] == "unfinished"
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("CREATE TEMP TABLE next AS SELECT * FROM epochs")
        connection.execute("UPDATE next SET epoch = 'next', started_at = '2026-12-28 00:00:00'")
        connection.execute("UPDATE next SET node = node || ?", [suffix])
        connection.execute("INSERT INTO epochs SELECT * FROM next")
    assert command("explain", "background", "--json")["outcome"] == outcome


def test_a_node_lists_its_columns_in_a_header_that_format_2s_readers_take(tmp_path):
    recording.eviction(tmp_path).write("seal")
    headers = [Segment.from_payload(payload).header for payload in recording.payloads(tmp_path)]
    assert {(header.format, *header.columns) for header in headers} == {(2, *COLUMNS)}


def test_a_header_must_list_the_columns_that_its_rows_have():
    segment = Segment.from_payload(recording.payloads(HERE / "format-3/spool")[1])
    assert list(segment.header.columns) == FORMAT_2_COLUMNS
    assert any(decided for _, decided in list(segment.turns()))
    segment.header.columns.append("requests.absent")
    with pytest.raises(MalformedError, match="do not fit together"):
        list(segment.turns())


def test_an_upgrade_hides_no_tampering(path, command):
    restore("format-1", "database as it is", path)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE requests SET tenant = 'other' WHERE id = 'background'")
    command("db", "upgrade")
    assert "request background: tenant is 'other'" in command("audit", "verify", status=1)


@pytest.mark.parametrize("payload", ["'x'", "payload || 'x'", "7"])
def test_a_payload_of_the_wrong_kind_stops_no_upgrade(path, command, payload):
    restore("format-1", "database as it is", path)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(f"UPDATE segments SET payload = {payload} WHERE sequence = 0")
    assert "FAULT segments: segment 0 of" in command("audit", "verify", status=1)
    command("db", "upgrade")
    command("explain", "mine")


def test_what_the_first_release_writes_is_filled_in_and_never_pruned_unasked(path, command):
    restore("format-1", "database", path)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("DELETE FROM epochs")
        for table in ("segments", "requests", "events"):
            connection.execute(f"UPDATE {table} SET checksum = NULL")
    with closing(Database(f"sqlite:///{path}", create=False)) as database:
        tidy(database, Retention(-timedelta(days=36500), -timedelta(days=36500)))
    assert command("audit", "verify", "--json")["checked"]["segments"] == 2
