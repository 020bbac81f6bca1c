"""A router's links end when they are told to."""

import asyncio
import time

import uvloop

from kvplane.common.access import Access
from kvplane.dataplane.router.discovery import Endpoint
from kvplane.dataplane.router.links import Links
from support.processes import free_port


def test_a_link_that_is_cancelled_while_it_fails_to_connect_ends():
    endpoint = Endpoint(f"127.0.0.1:{free_port()}", "127.0.0.1")

    async def listings():
        yield {endpoint}

    async def ends_if_cancelled_after(turns):
        keeping = asyncio.create_task(Links(Access(), 100, listener=None).keep(listings()))
        for _ in range(turns):
            time.sleep(0.001)  # gRPC's own threads go on meanwhile
            await asyncio.sleep(0)
        keeping.cancel()
        done, _ = await asyncio.wait([keeping], timeout=60)
        return bool(done)

    async def at_every_turn():
        for turns in [*range(3, 9)] * 10:
            assert await ends_if_cancelled_after(turns)

    uvloop.run(at_every_turn())
