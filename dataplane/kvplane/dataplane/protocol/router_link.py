"""What a router and a node tell each other, on one gRPC stream to the node's gRPC port.

The stream carries bytes, cut anywhere: msgpack messages, each after its length. So all that one
turn of an event loop has to say costs one gRPC message, and no message is too long for gRPC.

A message with times in it says when it was sent. Its reader moves them onto its own clock as if the
transit had taken no time, so two machines' clocks are never compared.
"""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator, Iterator
from typing import Generic, TypeVar

import msgspec

from kvplane.contract.fleet import Role
from kvplane.dataplane.protocol.messages import LENGTH, Abort, Ready, Report, Submit

SERVICE = "kvplane.fleet.Node"
LINK = f"/{SERVICE}/Link"

PULSE_S = 2.0
ROUTER_TIMEOUT_S = 10.0  # after so long without a pulse, a node gives a router up

_PIECE_BYTES = 1 << 20
_LONGEST_MESSAGE_BYTES = 1 << 28


class Hello(msgspec.Struct, tag=True):
    """A router's first message."""

    link: str  # a new link of this name ends the old one, which the node may still think alive


class Pulse(msgspec.Struct, tag=True):
    """The router lives, and wants to hear of the node this often beside its own requests' news."""

    on_change_s: float
    at_least_s: float


class Assign(msgspec.Struct, tag=True):
    """The node is to serve these requests. Each will end in an `Update`."""

    submit: Submit
    sent_ns: int = msgspec.field(default_factory=time.monotonic_ns)


class DrainHeard(msgspec.Struct, tag=True):
    """No `Assign` follows. Until then a draining node stays, for requests that are on their way."""


class Fetch(msgspec.Struct, tag=True, kw_only=True):
    """The node is to fetch the KV of a request that another node has. It answers with `Fetched`."""

    move: int  # the router's number for it
    id: str
    ticket: bytes
    address: str  # of the source's gRPC port
    host: str  # the name in the source's certificate


class EndMove(msgspec.Struct, tag=True):
    """The node is to stop fetching, and to give up KV that its request has not come for."""

    move: int


class Fetched(msgspec.Struct, tag=True):
    move: int
    tokens: int = 0  # whose KV the node now has
    kv_bytes: int = 0
    fault: str = ""  # why it has none


class Identity(msgspec.Struct, frozen=True, kw_only=True):
    """What decides a request's tokens. It is the same on all nodes of a fleet."""

    config: str  # this and the next are digests
    vocabulary: str
    revision: str  # with any rounding of weights or KV after a plus sign


class Welcome(msgspec.Struct, tag=True, kw_only=True):
    """A node's first message."""

    run: str  # tells one node at two addresses from two nodes
    model: str
    identity: Identity
    ready: Ready
    secret: bytes = b""  # for `ticket_for`
    role: Role = Role.BOTH


class Update(msgspec.Struct, tag=True):
    """The node's load, and the news of this router's requests alone. It is a heartbeat too.

    A request's end comes in the same update as the token that ends it.
    """

    report: Report
    draining: bool = False
    routers: int = 1  # that are linked to the node
    sent_ns: int = msgspec.field(default_factory=time.monotonic_ns)


ToNode = Hello | Pulse | Assign | Abort | DrainHeard | Fetch | EndMove
ToRouter = Welcome | Update | Fetched

to_node: msgspec.msgpack.Decoder[ToNode] = msgspec.msgpack.Decoder(ToNode)
to_router: msgspec.msgpack.Decoder[ToRouter] = msgspec.msgpack.Decoder(ToRouter)
_encoder = msgspec.msgpack.Encoder()

Message = TypeVar("Message", ToNode, ToRouter)


class LinkError(Exception):
    """The link cannot go on. The message says why."""


def moved(moment_ns: int | None, by_ns: int) -> int | None:
    """A time on the other clock, which may have started after that moment."""
    return None if moment_ns is None else max(1, moment_ns + by_ns)


def ticket_for(secret: bytes, request_id: str) -> bytes:
    """What lets another node fetch one request's KV from the node with this secret."""
    return hmac.digest(secret, request_id.encode(), "sha256")


class Inbox(Generic[Message]):
    def __init__(self, decoder: msgspec.msgpack.Decoder[Message]) -> None:
        self._decoder: msgspec.msgpack.Decoder[Message] = decoder
        self._buffer = bytearray()

    def take(self, piece: bytes) -> Iterator[Message]:
        """Yield the messages that a piece completes. Raise LinkError for one that is malformed."""
        buffer = self._buffer
        buffer += piece
        while len(buffer) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(buffer)[0]
            if end > _LONGEST_MESSAGE_BYTES:
                raise LinkError(f"a message claims to have {end} bytes")
            if end > len(buffer):
                return
            try:
                message = self._decoder.decode(buffer[LENGTH.size : end])
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise LinkError(f"a message is malformed: {error}") from None
            del buffer[:end]
            yield message


class Outbox:
    def __init__(self) -> None:
        self._buffer = bytearray()
        self._closed = False
        self._news = asyncio.Event()

    def send(self, message: ToNode | ToRouter) -> None:
        body = _encoder.encode(message)
        self._buffer += LENGTH.pack(len(body))
        self._buffer += body
        self._news.set()

    def close(self) -> None:
        self._closed = True
        self._news.set()

    async def pieces(self) -> AsyncIterator[bytes]:
        """Yield what is sent, until the outbox is closed and empty."""
        while self._buffer or not self._closed:
            await self._news.wait()
            self._news.clear()
            while piece := bytes(self._buffer[:_PIECE_BYTES]):
                del self._buffer[:_PIECE_BYTES]
                yield piece
