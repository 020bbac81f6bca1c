"""A request that several nodes had is one request, in whatever order their segments come."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from kvplane.contract.record.segment import Segment
from kvplane.controlplane.audit.store.commit import store
from kvplane.controlplane.audit.store.pruning import prune
from kvplane.controlplane.audit.store.retention import Retention
from support import travels
from support.recording import MS, RecordedWorld


@pytest.fixture(scope="module")
def payloads(tmp_path_factory):
    return travels.of_nodes(tmp_path_factory.mktemp("spools"))


@pytest.fixture
def stored(database, payloads):
    for payload in payloads:
        store(database, payload)


@pytest.mark.parametrize("order", ["forwards", "backwards", "at once"])
def test_a_request_has_the_row_of_its_last_attempt(order, payloads, database, sql, command):
    given = {
        "forwards": payloads,
        "backwards": payloads[::-1],
        "at once": random.Random(0).sample(payloads, len(payloads)),
    }[order]
    with ThreadPoolExecutor(4 if order == "at once" else 1) as threads:
        assert all(threads.map(lambda payload: store(database, payload), given))
    cells = "id, attempt, node, outcome, prompt_tokens, output_tokens, earlier_tokens"
    assert sql(f"SELECT {cells} FROM requests ORDER BY id") == [
        ("far", 2, "b", "length", 5, 12, 7),
        ("near", 0, "b", "length", 1, 1, None),
    ]
    assert sql(f"SELECT {cells} FROM earlier_attempts ORDER BY attempt") == [
        ("far", 0, "a", "unfinished", 5, None, None),
        ("far", 1, "b", "moved", 5, 7, 3),
    ]
    [findings] = command("audit", "verify", "--json")
    assert (findings["checked"]["requests"], findings["checked"]["earlier_attempts"]) == (2, 2)


def test_only_segments_with_later_attempts_need_a_newer_scheduler(payloads):
    segments = [*map(Segment.from_payload, payloads)]
    assert {each.header.format for each in segments if each.header.node == "a"} == {2}
    assert {
        each.header.format for each in segments if each.header.node == "b" and each.entries
    } == {4}


def test_its_story_spans_its_nodes(stored, command):
    [story] = command("explain", "far", "--json")
    assert [(e["attempt"], e["node"]) for e in story["events"]] == [(0, "a"), (1, "b"), (2, "b")]
    assert [each["node"] for each in story["earlier_attempts"]] == ["a", "b"]
    assert story["ttft_s"] == 0.00225
    assert story["split"][0]["part"] == "earlier_attempts"
    assert "came to b after 7 tokens elsewhere" in command("explain", "far")


@pytest.mark.parametrize(
    ("earlier_tokens", "answer"),
    [
        (0, "lost 8 ms on earlier nodes and between them"),
        (35, "after 35 tokens elsewhere, which took 8 ms; lost 11 ms computing its KV again"),
    ],
)
def test_the_answer_says_what_a_change_of_node_cost(
    earlier_tokens, answer, spool, db_url, premigrated, command
):
    """Its grammar is compiled on the new node, after it has come."""
    world = RecordedWorld(spool, kv_blocks=30, max_num_batched_tokens=64)
    world.submit(
        travels.PROMPT,
        earlier_tokens + 2,
        id="far",
        attempt=1,
        output=bytes(4 * earlier_tokens),
        arrived_ns=world.now - 9 * MS,
        resumed_ns=world.now - MS,
        prepared_ns={"grammar": MS},
    )
    world.drain()
    world.ship(db_url)
    assert answer in command("explain", "far", "--json")[0]["answer"]


def test_an_earlier_attempt_is_blamed_for_what_it_held(stored, command):
    [story] = command("explain", "near", "--json")
    assert [each["id"] for each in story["waits"][0]["requests"]] == ["far"]


def test_totals_count_it_once_and_its_slots_everywhere(stored, command):
    totals = {each["node"]: each for each in command("requests", "--group-by", "node", "--json")}
    counts = ("requests", "prompt_tokens", "output_tokens")
    assert [[totals[node][name] for name in counts] for node in "ab"] == [[0, 0, 0], [2, 6, 13]]
    assert totals["a"]["slot_s"] > 0


def test_an_export_has_it_once(stored, command):
    for flags, events in (((), 3), (("--node", "a"), 1)):
        lines = [*map(json.loads, command("audit", "export", *flags).splitlines())]
        own = [line["type"] for line in lines if "far" in (line.get("id"), line.get("request_id"))]
        assert (own.count("request"), own.count("event")) == (not flags, events)


def test_a_replay_retraces_every_attempt_and_counts_it_once(stored, command):
    [replayed] = command("replay", "--json")
    assert [epoch["retraced"] for epoch in replayed["epochs"]] == [True, True]
    assert replayed["after"] == replayed["before"]
    assert (replayed["after"]["requests"], replayed["after"]["output_tokens"]) == (2, 13)
    [changed] = command("replay", "--max-num-seqs", 2, "--json")
    assert (changed["after"]["completed"], changed["after"]["output_tokens"]) == (2, 13)


@pytest.mark.parametrize(
    ("statements", "fault"),
    [
        (["DELETE FROM earlier_attempts WHERE attempt = 1"], "request far is missing"),
        (["UPDATE earlier_attempts SET tenant = 'x'"], "tenant is 'x'"),
        (
            [
                "INSERT INTO earlier_attempts SELECT * FROM requests WHERE id = 'near'",
                "DELETE FROM requests WHERE id = 'near'",
            ],
            "attempt 0 of request near has no later attempt",
        ),
    ],
)
def test_verify_covers_earlier_attempts(statements, fault, stored, sql, command):
    for statement in statements:
        sql(statement)
    assert fault in command("audit", "verify", status=1)


def test_its_rows_outlive_their_segments_and_then_go(stored, database, sql, command):
    now = timedelta(0)
    prune(database, Retention(now, timedelta(days=1)))
    assert command("audit", "verify", "--json")[0]["checked"]["kept_rows"] == 9
    for _ in range(2):  # a request waits for its earlier attempts
        prune(database, Retention(now, now))
        command("audit", "verify")
    for table in ("requests", "earlier_attempts", "events"):
        assert sql(f"SELECT * FROM {table}") == []
