"""A node's HTTP and gRPC servers."""

import asyncio
import ipaddress
import logging
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import grpc
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvplane.common import listening
from kvplane.common.tls import Tls
from kvplane.common.watched import Watched
from kvplane.dataplane.frontend.auth.credentials import Authenticator
from kvplane.dataplane.frontend.auth.middleware import CERTIFICATE
from kvplane.dataplane.frontend.engine_client import EngineClient
from kvplane.dataplane.frontend.grpc.server import create_server
from kvplane.dataplane.frontend.http.routes import create_app

log = logging.getLogger(__name__)

_LAST_BYTES_S = 5
# Longer than clients and proxies keep an idle connection, or they would reuse a closed one.
_KEEP_ALIVE_S = 75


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
        # Even where one is required: a kubelet's probe has none. The routes refuse the rest.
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


async def open_ports(
    engine: EngineClient,
    authenticator: Authenticator,
    *,
    host: str,
    http_port: int,
    grpc_port: int,
    tls: Tls,
    tls_on_grpc: bool,
) -> Ports:
    https = _https(tls) if tls.certfile else None
    http = listening.bind(host, http_port, "--port")
    bound_host, port = http.getsockname()[:2]
    if authenticator.is_open and not ipaddress.ip_address(bound_host).is_loopback:
        log.warning("Whoever reaches %s may call this node as any tenant. See --api-key", host)
    grpc_server = create_server(engine, authenticator)
    grpc_tls = tls if tls_on_grpc else None
    grpc_address = listening.listen(grpc_server, host, grpc_port, "--grpc-port", grpc_tls)
    await grpc_server.start()
    http_url = f"{'https' if https else 'http'}://{listening.address(host, port)}"
    http_server = _HttpServer(
        uvicorn.Config(
            create_app(engine, authenticator),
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
