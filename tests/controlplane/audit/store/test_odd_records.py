"""No record keeps another out of the audit."""

import random
from contextlib import closing

import pytest

from kvplane.controlplane.audit import keeper
from kvplane.dataplane.audit import shipper
from kvplane.dataplane.audit.shipper import Shipper
from support import auditing, recording
from support.processes import eventually

LONG = random.Random(0).randbytes(5000).hex()


@pytest.mark.parametrize(
    "cells",
    [
        {"alias": LONG},
        {"service_class": "a\0b", "trace_id": "\0"},
        {"arrived_ns": -(2**62), "first_token_ns": 2**62, "ended_ns": 2**62 + 1},
    ],
    ids=["too long for an index", "NUL", "latency beyond 64 bits"],
)
def test_a_cell_that_a_database_refuses_is_made_to_fit(
    sealed_epoch, spool, db_url, premigrated, command, cells
):
    def spoil(segment):
        for entry in segment.entries:
            for record in (*entry.arrivals, *entry.ends):
                for name, cell in cells.items() if record.id == "urgent" else ():
                    setattr(record, name, cell)

    auditing.rewrite(spool, spoil)
    with auditing.scheduler(db_url) as scheduler:
        assert {scheduler.record(payload) for payload in recording.payloads(spool)} == {"OK"}
    assert "No faults in 1 epoch, 4 segments, 3 requests" in command("audit", "verify")
    assert command("explain", "urgent", "--json")[0]["output_tokens"] == 2
    command("audit", "prune", "--older-than", "0")
    command("audit", "verify")


@pytest.mark.parametrize("db_url", ["sqlite"], indirect=True)
def test_a_segment_that_fails_waits_alone_and_is_tried_again(
    sealed_epoch, spool, db_url, premigrated, command, sql, monkeypatch, caplog
):
    def has_a_bug(database, payload):
        return 1 / 0 if payload == sealed_epoch[0] else store(database, payload)

    store = keeper.store
    monkeypatch.setattr(keeper, "store", has_a_bug)
    monkeypatch.setattr(shipper, "_RETRY_HELD_S", 0.1)
    [first, *_] = sorted(spool.glob("*.closed"))
    with (
        auditing.scheduler(db_url) as scheduler,
        closing(Shipper(spool, scheduler.address)) as shipping,
    ):
        eventually(lambda: list(spool.glob("*.closed")) == [first], timeout_s=20)
        eventually(lambda: shipping.lag.bytes == first.stat().st_size)
        assert shipping.lag.seconds > 0
        assert "ZeroDivisionError" in caplog.text
        monkeypatch.setattr(keeper, "store", store)
        eventually(lambda: not first.exists())
    assert command("audit", "verify").startswith("No faults in 1 epoch, 4 segments")


@pytest.mark.parametrize("db_url", ["sqlite"], indirect=True)
@pytest.mark.parametrize("obstacle", ["a later format", "a damaged epoch", "an unreadable file"])
def test_an_epoch_that_cannot_be_stored_does_not_hold_up_the_next(
    spool, db_url, premigrated, sql, obstacle
):
    earlier = recording.RecordedWorld(spool, node="earlier")
    if obstacle == "a later format":
        earlier.spool.spool_writer._header.format = 99
    earlier.ship(db_url, seal=False)
    if obstacle == "a damaged epoch":
        sql("UPDATE epochs SET last_at = 'noon'")
    earlier.write("seal")
    [waiting] = spool.glob("*.closed")
    waiting = waiting.rename(spool / "0.closed")
    if obstacle == "an unreadable file":
        waiting.unlink()
        waiting.mkdir()
    recording.eviction(spool).write("seal")
    with auditing.scheduler(db_url) as scheduler:
        Shipper(spool, scheduler.address).close()
    assert list(spool.glob("*.closed")) == [waiting]
    assert sql("SELECT count(*) FROM requests") == [(3,)]
