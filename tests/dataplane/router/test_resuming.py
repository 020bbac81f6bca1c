"""Streams outlive their node, and a request that kills nodes does not outlive many."""

from contextlib import closing

import pytest

from kvplane.dataplane.protocol.messages import Abort
from kvplane.dataplane.protocol.submission import Outcome
from support.linked import in_a_fleet, request, until
from support.proxy import Proxy


async def advance(router, node, submission, to):
    for _ in range(to - len(node.engine.live[submission.id][1])):
        node.engine.step()
    await until(lambda: len(router.tokens[submission.id]) == to)


async def kill(node):
    await node.kill()
    node.engine.live.clear()


async def lose_engine(node):
    node.engine.hang_up()


async def freeze_engine(node):
    node.engine.frozen = True


@pytest.mark.parametrize("mishap", [kill, lose_engine, freeze_engine])
@in_a_fleet
async def test_each_choice_goes_on_from_its_last_token(fleet, mishap):
    router = await fleet.of(2)
    choices = router.submit(n=3)
    first = await fleet.holder(choices[0])
    await advance(router, first, choices[0], to=2)
    await mishap(first)
    second = await fleet.holder(choices[2], but=[first])
    await fleet.finish(router, choices)
    assert [(each.attempt, each.output_tokens) for each in second.engine.seen] == [(1, 2)] * 3
    assert second.metric("vllm:time_to_first_token_seconds_count") == 0


@in_a_fleet
async def test_a_node_that_is_cut_off_comes_back_without_its_requests(fleet):
    node = await fleet.node()
    with closing(Proxy(int(node.address.rpartition(":")[2]))) as proxy:
        router = await fleet.router([proxy.address], node_timeout_s=1, max_resumes=99).with_nodes(1)
        await fleet.holder(asked := router.submit())
        node.engine.step()
        await until(lambda: router.tokens[asked.id])
        proxy.cut()
        node.engine.step()  # nobody hears of this token
        await router.with_nodes(0)
        proxy.mend()
        await until(lambda: node.engine.seen[-1].attempt)
        await fleet.finish(router, [asked])


@in_a_fleet
async def test_a_node_is_heard_from_during_a_long_step(fleet):
    router = await fleet.of(1)
    node = await fleet.holder(asked := router.submit())
    await until(lambda: asked.id in router.accepted)
    last = router.report
    await until(lambda: router.report is not last)
    await fleet.finish(router, [asked])
    assert len(node.engine.seen) == 1


@in_a_fleet
async def test_a_stream_waits_for_a_new_node(fleet):
    router = await fleet.of(1)
    node = await fleet.holder(asked := router.submit())
    await advance(router, node, asked, to=3)
    await kill(node)
    await router.with_nodes(0)
    router.addresses.append((await fleet.node()).address)
    await fleet.finish(router, [asked])


@in_a_fleet
async def test_a_request_that_its_client_has_left_is_not_resumed(fleet):
    router = await fleet.of(2)
    node = await fleet.holder(asked := router.submit())
    router.router.send(Abort(asked.id))
    await lose_engine(node)
    await router.end_of(asked)
    assert sum(len(each.engine.seen) for each in fleet.nodes) == 1


@in_a_fleet
async def test_resumes_are_bounded(fleet):
    router = await fleet.of(4, max_resumes=2)
    asked = router.submit()
    for tokens in (1, 2, 3):
        node = await fleet.holder(asked)
        await advance(router, node, asked, to=tokens)
        await kill(node)
    end = await router.end_of(asked)
    assert end.outcome is Outcome.INTERRUPTED
    assert "--max-resumes is 2" in end.detail


@pytest.mark.parametrize(("nodes", "lost"), [(5, 3), (3, 2)])
@in_a_fleet
async def test_a_request_that_kills_nodes_spares_its_neighbours_and_the_last_node(
    fleet, nodes, lost
):
    router = await fleet.of(nodes)
    neighbours = [router.submit(request()) for _ in range(3 * nodes)]
    await until(lambda: len(router.accepted) == len(neighbours))
    for node in fleet.nodes:
        node.engine.step()
    await until(lambda: all(router.tokens[each.id] for each in neighbours))
    killer = router.submit()

    def victim():
        """The killer may have to wait until a token has cleared a neighbour of suspicion."""
        if holders := [node for node in fleet.nodes if killer.id in node.engine.live]:
            return holders[0]
        for node in fleet.nodes:
            if any(each.attempt > 1 for each, _ in node.engine.live.values()):
                node.engine.step()
        return None

    for _ in range(lost):
        await lose_engine(await until(victim))
    await fleet.finish(router, neighbours)
    assert sum(each.id == killer.id for n in fleet.nodes for each in n.engine.seen) == lost
    if lost == 3:
        assert (await router.end_of(killer)).outcome is Outcome.ERROR
    else:  # it waits for a node that the fleet can spare
        assert killer.id not in router.ends
