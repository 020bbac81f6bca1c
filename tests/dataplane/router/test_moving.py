"""Moves, from the router's decision to the engines' blocks."""

import asyncio
import json
import random
from collections import Counter
from contextlib import closing
from itertools import count, cycle

import pytest

from kvplane.app.cli import main
from kvplane.contract.fleet import Role
from kvplane.controlplane.audit.store.commit import store
from kvplane.controlplane.audit.store.database import Database
from kvplane.dataplane.protocol.messages import Abort
from kvplane.dataplane.protocol.router_link import Fetch, LinkError
from kvplane.dataplane.protocol.submission import Outcome
from kvplane.dataplane.router import departures
from kvplane.dataplane.router.recorder import Recorder
from kvplane.dataplane.text.tokenizer import Tokenizer
from support import recording
from support.moving import WiredFleet, settle
from support.transfers import GROUPS
from support.world import Guesser, picture

PROMPT = [0, 1, 2, 2, 1, 0, 1, 1, 2, 0, 0, 2]


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer(tiny_model)


@pytest.fixture
def run(tokenizer, tmp_path, monkeypatch):
    """Runs a scene in a new fleet, in which no time passes."""
    monkeypatch.setattr(departures, "ROUND_S", 10**6)
    for span in ("DRAIN_COPY_NS", "REST_AFTER_STAYING_NS", "REST_AFTER_MOVING_NS"):
        monkeypatch.setattr(departures, span, 10**18)
    folders = (tmp_path / str(number) for number in count())

    async def in_a_fleet(scene, arguments, options):
        async with WiredFleet(tokenizer, next(folders), **options) as fleet:
            return await scene(fleet, *arguments)

    return lambda scene, *arguments, **options: asyncio.run(in_a_fleet(scene, arguments, options))


async def begun(fleet, prompt=PROMPT, max_tokens=12):
    request_id = fleet.submit(prompt, max_tokens)
    await fleet.step_until(lambda: fleet.tokens[request_id])
    return request_id


async def finish(fleet):
    await fleet.step_until(lambda: fleet.ends.keys() == fleet.submissions.keys())
    await fleet.step_until(lambda: all(each.is_empty for each in fleet.machines.values()), most=20)
    for request_id, end in fleet.ends.items():
        assert end.outcome is Outcome.LENGTH
        assert fleet.tokens[request_id] == fleet.expected(request_id)


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("length", [12, 400])
def test_a_move_pauses_a_stream_for_three_steps_at_most(run, length, async_scheduling):
    assert run(longest_pause, length, async_scheduling, piece_blocks=50) <= 3


async def longest_pause(fleet, length, async_scheduling):
    """In steps without a token. The target is busy, and would need many steps for the prompt."""
    options = {"kv_blocks": 2 * length + 200, "async_scheduling": async_scheduling}
    source = await fleet.add("a", max_num_batched_tokens=max(64, length), **options)
    moving = await begun(fleet, random.Random(0).choices(range(3), k=length), 20 + length // 25)
    target = await fleet.add("b", max_num_batched_tokens=12, **options)
    source.drain()
    await fleet.deliver_all()
    fleet.submit([1], 20 + length // 25)
    counts = []
    while moving not in fleet.ends:
        await fleet.step()
        counts.append(len(fleet.tokens[moving]))
    await finish(fleet)
    assert target.arrivals[moving].brought_tokens > length
    return max(Counter(counts).values()) - 1


def test_a_prefill_node_hands_over_and_the_client_sees_no_cache_hit_for_it(run):
    async def scene(fleet):
        prefill = await fleet.add("prefill", role=Role.PREFILL)
        decode = await fleet.add("decode", role=Role.DECODE)
        ids = [fleet.submit([index, *PROMPT], 12) for index in range(3)]
        await finish(fleet)
        for each in ids:
            assert prefill.arrivals[each].outcome is Outcome.MOVED
            assert decode.arrivals[each].brought_tokens > len(PROMPT)
            assert fleet.ends[each].cached_tokens == 0

    run(scene)


def test_a_stream_that_faces_eviction_goes_to_a_node_with_room(run):
    async def scene(fleet):
        crowded = await fleet.add("a", kv_blocks=58)  # ample for one, too few for two
        ids = [await begun(fleet, [index, *PROMPT * 3], 24) for index in range(2)]
        roomy = await fleet.add("b")
        while not roomy.arrivals:
            assert not fleet.ends
            await fleet.router.departures.make_a_round()
            await fleet.step()
        await finish(fleet)
        [moved] = roomy.arrivals.values()
        assert moved.brought_tokens
        assert [crowded.arrivals[each].preemptions for each in ids] == [0, 0]

    run(scene, piece_blocks=50)


def test_a_request_that_is_stuck_goes_to_a_node_with_a_slot(run):
    async def scene(fleet):
        await fleet.add("a", max_num_seqs=1)
        first = await begun(fleet, max_tokens=20)
        stuck = fleet.submit([1, 1, 1], 3)
        await fleet.step_until(lambda: stuck in fleet.machines["a"].arrivals)
        await fleet.add("b")
        while stuck not in fleet.ends:
            await fleet.router.departures.make_a_round()
            await fleet.step()
        assert first not in fleet.ends
        await finish(fleet)

    run(scene)


@pytest.mark.parametrize("obstacle", ["another layout", "no time left"])
def test_a_draining_node_is_left_without_kv_if_need_be(run, monkeypatch, obstacle):
    async def scene(fleet):
        source = await fleet.add("a")
        moving = await begun(fleet)
        target = await fleet.add("b", layout="other" if obstacle == "another layout" else "")
        source.drain()
        await fleet.deliver_all()
        if obstacle == "no time left":
            assert fleet.owner(moving) == "a"
            monkeypatch.setattr(departures, "DRAIN_COPY_NS", 0)
            await fleet.router.departures.make_a_round()
        assert fleet.owner(moving) == "b"
        await finish(fleet)
        assert target.arrivals[moving].brought_tokens == 0

    run(scene)


def test_the_last_node_finishes_its_requests_as_it_drains(run):
    async def scene(fleet):
        source = await fleet.add("a")
        await begun(fleet)
        source.drain()
        await fleet.deliver_all()
        await fleet.router.departures.make_a_round()
        await finish(fleet)

    run(scene)


def test_a_request_survives_a_move_to_a_node_that_has_just_begun_to_drain(run):
    async def scene(fleet):
        source = await fleet.add("a")
        moving = await begun(fleet)
        target = await fleet.add("b", layout="other")
        source.drain()
        drain = asyncio.create_task(target.client.drain(timeout_s=1000))
        await settle()
        while fleet.links["a"].up:
            fleet.links["a"].to_router()
        await settle()
        assert fleet.owner(moving) == "b"
        assert not drain.done(), "the target would have exited"
        await finish(fleet)
        assert drain.done()

    run(scene)


@pytest.mark.parametrize("router", ["answers", "dies"])
def test_an_idle_node_drains_as_soon_as_its_router_has_heard_or_gone(run, router):
    async def scene(fleet):
        node = await fleet.add("a")
        drain = asyncio.create_task(node.client.drain(timeout_s=1000))
        await settle()
        if router == "dies":
            fleet.kill_the_router()
        await fleet.deliver_all()
        assert drain.done()

    run(scene)


def test_a_node_fetches_only_from_an_ip_address_and_port(run):
    async def scene(fleet):
        await fleet.add("a")
        link = fleet.links["a"]
        link.down.send(Fetch(move=1, id="r0", ticket=b"", address="not an address", host="a"))
        with pytest.raises(LinkError, match="Fetch makes no sense"):
            link.to_node()

    run(scene)


BREAKS = {
    "the source is cut off": lambda fleet: fleet.cut("a"),
    "the target is cut off": lambda fleet: fleet.cut("b"),
    "the transfer breaks": lambda fleet: fleet.break_the_transfer(),
    "the target drains": lambda fleet: fleet.machines["b"].drain(),
    "the client leaves": lambda fleet: fleet.router.send(Abort("r0")),
    "the router dies": lambda fleet: fleet.kill_the_router(),
}


@pytest.mark.parametrize("fault", BREAKS)
def test_a_move_that_breaks_at_any_message_loses_no_token_and_no_block(run, fault):
    """Each run has its own order of messages and steps. The first unbroken one ends the test."""
    kinds = cycle(GROUPS.values())
    for message in count():
        print(f"seed and message {message}")
        if not run(broken_move, fault, message, next(kinds), piece_blocks=14):
            break
    assert message >= 8


async def broken_move(fleet, fault, at_message, groups):
    """Return whether the move lasted until that message."""
    rng = random.Random(at_message)
    options = {"async_scheduling": rng.random() < 0.5, **groups}
    drafts = "state_blocks" not in groups and rng.random() < 0.5
    options |= {"encoder_budget": 4, "encoder_cache": 4, "eager": drafts}
    for name, role in ("a", Role.PREFILL), ("b", Role.DECODE):
        await fleet.add(name, role=role, drafter=Guesser("0-10") if drafts else None, **options)
    images = [picture(1, 4), picture(7, 3, which=1)][: rng.randrange(3)]
    moving = fleet.submit(PROMPT * 2, 10 + 4 * drafts, images=tuple(images))
    while fleet.messages_of_moves < at_message and not fleet.move_is_over:
        await fleet.do_one_thing(rng)
    was_under_way = not fleet.move_is_over
    BREAKS[fault](fleet)
    for _ in range(8):
        await fleet.do_one_thing(rng)
    fleet.link_the_cut_again()
    await settle()
    if fault in ("the client leaves", "the router dies"):
        await fleet.step_until(lambda: all(m.is_empty for m in fleet.machines.values()), most=20)
        tokens = fleet.tokens[moving]
        assert tokens == fleet.expected(moving)[: len(tokens)]
    else:
        await finish(fleet)
    return was_under_way


def test_the_audit_of_moves_and_a_resume_verifies_and_replays_exactly(run, tmp_path, capsys):
    async def scene(fleet):
        await fleet.add("prefill", role=Role.PREFILL)
        decode = await fleet.add("decode", role=Role.DECODE)
        ids = [fleet.submit(PROMPT, 12) for _ in range(3)]
        await fleet.step_until(lambda: all(len(fleet.tokens[each]) > 6 for each in ids))
        assert decode.arrivals.keys() == set(ids)
        fleet.cut("decode")
        await fleet.step_until(lambda: len(fleet.ends) == len(ids))
        for machine in fleet.machines.values():
            machine.spool.close_segment()
        return [(each, 2, "length", 12, fleet.ends[each].cached_tokens) for each in ids]

    def command(*words):
        assert main.run([*words, "--db", url, "--json"]) == 0, capsys.readouterr()
        return json.loads(capsys.readouterr().out)

    spool = recording.writer(tmp_path / "0/router", node="router").spool_writer
    with closing(Recorder(spool)) as recorder:
        as_clients_saw = run(scene, recorder=recorder)
    url = f"sqlite:///{tmp_path}/audit.db"
    with closing(Database(url, create=True)) as database:
        database.upgrade()
        for folder in (tmp_path / "0").iterdir():
            for payload in recording.payloads(folder):
                store(database, payload)
        with database.transaction() as connection:
            query = "SELECT id, attempt, outcome, output_tokens, cached_tokens FROM requests"
            assert sorted(connection.exec_driver_sql(query)) == as_clients_saw
    assert command("audit", "verify")["checked"]["placements_replayed"] == 9
    placements = [e for e in command("explain", "r0")["events"] if "why" in e]
    assert [(each["verdict"], each["node"]) for each in placements] == [
        ("placed", "prefill"),
        ("moved", "decode"),
        ("resumed", "prefill"),
    ]
    replayed = command("replay")
    assert [epoch["retraced"] for epoch in replayed["epochs"]] == [True, True]
    assert replayed["after"] == replayed["before"]
