"""TLS, API keys, and how a node and a scheduler know each other."""

import ipaddress
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from typing import TYPE_CHECKING

from kvplane.common.errors import UserError

if TYPE_CHECKING:
    from kvplane.common.access import Access
    from kvplane.common.tls import Tls

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


def _path(text: str) -> str:
    """An unset shell variable must not leave a port open."""
    if not text:
        raise ArgumentTypeError("the path is empty. Give one, or leave the flag out")
    return text


def networks(text: str) -> tuple[Network, ...]:
    try:
        return tuple(ipaddress.ip_network(item.strip()) for item in text.split(","))
    except ValueError as error:
        raise ArgumentTypeError(f"{error}. Give a list like 10.0.0.7,10.1.0.0/16") from None


def add_tls(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("TLS on the ports").add_argument
    add(
        "--ssl-certfile",
        metavar="FILE",
        type=_path,
        help="the certificate chain in PEM; turns TLS on",
    )
    add(
        "--ssl-keyfile",
        metavar="FILE",
        type=_path,
        help="its private key (default: in the same file)",
    )
    add(
        "--ssl-ca-certs",
        metavar="FILE",
        type=_path,
        help="the authorities that sign clients' certificates",
    )
    add(
        "--ssl-cert-reqs",
        type=int,
        choices=(0, 1, 2),
        help="a client's certificate is 0: not asked for, 1: optional, 2: required "
        "(default: 2 with --ssl-ca-certs, else 0)",
    )


def add_node(parser: ArgumentParser) -> None:
    """For `node` and `serve`."""
    add_tls(parser)
    add = parser.add_argument_group("authentication").add_argument
    add(
        "--api-key",
        metavar="KEY",
        nargs="+",
        action="extend",
        help="keys of the default tenant. VLLM_API_KEY keeps one out of the process list",
    )
    add(
        "--api-key-file",
        metavar="FILE",
        type=_path,
        help="keys, each with its tenant and best class, in JSON",
    )
    add(
        "--trusted-grpc-gateways",
        metavar="CIDR,...",
        type=networks,
        default=(),
        help="gRPC callers at these addresses need no key, and may name any tenant",
    )
    add(
        "--ssl-grpc",
        action=BooleanOptionalAction,
        default=True,
        help="whether TLS covers the gRPC port too; smg cannot speak it there (default: on)",
    )
    add("--share-prefix-cache", action="store_true", help="let tenants reuse each other's prefixes")


def add_scheduler_access(parser: ArgumentParser) -> None:
    """For `node`."""
    add = parser.add_argument_group("reaching the scheduler").add_argument
    add(
        "--scheduler-token-file",
        metavar="FILE",
        type=_path,
        help="send the token on this file's first line",
    )
    add(
        "--scheduler-ca-certs",
        metavar="FILE",
        type=_path,
        help="who signs its certificate; turns TLS on",
    )
    add(
        "--scheduler-certfile",
        metavar="FILE",
        type=_path,
        help="this node's certificate, for mutual TLS",
    )
    add(
        "--scheduler-keyfile",
        metavar="FILE",
        type=_path,
        help="its private key (default: in the same file)",
    )
    add(
        "--scheduler-server-name",
        metavar="NAME",
        help="the name in the scheduler's certificate (default: the host of --scheduler)",
    )


def add_scheduler(parser: ArgumentParser) -> None:
    """For `scheduler`."""
    add_tls(parser)
    parser.add_argument(
        "--scheduler-token-file",
        metavar="FILE",
        type=_path,
        help="a node must send one of this file's lines",
    )


def add_login(parser: ArgumentParser) -> None:
    """For `ui`."""
    add_tls(parser)
    parser.add_argument(
        "--ui-password",
        metavar="PASSWORD",
        help="the browser must give it. KVPLANE_UI_PASSWORD keeps it out of the process list",
    )


def port_tls(args: Namespace) -> "Tls":
    from kvplane.common.tls import Tls

    _require(args, "ssl_certfile", by=("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs"))
    _require(args, "ssl_ca_certs", by=("ssl_cert_reqs",))
    cert_reqs = args.ssl_cert_reqs
    if cert_reqs is None:
        cert_reqs = 2 if args.ssl_ca_certs else 0
    return Tls(args.ssl_certfile, args.ssl_keyfile, args.ssl_ca_certs, cert_reqs)


def scheduler_access(args: Namespace) -> "Access":
    """What `kvplane scheduler` asks of nodes."""
    from kvplane.common.access import Access

    if args.ssl_cert_reqs == 1:
        raise UserError(
            "A scheduler has no use for an optional certificate. Give --ssl-cert-reqs 2."
        )
    access = Access(port_tls(args), args.scheduler_token_file)
    access.check()
    return access


def node_access(args: Namespace) -> "Access":
    """What a node shows its scheduler. Without these flags, the command starts one of its own."""
    from kvplane.common.access import Access, private_access
    from kvplane.common.tls import Tls

    if args.command != "node":
        return private_access()
    _require(args, "scheduler_ca_certs", by=("scheduler_certfile", "scheduler_server_name"))
    _require(args, "scheduler_certfile", by=("scheduler_keyfile",))
    paths = args.scheduler_certfile, args.scheduler_keyfile, args.scheduler_ca_certs
    access = Access(
        Tls(*paths, prefix="--scheduler-"),
        args.scheduler_token_file,
        server_name=args.scheduler_server_name,
    )
    access.check()
    return access


def _require(args: Namespace, needed: str, by: tuple[str, ...]) -> None:
    for name in by:
        if getattr(args, name) and not getattr(args, needed):
            given, missing = (f"--{flag.replace('_', '-')}" for flag in (name, needed))
            raise UserError(f"{given} has no effect without {missing}. Give both, or neither.")
