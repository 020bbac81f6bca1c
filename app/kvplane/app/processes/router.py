"""A router's process: the node's front end, with a fleet in place of an engine."""

import asyncio
import math
from contextlib import closing, nullcontext, suppress
from dataclasses import replace

import uvloop

from kvplane.app.processes.api_settings import api_settings_for, chat_template
from kvplane.app.processes.front_end import Signals, serve_until_stopped
from kvplane.app.processes.preparing import Prepared
from kvplane.app.settings.serving import RouterSettings
from kvplane.common.access import Access
from kvplane.common.tracing import from_environment
from kvplane.controlplane.placement import place
from kvplane.dataplane.frontend.auth.credentials import Authenticator
from kvplane.dataplane.frontend.engine_client import EngineClient, EngineLostError
from kvplane.dataplane.frontend.identity import identity_of
from kvplane.dataplane.router.discovery import Listings
from kvplane.dataplane.router.links import Links
from kvplane.dataplane.router.router import Patience, Router
from kvplane.dataplane.text.tokenizer import Tokenizer


def serve(
    settings: RouterSettings,
    prepared: Prepared,
    authenticator: Authenticator,
    to_nodes: Access,
    nodes: Listings,
) -> None:
    uvloop.run(_serve(settings, prepared, authenticator, to_nodes, nodes))


async def _serve(
    settings: RouterSettings,
    prepared: Prepared,
    authenticator: Authenticator,
    to_nodes: Access,
    nodes: Listings,
) -> None:
    signals = Signals()
    api = settings.api
    tokenizer = Tokenizer(prepared.tokenizer_folder, chat_template(api))
    failover = settings.failover
    router = Router(
        identity_of(prepared.model_folder, tokenizer, prepared.revision),
        Patience(
            max_resumes=failover.max_resumes, node_wait_s=failover.node_wait, queue=settings.queue
        ),
        place,
    )
    links = Links(to_nodes, failover.node_timeout, router)
    tracing = from_environment("kvplane-router")
    client = EngineClient(
        link=router,
        tokenizer=tokenizer,
        model_name=(api.served_model_name or [settings.model.name])[0],
        settings=replace(api_settings_for(api, prepared.model_folder), queue=settings.queue),
        stall_timeout_s=math.inf,
        tracing=tracing,
    )
    with closing(tracing) if tracing else nullcontext():
        fleet = _Fleet(client, router, links, nodes)
        await serve_until_stopped(settings, client, fleet, authenticator, signals)


class _Fleet:
    def __init__(self, client: EngineClient, router: Router, links: Links, nodes: Listings) -> None:
        self._client = client
        self._router = router
        self._links = links
        self._nodes = nodes
        self._running: asyncio.Task[None] | None = None

    async def load(self) -> asyncio.Task[None]:
        """Wait for the first node."""
        await anext(self._nodes)  # here, so that local nodes' failure to start is the command's
        loaded = asyncio.Event()
        self._running = asyncio.create_task(self._run(loaded))
        self._running.add_done_callback(lambda _: loaded.set())
        await loaded.wait()
        return self._running

    async def stop_engine(self) -> None:
        if self._running:
            self._client.hang_up()
            await self._running

    async def _run(self, loaded: asyncio.Event) -> None:
        async with asyncio.TaskGroup() as tasks:
            jobs = self._router.run(), self._links.keep(self._nodes)
            helpers = [tasks.create_task(job) for job in jobs]
            with suppress(EngineLostError):  # it was stopped before any node came
                await self._client.load()
                loaded.set()
                await self._client.relay()
            for helper in helpers:
                helper.cancel()
