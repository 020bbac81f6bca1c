"""Who gets a node's KV over gRPC, and whose KV a node takes."""

import asyncio
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import grpc
import pytest
from msgspec.structs import replace

from kvplane.common import listening
from kvplane.common.access import Access
from kvplane.common.tls import Tls
from kvplane.dataplane.frontend.grpc.calls import write
from kvplane.dataplane.frontend.moves.fetches import Fetches
from kvplane.dataplane.frontend.moves.peers import EXPORT, Exporter, GrpcTransport
from kvplane.dataplane.protocol.kv_transfer import Piece, Seal, TransferError
from kvplane.dataplane.protocol.messages import Ready
from kvplane.dataplane.protocol.router_link import SERVICE, Fetch, ticket_for
from support.certificates import Authority
from support.linked import until

READY = Ready(100, 10, frozenset(), 16, 10, 1, (), revision="r", kv_layout="l")
FLEET = Access(token="fleet")
# The last is more than gRPC takes by default.
PIECES = [Piece([0], [b"first"]), Piece([1, -1], [bytes(5 << 20)], Seal(20, b"digest"))]


class Kv:
    async def read(self, request_id):
        for piece in PIECES:
            yield piece


async def impostor(message, context):
    await context.write(bytes(32))


def fetch(*, access=FLEET, ready=READY, ticket_of="r1", export=None, tls=None):
    async def from_a_source():
        exporter = Exporter(SimpleNamespace(ready=READY), Kv(), FLEET)
        methods = {EXPORT: grpc.unary_stream_rpc_method_handler(export or exporter.export)}
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(SERVICE, methods)])
        address = listening.listen(server, "127.0.0.1", 0, "--grpc-port", tls)
        await server.start()
        ticket = ticket_for(exporter.secret, ticket_of)
        order = Fetch(move=1, id="r1", ticket=ticket, address=address, host="source")
        transport = GrpcTransport(SimpleNamespace(ready=ready), access)
        try:
            return [piece async for piece in transport.pieces(order)]
        finally:
            await server.stop(None)

    return asyncio.run(from_a_source())


def test_a_target_that_leaves_during_a_write_cancels_the_call():
    class Left:
        async def write(self, message):
            raise grpc.aio.InternalError

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(write(Left(), b"piece"))


def test_a_fetch_whose_cancellation_is_lost_still_gives_up_its_blocks():
    transfers = []

    class Target:
        @contextmanager
        def expecting(self, request_id):
            transfers.append("open")
            yield 1
            transfers.append("dropped")

        async def write(self, transfer, request_id, piece):
            pass

        async def pieces(self, fetch):
            with suppress(asyncio.CancelledError):
                await asyncio.Future()
            yield PIECES[-1]

    async def cancel_a_fetch():
        fetches = Fetches(Target(), Target(), tell=lambda fetched: None)
        fetches.begin(Fetch(move=1, id="r1", ticket=b"", address="", host=""))
        await until(lambda: transfers)
        fetches.cancel(1)
        await until(lambda: transfers == ["open", "dropped"])

    asyncio.run(cancel_a_fetch())


def test_kv_travels_under_mutual_tls_and_not_without_it(tmp_path):
    authority = Authority(tmp_path)

    def tls_of(name, **more):
        certfile, keyfile = map(str, authority.issue(name))
        return Tls(certfile=certfile, keyfile=keyfile, ca_certs=str(authority.file), **more)

    source = tls_of("source", cert_reqs=2)
    assert fetch(access=replace(FLEET, tls=tls_of("target")), tls=source) == PIECES
    with pytest.raises(TransferError, match="--node-ca-certs"):
        fetch(tls=source)


@pytest.mark.parametrize(
    ("difference", "why"),
    [
        ({"ticket_of": "r2"}, "refuses the ticket"),
        ({"access": Access(token="another")}, "--scheduler-token-file"),
        ({"access": Access()}, "--scheduler-token-file"),
        ({"ready": replace(READY, revision="other")}, "revision or KV layout"),
        ({"ready": replace(READY, kv_layout="other")}, "revision or KV layout"),
        ({"export": impostor}, "is not the source"),
    ],
)
def test_no_kv_passes_between_strangers(difference, why):
    with pytest.raises(TransferError, match=why):
        fetch(**difference)
