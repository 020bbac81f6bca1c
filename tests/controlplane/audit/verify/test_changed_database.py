"""The schedulers get another database while a node runs."""

from contextlib import closing

import pytest

from kvplane.app.cli import main
from kvplane.controlplane.audit.store.commit import store
from kvplane.controlplane.audit.store.database import Database
from support import recording

on_sqlite = pytest.mark.parametrize("db_url", ["sqlite"], indirect=True)


@pytest.fixture
def payloads(spool):
    recording.eviction(spool, turns_per_segment=1).write("seal")
    return recording.payloads(spool)


def store_all(database, payloads):
    assert all(store(database, payload) for payload in payloads)


@pytest.mark.parametrize("order", [list, reversed])
def test_verify_passes_and_says_what_it_could_not_check(database, payloads, command, order):
    store_all(database, order(payloads[3:]))
    assert "begins here at segment 3" in command("audit", "verify")
    [findings] = command("audit", "verify", "--json")
    assert [start["sequence"] for start in findings["begun_elsewhere"]] == [3]
    assert command("explain", "background", "--json")[0]["outcome"] == "length"
    command("replay")
    command("audit", "prune", "--older-than", "0")
    command("audit", "verify")


def test_a_start_that_comes_late_is_stored_and_then_required(database, payloads, command, sql):
    store_all(database, [*payloads[3:], payloads[0]])
    assert "segment 1 of epoch" in command("audit", "verify", status=1)
    store_all(database, payloads[1:3])
    assert "begins here" not in command("audit", "verify")
    sql("DELETE FROM segments WHERE sequence = 0")
    assert "segment 0 of epoch" in command("audit", "verify", status=1)


@on_sqlite
@pytest.mark.parametrize("start", [0, 3])
def test_the_first_segments_are_missed_even_if_their_rows_go_too(
    database, payloads, command, sql, start
):
    store_all(database, payloads[start:])
    for table in ("segments", "requests", "events"):
        sql(f"DELETE FROM {table} WHERE sequence < 5")
    assert "is missing, and so are all up to 4" in command("audit", "verify", status=1)


@on_sqlite
def test_a_forged_start_is_given_away_by_the_rows_before_it(database, payloads, command, sql):
    store_all(database, payloads)
    sql("UPDATE epochs SET pruned_head = (SELECT hash FROM segments WHERE sequence = 2)")
    sql("DELETE FROM segments WHERE sequence < 3")
    assert "is missing" in command("audit", "verify", status=1)


@on_sqlite
def test_the_earlier_databases_heads_prove_the_link(database, payloads, command, tmp_path, capsys):
    url = f"sqlite:///{tmp_path}/earlier.db"
    with closing(Database(url, create=True)) as earlier:
        earlier.upgrade()
        store_all(earlier, payloads[:3])
    store_all(database, payloads[3:])
    assert main.run(["audit", "export", "--heads", "--db", url]) == 0
    exported = capsys.readouterr().out
    heads = tmp_path / "heads.jsonl"
    heads.write_text(exported)
    command("audit", "verify", "--heads", heads)
    heads.write_text(exported.replace('"head": "', '"head": "00'))
    assert "not the one whose hash" in command("audit", "verify", "--heads", heads, status=1)
