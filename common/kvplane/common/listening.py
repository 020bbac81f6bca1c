"""Taking a port, with one clear message if it cannot be had."""

import socket

import grpc

from kvplane.common.errors import UserError
from kvplane.common.tls import Tls, server_credentials

SERVER_OPTIONS = (
    # By default gRPC shares a port with whoever has it, and the two then split the traffic.
    ("grpc.so_reuseport", 0),
    # By default it also drops a client that pings more than once in five minutes, or, between
    # calls, in two hours. 0 allows any number, as vLLM does.
    ("grpc.http2.max_ping_strikes", 0),
)
BACKLOG = 2048

# A gRPC port with room for fewer connections than this closes its idle ones.
SCARCE = 2048
SCARCE_IDLE_S = 2


def connection_options(connections: int) -> list[tuple[str, int]]:
    """Bound a gRPC server's connections. gRPC closes any more at once, which reads UNAVAILABLE."""
    options = [("grpc.max_allowed_incoming_connections", connections)]
    if connections < SCARCE:
        options += [
            ("grpc.max_connection_idle_ms", 1000 * SCARCE_IDLE_S),
            ("grpc.server_handshake_timeout_ms", 1000 * SCARCE_IDLE_S),
        ]
    return options


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def bind(host: str, port: int, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # So that :: takes IPv4 too, as it does on a gRPC port.
    both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
    try:
        return socket.create_server(
            (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=both
        )
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise UserError(
            f"Cannot listen on {address(host, port)}: {cause}. Choose another {flag} or --host."
        ) from None


def listen(
    server: grpc.Server | grpc.aio.Server, host: str, port: int, flag: str, tls: Tls | None = None
) -> str:
    """Add a port to a gRPC server, and return the address that it got."""
    bind(host, port, flag).close()  # gRPC's own error does not give the cause
    if tls and tls.certfile:
        return address(host, server.add_secure_port(address(host, port), server_credentials(tls)))
    return address(host, server.add_insecure_port(address(host, port)))
