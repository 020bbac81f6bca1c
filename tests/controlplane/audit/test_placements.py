"""A router's record: told by `explain`, decided again by `verify`, exported and pruned."""

import json
import re
from array import array
from datetime import timedelta

import numpy as np
import pytest

from kvplane.contract.record.segment import Segment
from kvplane.controlplane.audit.store.commit import store
from kvplane.controlplane.audit.store.pruning import prune
from kvplane.controlplane.audit.store.retention import Retention
from kvplane.dataplane.protocol.submission import Outcome
from kvplane.dataplane.router.recorder import Recorder
from kvplane.tools.timeline.hops import hops
from support import auditing, recording, travels


@pytest.fixture(scope="module")
def of_nodes(tmp_path_factory):
    return travels.of_nodes(tmp_path_factory.mktemp("spools"))


@pytest.fixture
def stored(database, of_nodes, spool):
    for payload in (*travels.of_router(spool), *of_nodes):
        store(database, payload)


def test_explain_tells_each_placement_before_that_nodes_verdicts(stored, command):
    [story] = command("explain", "far", "--json")
    assert [(event["verdict"], event["node"]) for event in story["events"]] == [
        *(("placed", "a"), ("granted", "a")),
        *(("resumed", "b"), ("granted", "b")),
        *(("moved", "b"), ("granted", "b")),
    ]
    told = re.sub(r"[\d.]+ [mun]?s\b", "T", command("explain", "far"))
    assert (
        "on a: 3,072 of 3,300 tokens cached there; first token expected in T, against T on b"
        in told
    )
    assert "resumed on b: no other node could take it; next token expected in T (the router" in told
    assert "moved from c to b: its node drains; next token expected in T\n" in told
    [unwanted] = command("explain", "unwanted", "--json")
    assert (unwanted["outcome"], unwanted["node"], unwanted["latency_s"]) == ("shed", "router", 1)


def test_a_request_that_its_router_gives_up_does_not_stay_unfinished(
    database, of_nodes, spool, sql, command
):
    recorder = Recorder(recording.writer(spool, node="router").spool_writer)
    travels.end(recorder, "far", Outcome.INTERRUPTED, attempts=1, output=array("i", [1] * 3))
    recorder.close()
    for payload in (*of_nodes[:2], *recording.payloads(spool)):
        store(database, payload)
    assert sql("SELECT id, outcome, output_tokens FROM requests") == [("far", "interrupted", 3)]
    assert sql("SELECT node, outcome FROM earlier_attempts") == [("a", "unfinished")]
    assert "interrupted (No node)" in command("explain", "far")
    command("audit", "verify")


def test_placements_verify_export_and_outlive_their_segments(stored, database, sql, command):
    checked = command("audit", "verify", "--json")[0]["checked"]
    assert (checked["placements"], checked["placements_replayed"]) == (3, 3)
    lines = [*map(json.loads, command("audit", "export").splitlines())]
    assert sum(line["type"] == "placement" for line in lines) == 3
    first = next(line for line in lines if line["type"] == "place")
    assert first["snapshot"]["node_names"][first["placement"]["node"][0]] == "a"
    assert command("replay", "--json")[0]["after"]["requests"] == 2

    now = timedelta(0)
    assert prune(database, Retention(now, timedelta(days=1)))["segments"]
    command("audit", "verify")
    sql("UPDATE placements SET node = 'z' WHERE attempt = 1")
    assert "placement of attempt 1 of request far" in command("audit", "verify", status=1)
    assert prune(database, Retention(now, now))["placements"] == 3
    command("audit", "verify")


@pytest.mark.parametrize(
    ("column", "cell", "version", "told"),
    [
        ("first_token_ns", 7, None, "deciding again gives request 0 the first_token_ns"),
        ("first_token_ns", 7, 99, "3 placements: 0 replayed"),
        ("cached_tokens", 9999, 99, "more of request 0 cached than there is"),
    ],
)
def test_a_placement_that_the_rule_would_not_give_is_a_fault(
    column, cell, version, told, database, spool, command
):
    def change(segment):
        for entry in (each for each in segment.entries if each.HasField("placing")):
            placement = entry.placing.placement
            placement.choices.columns[column] = np.array([cell], "<i8").tobytes()
            placement.policy.version = version or placement.policy.version

    travels.of_router(spool)
    auditing.rewrite(spool, change)
    for payload in recording.payloads(spool):
        store(database, payload)
    assert told in command("audit", "verify", status=0 if "replayed" in told else 1)


def test_a_node_that_shipped_nothing_is_known_from_its_placement(
    database, of_nodes, spool, command
):
    of_b = [each for each in of_nodes if Segment.from_payload(each).header.node == "b"]
    for payload in (*travels.of_router(spool), *of_b):
        store(database, payload)
    told = command("explain", "far")
    assert "UTC on a, then b, then b" in told
    assert "Attempt 0, on a, has no end on record" in told
    with database.transaction() as connection:
        way = hops(connection, ["far"])["far"]
    assert [(hop.source, hop.verdict) for hop in way] == [("a", "resumed"), ("b", "moved")]
