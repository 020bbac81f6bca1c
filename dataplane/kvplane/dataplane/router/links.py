"""A router's links: one to each address of `--nodes`, made again whenever it breaks."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Callable
from typing import Any, Protocol

import grpc
from msgspec.structs import replace

from kvplane.common.access import Access, credentials_of, open_async_channel
from kvplane.dataplane.protocol.router_link import (
    LINK,
    PULSE_S,
    Hello,
    Inbox,
    LinkError,
    Outbox,
    Pulse,
    ToRouter,
    Welcome,
    to_router,
)
from kvplane.dataplane.router.discovery import Endpoint, Listings
from kvplane.dataplane.router.node import Node

log = logging.getLogger(__name__)

_FIRST_RETRY_S = 0.1
_LAST_RETRY_S = 1.0
_BEATS_PER_TIMEOUT = 4
# A router asks for about so many reports of load a second, from all of its nodes together.
_LOADS_PER_S = 1000
_FRESHEST_LOAD_S = 0.02

_CHANNEL_OPTIONS = (
    # Or a new channel would inherit a dead connection, or a back-off, from an old one.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
)


class Listener(Protocol):
    def join(self, node: Node) -> None:
        """Raise LinkError if the node cannot be used."""

    def hear(self, node: Node, message: ToRouter) -> None: ...

    def review(self, node: Node) -> None:
        """Whether it takes requests may have changed."""

    def lose(self, node: Node, why: str) -> None: ...


class Links:
    def __init__(
        self,
        access: Access,
        timeout_s: float,
        listener: Listener,
    ) -> None:
        """A node that is silent for `timeout_s` is lost."""
        self._access = access
        self._timeout_s = timeout_s
        self._beat_s = min(PULSE_S / 2, timeout_s / _BEATS_PER_TIMEOUT)
        self._listener = listener
        self._links: dict[Endpoint, _Link] = {}

    async def keep(self, listings: Listings) -> None:
        """Until this is cancelled, which ends every link."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch())
            async for listed in listings:
                for endpoint in listed - self._links.keys():
                    link = self._links[endpoint] = _Link(endpoint, self._access, self._listener)
                    link.task = tasks.create_task(link.keep(self._pulse))
                for endpoint, link in list(self._links.items()):
                    if not link.note_listing(endpoint in listed):
                        del self._links[endpoint]

    def faults(self) -> list[tuple[str, str]]:
        """Each address at which no node is in use, and why."""
        return [(at.address, link.fault) for at, link in self._links.items() if link.fault]

    def _pulse(self) -> Pulse:
        on_change_s = min(self._beat_s, len(self._links) / _LOADS_PER_S)
        return Pulse(on_change_s=max(_FRESHEST_LOAD_S, on_change_s), at_least_s=self._beat_s)

    async def _watch(self) -> None:
        """Silence is counted in pauses, so that this router's own freeze is not the nodes'."""
        pause_s = self._beat_s / 2
        while True:
            await asyncio.sleep(pause_s)
            pulse = self._pulse()
            for link in self._links.values():
                link.note_pause(pause_s, self._timeout_s, pulse)


class _Link:
    task: asyncio.Task[None]

    def __init__(self, endpoint: Endpoint, access: Access, listener: Listener) -> None:
        self.fault: str | None = "it has yet to answer"
        self._address = endpoint.address
        self._host = access.server_name or endpoint.host
        self._access = replace(access, server_name=self._host)
        self._listener = listener
        self._name = secrets.token_hex(16)
        self._node: Node | None = None
        self._patience: asyncio.Timeout | None = None  # of the call that is open
        self._silent_s = 0.0
        self._since_pulse_s = 0.0

    async def keep(self, pulse: Callable[[], Pulse]) -> None:
        logged = ""
        pause_s = _FIRST_RETRY_S
        while True:
            why = self.fault = await self._call(pulse())
            if self.task.cancelling():  # gRPC hides that behind the error of a call that has failed
                raise asyncio.CancelledError
            if node := self._node:
                self._node = None
                self._listener.lose(node, why)
                logged = ""
                pause_s = _FIRST_RETRY_S
            elif why != logged:
                log.warning("Not using the node at %s: %s", self._address, why)
                logged = why
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _LAST_RETRY_S)

    def note_listing(self, listed: bool) -> bool:
        """A node that DNS has dropped may finish its requests. Return whether the link goes on."""
        node = self._node
        if node and node.listed != listed:
            node.listed = listed
            self._listener.review(node)
        if listed or (node and node.flights):
            return True
        self.task.cancel()
        if node:
            self._node = None
            self._listener.lose(node, "--nodes no longer gives its address")
        return False

    def note_pause(self, pause_s: float, timeout_s: float, pulse: Pulse) -> None:
        self._silent_s += pause_s
        self._since_pulse_s += pause_s
        if self._patience and self._silent_s > timeout_s:
            self._patience.reschedule(0)
            self._patience = None
        elif self._node and self._since_pulse_s >= PULSE_S:
            self._since_pulse_s = 0.0
            self._node.outbox.send(pulse)

    async def _call(self, pulse: Pulse) -> str:
        """Serve one call to its end, and say why it ended."""
        outbox = Outbox()
        outbox.send(Hello(self._name))
        outbox.send(pulse)
        self._silent_s = 0.0
        async with open_async_channel(self._address, self._access, _CHANNEL_OPTIONS) as channel:
            method: grpc.aio.StreamStreamMultiCallable[Any, Any] = channel.stream_stream(LINK)
            call = method(outbox.pieces(), metadata=credentials_of(self._access))
            try:
                async with asyncio.timeout(None) as self._patience:
                    await self._listen(aiter(call), outbox)
            except TimeoutError:
                return "it has been silent for --node-timeout"
            except LinkError as error:
                return str(error)
            except grpc.aio.AioRpcError as error:
                if error.code() is grpc.StatusCode.UNIMPLEMENTED:
                    return "it is no node's gRPC port, or its release is too old for a router"
                return error.details() or error.code().name
            finally:
                self._patience = None
                outbox.close()
        return "it has stopped"

    async def _listen(self, pieces: AsyncIterator[bytes], outbox: Outbox) -> None:
        inbox = Inbox(to_router)
        async for piece in pieces:
            self._silent_s = 0.0
            for message in inbox.take(piece):
                if self._node:
                    self._listener.hear(self._node, message)
                elif isinstance(message, Welcome):
                    node = Node(
                        address=self._address, host=self._host, welcome=message, outbox=outbox
                    )
                    self._listener.join(node)
                    self._node = node
                    self.fault = None
