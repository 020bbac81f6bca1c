"""A wrong clock neither stops pruning, nor makes it delete what should be kept."""

import time
from datetime import timedelta
from types import SimpleNamespace

import pytest

from kvplane.controlplane.audit import keeper
from kvplane.controlplane.audit.store import clock, pruning
from kvplane.controlplane.audit.store.retention import Retention
from support import auditing, recording
from support.processes import eventually

HOUR_NS = 3600 * 10**9
YEAR = 24 * 365  # in hours, as all times here
ONE_DAY = "audit", "prune", "--older-than", "1d", "--requests-older-than", "1d"


def record(spool, db_url, hours):
    """A segment with one request at each of these times from now, after an empty one."""
    world = recording.RecordedWorld(spool, age_s=0, turns_per_segment=1)
    for number in range(1, len(hours) + 1):
        world.submit([0], 1, id=f"r{number}")
        world.drain()

    def date(segment):
        segment.header.utc_offset_ns += hours[max(0, segment.header.sequence - 1)] * HOUR_NS

    auditing.rewrite(spool, date)
    world.ship(db_url, seal=False)


def set_clock(monkeypatch, hours):
    wrong = {"time": lambda: time.time() + 3600 * hours}
    monkeypatch.setattr(clock, "time", SimpleNamespace(**vars(time) | wrong))


def await_pruning(scheduler):
    """A whole round, since one may be under way."""
    for _ in range(2):
        last = scheduler.metric("last_prune_timestamp_seconds")
        eventually(lambda last=last: scheduler.metric("last_prune_timestamp_seconds") > last)


@pytest.mark.parametrize(
    ("db_url", "hours", "kept"),
    [
        ("sqlite", [-50, YEAR, -48, -1], [4]),
        ("sqlite", [-50, YEAR, YEAR, YEAR, -48], []),
        ("sqlite", [-50, YEAR, -1], [2, 3]),
        ("sqlite", [-50, -49, YEAR], [3]),
        ("sqlite", [-2, -YEAR, -1], [1, 2, 3]),
        ("sqlite", [YEAR - 50, YEAR - 30, YEAR - 20, YEAR], [3, 4]),
        ("sqlite", [YEAR, -49, -48, -1], [4]),
        pytest.param("postgres", [YEAR, -49, YEAR, -48, -1], [5], marks=pytest.mark.system),
    ],
    ids=str,
    indirect=["db_url"],
)
def test_a_nodes_wrong_time_is_judged_by_its_neighbours(
    spool, db_url, premigrated, command, sql, monkeypatch, hours, kept
):
    monkeypatch.setattr(pruning, "_SEGMENTS_PER_BATCH", 2)
    monkeypatch.setattr(pruning, "_REQUESTS_PER_BATCH", 2)
    record(spool, db_url, hours)
    command(*ONE_DAY)
    for table in ("segments", "requests"):
        left = sql(f"SELECT sequence FROM {table} WHERE sequence > 0 ORDER BY sequence")
        assert [sequence for [sequence] in left] == kept
    command("audit", "verify")


@pytest.mark.system
@pytest.mark.parametrize("db_url", ["postgres"], indirect=True)
def test_the_database_and_the_nodes_outvote_a_wrong_pruner(
    spool, db_url, command, sql, monkeypatch, caplog
):
    record(spool, db_url, [-50, -20, 0])
    for error in (-YEAR, YEAR):
        set_clock(monkeypatch, error)
        command(*ONE_DAY)
        assert sql("SELECT id FROM requests ORDER BY id") == [("r2",), ("r3",)]
    with auditing.scheduler(db_url) as scheduler:
        eventually(lambda: "clock and the database's differ" in caplog.text)
        recording.RecordedWorld(spool)
        assert scheduler.record(recording.payloads(spool)[0]) == "OK"
        assert scheduler.receipt.now_ns == 0, "a node must not set its audit by this clock"


@pytest.mark.parametrize("db_url", ["sqlite"], indirect=True)
def test_a_scheduler_prunes_on_by_the_earlier_time_when_its_clock_leaps(
    spool, db_url, premigrated, sql, monkeypatch, caplog
):
    monkeypatch.setattr(keeper, "_SHORTEST_PAUSE", timedelta(milliseconds=20))
    monkeypatch.setattr(keeper, "_LONGEST_PAUSE", timedelta(milliseconds=20))
    day = timedelta(days=1)
    with auditing.scheduler(db_url, retention=Retention(day, day)) as scheduler:
        for error in (0, -YEAR, YEAR):
            set_clock(monkeypatch, error)
            await_pruning(scheduler)
        record(spool, db_url, [-50, -1])
        await_pruning(scheduler)
        assert sql("SELECT id FROM requests") == [("r2",)]
        assert scheduler.metric("pruned_rows_total", table="requests") == 1
    assert "The clock has leapt" in caplog.text


@pytest.mark.parametrize("db_url", ["sqlite"], indirect=True)
def test_a_damaged_epoch_does_not_keep_the_others(spool, db_url, premigrated, command, sql):
    for node in "abc":
        recording.RecordedWorld(spool, node=node).ship(db_url)
    sql("UPDATE segments SET final_rows = NULL WHERE node != 'c'")
    assert "is damaged" in command("audit", "prune", "--older-than", "0", status=2)
    assert sql("SELECT DISTINCT node FROM segments ORDER BY node") == [("a",), ("b",)]
