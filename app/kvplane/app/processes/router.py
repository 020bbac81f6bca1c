"""A router's process: the node's front end, with a fleet in place of an engine."""

import asyncio
import logging
import math
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace

import uvloop

from kvplane.app.processes.api_settings import api_settings_for, chat_template
from kvplane.app.processes.front_end import Signals, serve_until_stopped
from kvplane.app.processes.preparing import Prepared, router_name
from kvplane.app.settings.serving import RouterSettings
from kvplane.common.access import Access
from kvplane.common.tracing import from_environment
from kvplane.controlplane.placement import place
from kvplane.dataplane.audit.seat import take_seat
from kvplane.dataplane.audit.shipper import Shipper
from kvplane.dataplane.audit.spool import SpoolWriter
from kvplane.dataplane.frontend.auth.credentials import Authenticator
from kvplane.dataplane.frontend.engine_client import EngineClient, EngineLostError
from kvplane.dataplane.frontend.http.spec import Route
from kvplane.dataplane.frontend.identity import identity_of
from kvplane.dataplane.router.discovery import Listings
from kvplane.dataplane.router.links import Links
from kvplane.dataplane.router.listing import Listing
from kvplane.dataplane.router.recorder import Recorder
from kvplane.dataplane.router.router import Patience, Router
from kvplane.dataplane.scheduler_client.placements import Placements
from kvplane.dataplane.scheduler_client.replicas import Replicas
from kvplane.dataplane.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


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
    of_model = api_settings_for(api, prepared.model_folder, settings.images)
    failover = settings.failover
    patience = Patience(
        max_resumes=failover.max_resumes, node_wait_s=failover.node_wait, queue=settings.queue
    )
    identity = identity_of(prepared.model_folder, tokenizer, prepared.revision)
    with ExitStack() as stack:
        if tracing := from_environment("kvplane-router"):
            stack.callback(tracing.close)
        shipper = Shipper(prepared.spool, prepared.scheduler, prepared.access)
        stack.callback(shipper.close)
        recorder = stack.enter_context(_recording(settings, prepared))
        replicas = Replicas(prepared.scheduler, prepared.access)
        placements = Placements(place, replicas, settings.scheduler_timeout)
        stack.callback(placements.close)
        router = Router(identity, patience, placements.place, recorder)
        client = EngineClient(
            link=router,
            tokenizer=tokenizer,
            model_name=(api.served_model_name or [settings.model.name])[0],
            settings=replace(of_model, queue=settings.queue),
            stall_timeout_s=math.inf,
            tracing=tracing,
        )
        client.metrics.watch_audit(shipper)
        recorder.observers.append(client.metrics.count_placements())
        if client.traces:
            recorder.observers.append(client.traces.note_assigned)
        links = Links(to_nodes, failover.node_timeout, router)
        listing = Listing(router.members, links, client.model_name)
        client.metrics.registry.register(listing)
        routes = [Route("/nodes", listing.list_nodes)]
        fleet = _Fleet(client, router, links, nodes)
        await serve_until_stopped(settings, client, fleet, authenticator, signals, routes=routes)


@contextmanager
def _recording(settings: RouterSettings, prepared: Prepared) -> Iterator[Recorder]:
    host = socket.gethostname()
    with take_seat(prepared.spool, host) as seat:
        name = router_name(settings, host, seat)
        log.info("The audit knows this router as %s", name)
        spool = SpoolWriter(
            folder=prepared.spool,
            max_bytes=settings.spool.max_bytes,
            node=name,
            model=settings.model.name,
            revision=prepared.revision,
            seat=seat,
            host=host,
        )
        with closing(Recorder(spool)) as recorder:
            yield recorder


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
