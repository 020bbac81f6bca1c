from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from kvplane.controlplane.audit.store import pruning
from kvplane.controlplane.audit.store.commit import store
from kvplane.controlplane.audit.store.retention import Retention
from support import recording
from support.recording import RecordedWorld

HOUR_NS = 3600 * 10**9


@pytest.fixture
def three_hours(spool, db_url):
    """A request in each of three hours, and one that spans them."""
    world = RecordedWorld(spool, age_s=9000, turns_per_segment=1)
    world.submit([0], 7, id="long")
    for hour in range(3):
        world.submit([1], 2, id=f"hour {hour}")
        world.step()
        world.step()
        world.now += HOUR_NS if hour < 2 else 0
    world.drain()
    world.payloads = recording.payloads(spool)
    return world.ship(db_url)


def test_segments_go_first_and_requests_later(three_hours, command, sql, database, tmp_path):
    heads = tmp_path / "heads"
    heads.write_text(command("audit", "export", "--heads"))
    assert "5 segments, 0 requests" in command("audit", "prune", "--older-than", "1h")
    assert "5 rows of pruned segments" in command("audit", "verify", "--heads", heads)
    assert not store(database, three_hours.payloads[1]), "a resend must not bring it back"
    pruned = command("audit", "prune", "--older-than", "1h", "--requests-older-than", "2h")
    assert "0 segments, 1 request, 1 event" in pruned
    assert sql("SELECT id FROM requests ORDER BY id") == [("hour 1",), ("hour 2",), ("long",)]
    assert "step 1 " in command("explain", "long")
    command("audit", "verify")
    command("replay")
    command("audit", "prune", "--older-than", "0", "--requests-older-than", "0")
    assert [sql(f"SELECT * FROM {name}") for name in ("segments", "requests", "events")] == [[]] * 3
    command("audit", "verify", "--heads", heads)


@pytest.mark.parametrize(
    ("statement", "named"),
    [
        ("UPDATE requests SET tenant = 'x' WHERE id = 'hour 0'", "hour 0 does not match its"),
        ("UPDATE events SET tokens = 9 WHERE request_id = 'long'", "request long at step 1"),
        ("DELETE FROM requests WHERE id = 'hour 1'", "should have 5 rows"),
        ("DELETE FROM segments WHERE sequence = 5", "segment 5 of epoch"),
    ],
)
def test_tampering_still_shows_after_a_prune(three_hours, command, sql, statement, named):
    command("audit", "prune", "--older-than", "1h")
    assert sql(statement)
    assert named in command("audit", "verify", status=1)


def test_replicas_may_prune_at_once_in_batches(spool, db_url, database, command, sql, monkeypatch):
    recording.busy(spool, 1, "priority", asks_ahead=False).ship(db_url)
    [[requests]] = sql("SELECT count(*) FROM requests")
    monkeypatch.setattr(pruning, "_SEGMENTS_PER_BATCH", 1)
    monkeypatch.setattr(pruning, "_REQUESTS_PER_BATCH", 3)
    nothing = Retention(timedelta(0), timedelta(0))
    with ThreadPoolExecutor(3) as pool:
        removed = list(pool.map(lambda _: pruning.prune(database, nothing), range(3)))
    assert sum(each["requests"] for each in removed) == requests > 20
    assert sql("SELECT kept_rows, segments - pruned FROM epochs") == [(0, 0)]
    command("audit", "verify")


def test_a_mistaken_age_is_refused(database, command):
    assert "such as 500ms" in command("audit", "prune", "--older-than", "7", status=2)
    flags = "--older-than", "7d", "--requests-older-than", "1d"
    assert "as long as its segment" in command("audit", "prune", *flags, status=2)
