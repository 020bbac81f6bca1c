"""Taking a port, with one clear message if it cannot be had."""

import socket

import grpc

from kvplane.common.errors import UserError
from kvplane.common.tls import Tls, server_credentials

# By default gRPC shares a port with whoever has it, and the two then split the traffic.
SERVER_OPTIONS = (("grpc.so_reuseport", 0),)
BACKLOG = 2048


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
