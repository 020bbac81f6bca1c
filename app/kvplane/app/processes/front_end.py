"""The life of a node's or a router's ports, from opening to the last response after SIGTERM."""

import asyncio
import logging
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Protocol

from kvplane.app.settings.serving import FrontEndSettings
from kvplane.common import garbage
from kvplane.common.words import counted, duration
from kvplane.dataplane.frontend.auth.credentials import Authenticator
from kvplane.dataplane.frontend.engine_client import EngineClient, EngineLostError
from kvplane.dataplane.frontend.http.spec import Route
from kvplane.dataplane.frontend.ports import open_ports
from kvplane.dataplane.frontend.routers.service import Hosting

log = logging.getLogger(__name__)

# The event loop and gRPC's poller both wait for the interpreter lock, at every event.
_SWITCH_INTERVAL_S = 0.0005


class Backing(Protocol):
    """What generates the tokens: an engine, or a fleet of them."""

    async def load(self) -> asyncio.Task[None]:
        """Wait until it can. Return a task that ends if it fails."""

    async def stop_engine(self) -> None:
        """End the requests that are left."""


class Signals:
    """SIGINT and SIGTERM, from now on. A child process heeds only its parent's hanging up."""

    def __init__(self, parent: Connection | None = None) -> None:
        self._received: asyncio.Queue[None] = asyncio.Queue()
        self._parent = parent
        loop = asyncio.get_running_loop()
        if parent:
            loop.add_reader(parent.fileno(), self._note_hang_up, parent.fileno())
            return
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self._received.put_nowait, None)

    def tell_parent(self, grpc_address: str) -> None:
        if self._parent:
            with suppress(ConnectionError):
                self._parent.send(grpc_address)

    async def allow(self, task: asyncio.Task[Any]) -> bool:
        """Wait for a task or a signal. Return whether the task ended first."""
        signalled = asyncio.create_task(self._received.get())
        await asyncio.wait([task, signalled], return_when=asyncio.FIRST_COMPLETED)
        signalled.cancel()
        return not signalled.done()

    def _note_hang_up(self, descriptor: int) -> None:
        asyncio.get_running_loop().remove_reader(descriptor)
        self._received.put_nowait(None)


async def serve_until_stopped(
    settings: FrontEndSettings,
    client: EngineClient,
    backing: Backing,
    authenticator: Authenticator,
    signals: Signals,
    hosting: Hosting | None = None,
    routes: Sequence[Route] = (),
) -> None:
    """With `hosting`, routers can use it. Raise EngineLostError if the backing fails."""
    ports = await open_ports(
        client,
        authenticator,
        host=settings.host,
        http_port=settings.port,
        grpc_port=settings.grpc_port,
        tls=settings.security.to_tls(),
        tls_on_grpc=settings.security.ssl_grpc,
        cors=settings.cors.to_cors(),
        hosting=hosting,
        routes=routes,
    )
    loading = asyncio.create_task(backing.load())
    try:
        if await signals.allow(loading):
            running = loading.result()
            garbage.keep_pauses_short()
            sys.setswitchinterval(_SWITCH_INTERVAL_S)
            name = client.model_name
            log.info("Serving %s at %s (gRPC: %s)", name, ports.http_url, ports.grpc_address)
            signals.tell_parent(ports.grpc_address)
            if await signals.allow(running):
                raise EngineLostError
            await _drain(client, settings.shutdown_timeout, signals)
    finally:
        loading.cancel()
        await backing.stop_engine()
        await ports.close()


async def _drain(client: EngineClient, timeout_s: float, signals: Signals) -> None:
    started_s = time.monotonic()
    log.info(
        "Finishing the requests in flight: %d, within %g s. A second signal ends them now",
        client.in_flight,
        timeout_s,
    )
    undisturbed = await signals.allow(asyncio.create_task(client.drain(timeout_s)))
    took = duration(time.monotonic() - started_s)
    if not client.in_flight:
        log.info("The drain finished after %s, with no request cut off", took)
        return
    ending = "reached --shutdown-timeout" if undisturbed else "was ended by a second signal"
    cut = counted(client.in_flight, "request")
    log.warning("The drain %s after %s, with %s cut off", ending, took, cut)
