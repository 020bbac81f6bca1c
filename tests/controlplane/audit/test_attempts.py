"""A request that several nodes had is one request, in whatever order their segments come."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from msgspec.structs import replace

from kvplane.contract.record.segment import Segment
from kvplane.controlplane.audit.store.commit import store
from kvplane.controlplane.audit.store.pruning import prune
from kvplane.controlplane.audit.store.retention import Retention
from kvplane.dataplane.protocol.submission import Outcome
from support import recording
from support.recording import RecordedWorld

PROMPT = [1, 2, 3, 1, 2]


def go_on(world, request, attempt, with_kv=False):
    """As a router does. The worlds' clocks agree."""
    output = request.tokens[request.prompt_tokens :]
    world.now = max(world.now, request.first_token_ns) + 20 * recording.MS
    if with_kv:
        submission = replace(request.submission, output=output.tobytes())
        world.live.pretend_kv_came(submission, len(request.tokens) - 1)
    return world.submit(
        PROMPT,
        12,
        id="far",
        attempt=attempt,
        output=output.tobytes(),
        arrived_ns=request.submission.arrived_ns,
        first_token_ns=request.submission.first_token_ns or request.first_token_ns,
        resumed_ns=world.now,
    )


@pytest.fixture(scope="module")
def payloads(tmp_path_factory):
    """`far` loses node a after 3 tokens, and is twice on b, where `near` waits for its slot."""
    folder = tmp_path_factory.mktemp("spools")
    a, b = (
        RecordedWorld(folder / name, node=name, kv_blocks=12, max_num_seqs=1, turns_per_segment=2)
        for name in "ab"
    )
    first = a.submit(PROMPT, 12, id="far")
    for _ in range(3):
        a.step()
    a.write("close_segment")
    second = go_on(b, first, 1)
    b.step()
    b.submit([3], 1, id="near")
    for _ in range(3):
        b.step()
    b.live.abort("far", Outcome.MOVED)
    b.drain()
    assert go_on(b, second, 2, with_kv=True).brought_tokens
    b.drain()
    b.write("seal")
    return recording.payloads(a.folder) + recording.payloads(b.folder)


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
