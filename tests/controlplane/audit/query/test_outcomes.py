"""Requests whose node died. A step takes 1 ms and a quarter for each token."""

import json

import pytest

from support.recording import RecordedWorld


@pytest.fixture
def silent(spool, db_url, premigrated):
    """A node that was last heard of an hour ago, 2.5 ms into its request."""
    world = RecordedWorld(spool, age_s=3600, node="gpu:8000", seat="0000000a")
    world.submit([0], 9, id="orphan")
    world.step()
    world.step()
    return world.ship(db_url, seal=False)


def ids(command, *flags):
    return [row["id"] for row in command("requests", "--json", *flags)]


@pytest.mark.parametrize("place", [{"node": "gpu:8000"}, {"node": "other", "seat": "0000000a"}])
def test_a_request_is_lost_once_its_nodes_name_or_seat_is_taken(
    silent, tmp_path, db_url, command, place
):
    RecordedWorld(tmp_path / "successor", **place).ship(db_url, seal=False)
    [story] = command("explain", "orphan", "--json")
    [row] = command("requests", "--outcome", "lost", "--json")
    assert (story["outcome"], story["latency_s"]) == (row["outcome"], row["latency_s"])
    assert (row["latency_s"], row["ended_at"]) == (0.0025, story["ended_at"])
    assert story["answer"].startswith("was lost with its node")
    assert ids(command, "--outcome", "unfinished") == ids(command, "--since", "30m") == []
    assert ids(command, "--slower-than", "3ms") == []
    assert ids(command, "--slower-than", "2ms") == ["orphan"]
    assert command("requests", "--group-by", "outcome", "--json")[0]["outcome"] == "lost"
    assert "another has taken its place" in story["notes"][1]
    assert "orphan before: lost, 0 evictions." in command("replay", "--request", "orphan")
    lines = map(json.loads, command("audit", "export").splitlines())
    assert [line["outcome"] for line in lines if line["type"] == "request"] == ["lost"]
    command("audit", "verify")

    silent.drain()  # the rest of its spool comes after all
    silent.ship(db_url)
    assert ids(command, "--outcome", "length") == ["orphan"]


def test_a_request_without_an_end_in_a_sealed_epoch_is_lost(silent, db_url, command):
    silent.ship(db_url, seal=True)
    assert ids(command, "--outcome", "lost") == ["orphan"]


def test_a_short_silence_proves_nothing_and_does_not_count_as_latency(
    silent, tmp_path, db_url, command
):
    RecordedWorld(tmp_path / "neighbour", node="gpu:8001", age_s=600).ship(db_url)
    RecordedWorld(tmp_path / "earlier", node="gpu:8000", age_s=7200).ship(db_url)
    assert ids(command, "--outcome", "unfinished") == ["orphan"]
    assert ids(command, "--slower-than", "1s") == []
    told = command("explain", "orphan")
    assert told.startswith("orphan has taken 2.5 ms: its node fell silent; spent 2.5 ms running.")
    assert "the node has died, hangs, or cannot ship its audit" in told


def test_a_busy_node_outlives_the_start_of_a_namesake(spool, db_url, command):
    world = RecordedWorld(spool, age_s=-60)  # so that it is never quiet during the test
    world.submit([0], 9, id="running")
    world.step()
    world.ship(db_url, seal=False)
    RecordedWorld(spool, age_s=-61).ship(db_url, seal=False)
    assert ids(command, "--outcome", "unfinished") == ["running"]


def test_a_node_is_given_up_once_only_others_were_heard_for_an_hour(
    spool, tmp_path, db_url, command
):
    world = RecordedWorld(spool, age_s=7200, node="pod-a:8000")
    world.submit([0], 9, id="orphan")
    world.step()
    world.ship(db_url, seal=False)
    assert ids(command, "--outcome", "lost") == [], "the database may have been away"
    RecordedWorld(tmp_path / "successor", node="pod-b:8000").ship(db_url, seal=False)
    assert ids(command, "--outcome", "lost") == ["orphan"]
    assert "so it is taken to have died" in command("explain", "orphan")


def test_a_clock_that_is_ahead_makes_no_other_nodes_request_lost(spool, tmp_path, db_url, command):
    world = RecordedWorld(spool, node="gpu:8000")
    world.submit([0], 9, id="running")
    world.step()
    world.ship(db_url, seal=False)
    RecordedWorld(tmp_path / "ahead", node="gpu:8001", age_s=-(10**7)).ship(db_url)
    assert ids(command, "--outcome", "unfinished") == ["running"]
