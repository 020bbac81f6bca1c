import os
import time
from contextlib import closing

import numpy as np
import pytest
import sqlalchemy as sa

from kvplane.contract.record.segment import Segment
from kvplane.contract.settings import PolicySettings
from kvplane.controlplane.audit.store import tables
from kvplane.controlplane.audit.store.database import Database
from kvplane.controlplane.policy import decide
from kvplane.controlplane.service import SchedulerServer
from kvplane.dataplane.audit import spool
from kvplane.dataplane.audit.shipper import Shipper
from kvplane.dataplane.models.weights.revision import fingerprint
from support import recording
from support.processes import eventually, free_port


@pytest.fixture(autouse=True)
def _no_segment_closes_by_age(monkeypatch):
    monkeypatch.setattr(spool, "SEGMENT_NS", 10**15)


@pytest.fixture
def turns():
    return recording.eventful_world().turns


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "spool"


@pytest.fixture
def ship(tmp_path, folder):
    """Ships the spool to a real scheduler, and returns all the segments that it then has."""
    with closing(Database(f"sqlite:///{tmp_path}/audit.db", create=True)) as database:
        database.upgrade()
        server = SchedulerServer("127.0.0.1", 0, PolicySettings(), database)

        def shipped():
            Shipper(folder, server.address).close()
            query = sa.select(tables.segments.c.payload).order_by(tables.segments.c.sequence)
            with database.transaction() as connection:
                return [*map(Segment.from_payload, connection.scalars(query))]

        yield shipped
        server.stop()


def test_segments_chain_and_every_recorded_decision_replays(folder, turns, ship):
    recording.record(folder, turns)
    segments = ship()
    assert list(folder.iterdir()) == []
    assert [s.header.previous_hash for s in segments] == [b"", *(s.hash for s in segments[:-1])]
    assert [e.step.number for s in segments for e in s.entries] == [t.step.number for t in turns]
    recorded = [decided for segment in segments for _, decided in segment.turns() if decided]
    made = [turn.decision for turn in turns if turn.decision]
    assert 3 < len(made) < len(turns), "some steps ran under a lease"
    for (snapshot, plan), original in zip(recorded, made, strict=True):
        assert np.array_equal(snapshot.requests, original.snapshot.requests)
        assert np.array_equal(plan.rows, original.plan.rows)
        assert np.array_equal(decide(snapshot, plan.policy).rows, plan.rows)


def test_nothing_is_deleted_while_no_scheduler_answers(folder, turns, ship):
    count = len(recording.record(folder, turns))
    Shipper(folder, f"127.0.0.1:{free_port()}").close()
    assert len(ship()) == count


def test_a_segment_is_left_to_its_writer_until_that_dies(folder, turns, ship):
    writer = recording.writer(folder)
    writer.append(turns[0])
    assert ship() == []
    del writer  # as in a crash, the file is closed and keeps its name
    assert [len(segment.entries) for segment in ship()] == [1]


@pytest.mark.parametrize("damage", [lambda data: data[:-5], lambda data: data[:-5] + bytes(50)])
def test_what_precedes_a_torn_tail_is_shipped_and_the_file_is_kept(folder, turns, ship, damage):
    recording.record(folder, turns[:3])
    [path] = spool.segments(folder)
    path.write_bytes(damage(path.read_bytes()))
    assert [len(segment.entries) for segment in ship()] == [2]
    assert [path.suffix for path in folder.iterdir()] == [".damaged"]


def test_a_full_spool_is_recorded_as_a_gap(folder, turns, ship):
    writer = recording.writer(folder, max_bytes=100)
    assert writer.append(turns[0])
    writer.close_segment()
    assert [writer.append(turn) for turn in turns[1:4]] == [False] * 3
    writer.close_segment()
    ship()
    writer.close_segment()
    first, second = ship()
    assert second.header.previous_hash == first.hash
    assert [entry.lost_before for entry in second.entries] == [3]


def test_a_full_spool_says_so_until_it_is_shipped_and_is_sealed_all_the_same(folder, turns, ship):
    writer = recording.writer(folder, max_bytes=1)
    assert writer.can_record()
    writer.close_segment()
    assert not writer.can_record()
    ship()
    assert writer.can_record()
    writer.close_segment()
    assert not writer.append(turns[0])
    writer.seal()
    [last] = ship()[-1].entries
    assert (last.seal, last.lost_before) == (True, 1)


def test_the_shipper_tells_what_waits(folder, turns):
    recording.record(folder, turns)
    paths = spool.segments(folder)
    os.utime(paths[0], (0, time.time() - 100))
    with closing(Shipper(folder, f"127.0.0.1:{free_port()}")) as shipper:
        eventually(lambda: shipper.lag.seconds >= 100)
        assert shipper.lag.bytes == sum(path.stat().st_size for path in paths)


def test_a_turn_that_cannot_be_encoded_is_a_gap_and_no_more(folder, turns, ship):
    writer = recording.writer(folder)
    turns[1].step = turns[1].step._replace(number=2**70)
    turns[2].step = turns[2].step._replace(swap_ns=None)  # this fails in the stopwatch too
    written = [writer.append(turn) for turn in turns]
    assert written == [True, False, False] + [True] * (len(turns) - 3)
    writer.seal()
    entries = [entry for each in ship() for entry in each.entries]
    assert sum(entry.lost_before for entry in entries) == 2
    assert {"background", "urgent"} <= {end.id for entry in entries for end in entry.ends}


def test_a_folders_revision_follows_its_weights_and_not_its_place(tmp_path):
    revisions = []
    for name, weights in (("a", b"1"), ("copy", b"1"), ("tuned", b"2")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_bytes(bytes(900_000) + weights * 20_000)
        revisions.append(fingerprint(tmp_path / name))
    assert revisions[0] == revisions[1] != revisions[2]
