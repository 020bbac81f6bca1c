"""A node's HTTP and gRPC ports."""

import asyncio
import ipaddress
import json
import logging
import ssl
from collections.abc import Sequence
from dataclasses import dataclass

import grpc
from aiohttp import web
from prometheus_client import Counter

from kvplane.common import listening
from kvplane.common.descriptors import Room, for_clients
from kvplane.common.http import https_context, start_http
from kvplane.common.http_site import Overflow
from kvplane.common.tls import Tls
from kvplane.dataplane.frontend.auth.credentials import Authenticator
from kvplane.dataplane.frontend.engine_client import EngineClient
from kvplane.dataplane.frontend.errors import ApiError, Failure
from kvplane.dataplane.frontend.grpc.server import create_server
from kvplane.dataplane.frontend.http.app import OPEN_PATHS, create_app
from kvplane.dataplane.frontend.http.cors import Cors
from kvplane.dataplane.frontend.http.openai.replies import error_of
from kvplane.dataplane.frontend.http.spec import Route
from kvplane.dataplane.frontend.routers.service import Hosting

log = logging.getLogger(__name__)

_LAST_BYTES_S = 5
_PROBES = *OPEN_PATHS, "/metrics", "/load"


@dataclass(frozen=True, kw_only=True)
class Ports:
    http_url: str
    grpc_address: str
    http_server: web.AppRunner
    grpc_server: grpc.aio.Server

    async def close(self) -> None:
        await asyncio.gather(self.http_server.cleanup(), self.grpc_server.stop(_LAST_BYTES_S))


async def open_ports(
    engine: EngineClient,
    authenticator: Authenticator,
    *,
    host: str,
    http_port: int,
    grpc_port: int,
    tls: Tls,
    tls_on_grpc: bool,
    cors: Cors,
    hosting: Hosting | None,
    routes: Sequence[Route] = (),
) -> Ports:
    # Optional even where one is required: a kubelet's probe has none. The routes refuse the rest.
    https = https_context(tls, ssl.CERT_OPTIONAL if tls.cert_reqs else ssl.CERT_NONE)
    listener = listening.bind(host, http_port, "--port")
    bound_host, port = listener.getsockname()[:2]
    if authenticator.is_open and not ipaddress.ip_address(bound_host).is_loopback:
        log.warning("Whoever reaches %s may call this node as any tenant. See --api-key", host)
    http_room, grpc_room = _rooms(engine)
    grpc_server = create_server(engine, authenticator, grpc_room, hosting)
    grpc_tls = tls if tls_on_grpc else None
    grpc_address = listening.listen(grpc_server, host, grpc_port, "--grpc-port", grpc_tls)
    await grpc_server.start()
    app = create_app(engine, authenticator, cors, routes)
    return Ports(
        http_url=f"{'https' if https else 'http'}://{listening.address(host, port)}",
        grpc_address=grpc_address,
        http_server=await start_http(app, listener, https, _LAST_BYTES_S, _overflow(http_room)),
        grpc_server=grpc_server,
    )


def _rooms(engine: EngineClient) -> tuple[Room, Room]:
    """HTTP's and gRPC's. HTTP gets three quarters, since gRPC's calls can share a connection."""
    refusals = Counter(
        "kvplane:connection_rejections",
        "Requests refused for lack of file descriptors.",
        ("model_name", "port"),
        registry=engine.metrics.registry,
    )

    def room(port: str, connections: int) -> Room:
        return Room(port, connections, refusals.labels(engine.model_name, port.lower()).inc)

    quarter = for_clients() // 4
    return room("HTTP", 3 * quarter), room("gRPC", quarter)


def _overflow(room: Room) -> Overflow:
    error = ApiError(Failure.OVERLOADED, f"{room.why_full} Try again later.")
    return Overflow(room=room, body=json.dumps(error_of(error)).encode(), probes=_PROBES)
