"""A node's HTTP and gRPC servers."""

import asyncio
import ipaddress
import logging
import ssl
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import grpc
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvplane.app.settings.key_file import node_gate
from kvplane.app.settings.security import port_tls
from kvplane.common import listening
from kvplane.common.tls import Tls
from kvplane.common.watched import Watched
from kvplane.dataplane.frontend.auth.caller import Callers
from kvplane.dataplane.frontend.auth.credentials import CERTIFICATE
from kvplane.dataplane.frontend.auth.middleware import guard_grpc, guard_http
from kvplane.dataplane.frontend.engine_client import EngineClient
from kvplane.dataplane.frontend.grpc.server import add_services
from kvplane.dataplane.frontend.http.routes import create_app
from kvplane.dataplane.frontend.submission import MAX_BODY_BYTES

log = logging.getLogger(__name__)

_LAST_BYTES_S = 5
# Longer than clients and proxies keep an idle connection, or they would reuse a closed one.
_KEEP_ALIVE_S = 75
_UNREAD_CALLS = 1 << 14

GRPC_OPTIONS = (
    *listening.SERVER_OPTIONS,
    ("grpc.max_receive_message_length", MAX_BODY_BYTES),
    # gRPC cancels calls that a busy node has yet to read, beyond 1,000 or after 30 s. They should
    # reach the queue, which sheds by class and says when to try again.
    ("grpc.server.max_pending_requests", _UNREAD_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", _UNREAD_CALLS),
    ("grpc.server_max_unrequested_time_in_server", 3600),
)


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the node drains before its ports close


class _Http(HttpToolsProtocol):
    """uvicorn does not tell an application of the client's certificate."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = self.app_state | {CERTIFICATE: transport.get_extra_info("peercert")}


class _Rotating(ssl.SSLContext):
    """Gives each new connection to a context that has the files as they are now."""

    latest: Watched[ssl.SSLContext]

    def wrap_bio(self, *args: Any, **options: Any) -> ssl.SSLObject:
        return self.latest.value.wrap_bio(*args, **options)


def _https(tls: Tls) -> ssl.SSLContext:
    def load() -> ssl.SSLContext:
        context = tls.context()
        # Even where one is required: a kubelet's probe has none, and the gate refuses the rest.
        context.verify_mode = ssl.CERT_OPTIONAL if tls.cert_reqs else ssl.CERT_NONE
        return context

    rotating = _Rotating(ssl.PROTOCOL_TLS_SERVER)
    rotating.latest = Watched(tls.paths, load)
    return rotating


@dataclass(frozen=True)
class Ports:
    http_url: str
    grpc_address: str
    http_server: uvicorn.Server
    http_task: asyncio.Task[None]
    grpc_server: grpc.aio.Server

    async def close(self) -> None:
        self.http_server.should_exit = True
        await asyncio.gather(self.http_task, self.grpc_server.stop(_LAST_BYTES_S))


async def open_ports(node: EngineClient, args: Namespace) -> Ports:
    tls, gate = port_tls(args), node_gate(args)
    node.callers = Callers(gate, args.share_prefix_cache)
    https = _https(tls) if tls.certfile else None
    http = listening.bind(args.host, args.port, "--port")
    host, port = http.getsockname()[:2]
    if gate.is_open and not ipaddress.ip_address(host).is_loopback:
        log.warning("Whoever reaches %s may call this node as any tenant. See --api-key", args.host)
    grpc_server = grpc.aio.server(options=GRPC_OPTIONS, interceptors=guard_grpc(gate))
    add_services(grpc_server, node)
    grpc_tls = tls if args.ssl_grpc else None
    grpc_address = listening.listen(grpc_server, args.host, args.grpc_port, "--grpc-port", grpc_tls)
    await grpc_server.start()
    http_url = f"{'https' if https else 'http'}://{listening.address(args.host, port)}"
    http_server = _HttpServer(
        uvicorn.Config(
            guard_http(create_app(node), gate),
            http=_Http,
            ws="none",
            ssl_context_factory=(lambda *_: https) if https else None,
            log_config=None,
            access_log=False,
            proxy_headers=False,  # nothing here goes by a client's address
            lifespan="off",
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_LAST_BYTES_S,
        )
    )
    http_task = asyncio.create_task(http_server.serve([http]))
    return Ports(http_url, grpc_address, http_server, http_task, grpc_server)
