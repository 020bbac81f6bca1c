import weakref

import numpy as np
from msgspec.structs import replace

from kvplane.dataplane.images.processor import span_of
from kvplane.dataplane.protocol.images import Array
from kvplane.dataplane.protocol.submission import Outcome
from support.linked import in_a_fleet, request, until


def span(values=1000):
    return replace(span_of(2, {"pixel_values": Array.of(np.ones(values, np.float32))}), start=1)


@in_a_fleet
async def test_images_go_only_to_nodes_that_see_and_come_along_on_a_resume(fleet):
    blind = await fleet.node()
    for _ in range(2):
        await fleet.node(most_span_tokens=2)
    router = await fleet.router().with_nodes(3)
    await until(lambda: router.ready and router.ready.most_span_tokens == 2)
    large = span(values=2 << 20)  # twice what gRPC takes in a message
    submissions = [router.submit(request(images=(each,))) for each in (large, span(), span())]
    first = await fleet.holder(submissions[0])
    first.engine.step()
    await until(lambda: router.tokens[submissions[0].id])
    await first.kill()
    second = await fleet.holder(submissions[0], but=[first])
    assert second.engine.live[submissions[0].id][0].images == (large,)
    await fleet.finish(router, submissions)
    assert blind.engine.seen == []


@in_a_fleet
async def test_a_node_refuses_a_span_that_its_engine_could_not_read(fleet):
    node = await fleet.node(most_span_tokens=2)
    router = await fleet.router().with_nodes(1)
    pixels = span().inputs["pixel_values"]
    for broken in (
        replace(span(), digest=b""),
        replace(span(), grid=(3, 3)),
        replace(span(), inputs={"pixel_values": replace(pixels, shape=(2**40,))}),
        replace(span(), inputs={"pixel_values": replace(pixels, dtype="object")}),
    ):
        end = await router.end_of(router.submit(request(images=(broken,))))
        assert end.outcome is Outcome.REFUSED
    assert node.engine.seen == []


@in_a_fleet
async def test_an_idle_router_holds_no_image(fleet):
    await fleet.node(most_span_tokens=2)
    router = await fleet.router().with_nodes(1)
    submission = router.submit(request(images=(span(),)))
    pixels = weakref.ref(submission.images[0].inputs["pixel_values"])
    await fleet.finish(router, [submission])
    del submission
    await until(lambda: pixels() is None, timeout_s=60)
