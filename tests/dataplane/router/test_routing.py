"""Which nodes a router uses, and what its front end hears of them."""

import asyncio
import socket

import pytest
from msgspec.structs import replace

from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.dataplane.protocol.messages import Abort, TurnAway
from kvplane.dataplane.protocol.submission import Outcome, Rejection
from kvplane.dataplane.router import discovery
from kvplane.dataplane.router.discovery import Discovery, Endpoint
from support.linked import IDENTITY, in_a_fleet, request, until


@in_a_fleet
async def test_two_routers_share_nodes_and_hear_only_of_their_own_requests(fleet):
    first = await fleet.of(2)
    second = await fleet.router().with_nodes(2)
    mine = [first.submit() for _ in range(4)] + first.submit(n=3)
    theirs = second.submit()
    holder = await fleet.holder(theirs)
    for node in first.router.members.nodes.values():
        node.outbox.send(Abort(theirs.id))
    await fleet.finish(first, mine)
    await fleet.finish(second, [theirs])
    assert first.tokens.keys() == {each.id for each in mine}
    assert holder.metric("vllm:generation_tokens_total") >= 6
    assert sum(node.metric("vllm:generation_tokens_total") for node in fleet.nodes) == 8 * 6
    assert [node.client.in_flight for node in fleet.nodes] == [0, 0]


@in_a_fleet
async def test_the_front_end_sees_one_big_node(fleet):
    await fleet.node(max_model_len=500)
    small = await fleet.node(max_model_len=200, kv_blocks=30)
    router = fleet.router()
    await until(lambda: router.ready and router.ready.kv_blocks == 1030)
    assert (router.ready.max_model_len, router.ready.max_num_seqs) == (200, 128)
    for _ in range(3):
        router.submit()
    await until(lambda: router.report.running == 3)
    await small.kill()
    await until(lambda: router.ready.max_model_len == 500)


@in_a_fleet
async def test_a_request_is_not_resumed_on_a_node_whose_context_is_too_short(fleet):
    first = await fleet.node(max_model_len=500)
    router = fleet.router()
    await until(lambda: router.ready)
    long = router.submit(request(max_tokens=400))
    await fleet.holder(long)
    short = await fleet.node(max_model_len=200)
    router.addresses.append(short.address)
    await until(lambda: router.ready.max_model_len == 200)
    await first.kill()
    await until(lambda: len(router.router.members.nodes) == 1)
    assert await fleet.holder(router.submit(request(max_tokens=100))) is short
    roomy = await fleet.node(max_model_len=500)
    router.addresses.append(roomy.address)
    await until(lambda: long.id in roomy.engine.live)
    assert long.id not in [each.id for each in short.engine.seen]


@in_a_fleet
async def test_an_abort_ends_a_request_at_its_node_or_before_it(fleet):
    router = await fleet.of(1)
    early, late = router.submit(), router.submit()
    router.router.send(Abort(early.id))
    holder = await fleet.holder(late)
    router.router.send(Abort(late.id, Outcome.EXPIRED))
    assert (await router.end_of(early)).outcome is Outcome.ABORTED
    assert (await router.end_of(late)).outcome is Outcome.EXPIRED
    assert [each.id for each in holder.engine.seen] == [late.id]
    assert not holder.engine.live


@in_a_fleet
async def test_a_request_that_the_front_end_turns_away_ends_in_its_class(fleet):
    router = await fleet.of(1)
    refused = request(service_tier="flex")
    router.router.send(TurnAway(refused, Outcome.REFUSED, "Too long."))
    end = await router.end_of(refused)
    assert (end.outcome, end.priority) == (Outcome.REFUSED, router.ready.classes[-1].priority)


@in_a_fleet
async def test_a_request_is_shed_only_if_the_other_nodes_shed_it_too(fleet):
    router = await fleet.of(2)
    fleet.nodes[0].engine.sheds = True
    await fleet.finish(router, [router.submit() for _ in range(4)] + router.submit(n=2))
    fleet.nodes[1].engine.sheds = True
    end = await router.end_of(shed := router.submit())
    assert (end.outcome, end.rejection) == (Outcome.SHED, Rejection.QUEUED_REQUESTS)
    attempts = [s.attempt for node in fleet.nodes for s in node.engine.seen if s.id == shed.id]
    assert sorted(attempts) == [0, 1]


@in_a_fleet
async def test_a_draining_node_gets_no_new_request(fleet):
    router = await fleet.of(2)
    draining, other = fleet.nodes
    await draining.client.drain(timeout_s=0)
    await fleet.finish(router, [router.submit() for _ in range(4)])  # before the router knows
    assert not draining.engine.seen
    await router.with_nodes(1)
    await other.client.drain(timeout_s=0)
    assert await until(lambda: router.router.trouble) == "No node can be used."


@pytest.mark.parametrize(
    ("identity", "revision", "reason"),
    [
        (replace(IDENTITY, config="other"), "local-1", "its config.json is not this router's"),
        (replace(IDENTITY, vocabulary="other"), "local-1", "vocabulary is not this router's"),
        (IDENTITY, "local-2", "its weights have revision local-2, and this router's model local-1"),
        (IDENTITY, "local-1+int4", "its revision is local-1+int4, and the other nodes' local-1"),
    ],
)
@in_a_fleet
async def test_a_node_that_would_give_other_tokens_is_left_out(
    fleet, caplog, identity, revision, reason
):
    router = await fleet.of(1)
    router.addresses.append((await fleet.node(identity=identity, revision=revision)).address)
    await until(lambda: reason in caplog.text)
    assert len(router.router.members.nodes) == 1


@in_a_fleet
async def test_a_node_at_two_addresses_counts_once(fleet, caplog):
    node = await fleet.node()
    router = fleet.router([node.address, node.address.replace("127.0.0.1", "localhost")])
    await until(lambda: "it is n0, which is in use at" in caplog.text)
    await fleet.finish(router, [router.submit()])


@in_a_fleet
async def test_a_node_that_is_no_longer_listed_finishes_its_requests(fleet):
    router = await fleet.of(2)
    holder = await fleet.holder(begun := router.submit())
    router.addresses.remove(holder.address)
    await router.with_nodes(1)
    await fleet.finish(router, [begun, router.submit(), router.submit()])
    assert [each.id for each in holder.engine.seen] == [begun.id]
    await until(lambda: len(router.router.members.nodes) == 1)


@in_a_fleet
async def test_the_wait_for_a_node_is_bounded(fleet):
    router = await fleet.of(1, node_wait_s=0.3, queue=QueueBounds(max_num_queued_reqs=2))
    await fleet.nodes[0].kill()
    await router.with_nodes(0)
    asked = request(), request(deadline_ns=1), request(), request()
    ends = [await router.end_of(each) for each in list(map(router.submit, asked))]
    outcomes = Outcome.INTERRUPTED, Outcome.EXPIRED, Outcome.INTERRUPTED, Outcome.SHED
    assert tuple(end.outcome for end in ends) == outcomes
    assert "No node has taken the request in 0.3 s" in ends[0].detail


def test_a_name_stands_for_its_present_addresses_and_outlives_a_fault_of_dns(monkeypatch):
    answers = [["127.0.0.2", "127.0.0.3"], None, ["127.0.0.3", "::1"]]

    def getaddrinfo(host, *_, **__):
        if (addresses := answers.pop(0)) is None:
            raise socket.gaierror
        return [(0, 0, 0, "", (address, 0)) for address in addresses]

    async def listings():
        watch = Discovery("nodes:7").watch()
        return [await anext(watch) for _ in range(4)][1:]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(discovery, "_LOOK_UP_S", 0)
    first = {Endpoint("127.0.0.2:7", "nodes"), Endpoint("127.0.0.3:7", "nodes")}
    last = {Endpoint("127.0.0.3:7", "nodes"), Endpoint("[::1]:7", "nodes")}
    assert asyncio.run(listings()) == [first, first, last]
