"""TLS, API keys, CORS, and how a node and a scheduler know each other."""

import json
import re
from ipaddress import IPv4Network, IPv6Network, ip_network
from itertools import chain
from typing import TYPE_CHECKING

from kvplane.app.settings.flags import flag, settings, switch
from kvplane.app.settings.kinds import Kind, one_of, several, text
from kvplane.common.errors import UserError

if TYPE_CHECKING:  # they import gRPC, which --help should not wait for
    from kvplane.common.access import Access
    from kvplane.common.tls import Tls
    from kvplane.dataplane.frontend.http.cors import Cors


def _path(text: str) -> str:
    """An unset shell variable must not leave a port open."""
    if not text:
        raise UserError("the path is empty. Give one, or leave the flag out.")
    return text


def _networks(text: str) -> tuple[IPv4Network | IPv6Network, ...]:
    try:
        return tuple(ip_network(item.strip()) for item in text.split(","))
    except ValueError as error:
        raise UserError(f"{error}. Give a list like 10.0.0.7,10.1.0.0/16.") from None


SECRET_FILE = Kind("FILE", _path)


@settings
class PortTls:
    ssl_certfile: str | None = flag(SECRET_FILE, "the certificate chain in PEM; turns TLS on")
    ssl_keyfile: str | None = flag(SECRET_FILE, "its private key (default: in the same file)")
    ssl_ca_certs: str | None = flag(SECRET_FILE, "the authorities that sign clients' certificates")
    ssl_cert_reqs: int | None = flag(
        one_of(0, 1, 2, parse=int),
        "a client's certificate is 0: not asked for, 1: optional, 2: required "
        "(default: 2 with --ssl-ca-certs, else 0)",
    )

    def __post_init__(self) -> None:
        _require(self, "ssl_certfile", by=("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs"))
        _require(self, "ssl_ca_certs", by=("ssl_cert_reqs",))

    def to_tls(self) -> "Tls":
        from kvplane.common.tls import Tls

        default_reqs = 2 if self.ssl_ca_certs else 0
        return Tls(
            certfile=self.ssl_certfile,
            keyfile=self.ssl_keyfile,
            ca_certs=self.ssl_ca_certs,
            cert_reqs=default_reqs if self.ssl_cert_reqs is None else self.ssl_cert_reqs,
        )


@settings
class NodeSecurity(PortTls):
    """What a node asks of its clients."""

    ssl_grpc: bool = switch(
        "whether TLS covers the gRPC port too; smg cannot speak it there", default=True
    )
    api_key: tuple[str, ...] = flag(
        several(text("KEY"), repeats=True),
        "keys of the default tenant. VLLM_API_KEY keeps one out of the process list",
        default=(),
    )
    api_key_file: str | None = flag(
        SECRET_FILE, "keys, each with its tenant and best class, in JSON"
    )
    trusted_grpc_gateways: tuple[IPv4Network | IPv6Network, ...] = flag(
        Kind("CIDR,...", _networks),
        "gRPC callers at these addresses need no key, and may name any tenant",
        default=(),
    )


def _listed(text: str) -> tuple[str, ...]:
    """A JSON list, as vLLM takes, or items with commas between them."""
    items = json.loads(text) if text.lstrip().startswith("[") else text.split(",")
    return tuple(str(item).strip().lower().removesuffix("/") for item in items)


def _list_of(metavar: str, pattern: str, example: str) -> Kind[tuple[tuple[str, ...], ...]]:
    kind = Kind(
        f"{metavar},...",
        _listed,
        f"""a list such as {example} or '["*"]'""",
        lambda items: all(re.fullmatch(rf"\*|{pattern}", item) for item in items),
    )
    return several(kind, repeats=True)


@settings
class CorsSettings:
    allowed_origins: tuple[tuple[str, ...], ...] = flag(
        _list_of("ORIGIN", r"null|[a-z][a-z0-9+.-]*://[^/*\s]+", "https://chat.example.com:8443"),
        "the sites whose pages may call the node, or * for all (default: none)",
        default=(),
    )
    allowed_methods: tuple[tuple[str, ...], ...] = flag(
        _list_of("METHOD", "[a-z]+", "GET,POST"), "what they may use (default: all)", default=()
    )
    allowed_headers: tuple[tuple[str, ...], ...] = flag(
        _list_of("HEADER", r"[\w-]+", "authorization,x-api-key"),
        "what they may send (default: all)",
        default=(),
    )
    allow_credentials: bool = switch("let them use the browser's cookies and certificates")

    def to_cors(self) -> "Cors":
        from kvplane.dataplane.frontend.http.cors import Cors

        return Cors(
            origins={*chain(*self.allowed_origins)},
            methods={*chain(*self.allowed_methods)} or {"*"},
            headers={*chain(*self.allowed_headers)} or {"*"},
            credentials=self.allow_credentials,
        )


@settings
class SchedulerSecurity(PortTls):
    """What a scheduler asks of nodes."""

    scheduler_token_file: str | None = flag(
        SECRET_FILE, "a node must send one of this file's lines"
    )

    def to_access(self) -> "Access":
        from kvplane.common.access import Access

        if self.ssl_cert_reqs == 1:
            raise UserError(
                "A scheduler has no use for an optional certificate. Give --ssl-cert-reqs 2."
            )
        return Access(tls=self.to_tls(), token_file=self.scheduler_token_file).checked()


@settings
class SchedulerLogin:
    """What a node shows its scheduler."""

    scheduler_token_file: str | None = flag(SECRET_FILE, "send the token on this file's first line")
    scheduler_ca_certs: str | None = flag(SECRET_FILE, "who signs its certificate; turns TLS on")
    scheduler_certfile: str | None = flag(SECRET_FILE, "this node's certificate, for mutual TLS")
    scheduler_keyfile: str | None = flag(SECRET_FILE, "its private key (default: in the same file)")
    scheduler_server_name: str | None = flag(
        text("NAME"), "the name in the scheduler's certificate (default: the host of --scheduler)"
    )

    def __post_init__(self) -> None:
        _require(self, "scheduler_ca_certs", by=("scheduler_certfile", "scheduler_server_name"))
        _require(self, "scheduler_certfile", by=("scheduler_keyfile",))

    def to_access(self) -> "Access":
        from kvplane.common.access import Access
        from kvplane.common.tls import Tls

        tls = Tls(
            certfile=self.scheduler_certfile,
            keyfile=self.scheduler_keyfile,
            ca_certs=self.scheduler_ca_certs,
            prefix="--scheduler-",
        )
        return Access(
            tls=tls, token_file=self.scheduler_token_file, server_name=self.scheduler_server_name
        ).checked()


@settings
class PeerLogin:
    """What a node shows the nodes whose KV it fetches."""

    node_ca_certs: str | None = flag(SECRET_FILE, "who signs their certificates; turns TLS on")
    node_certfile: str | None = flag(SECRET_FILE, "this certificate, for mutual TLS")
    node_keyfile: str | None = flag(SECRET_FILE, "its private key (default: in the same file)")
    node_server_name: str | None = flag(
        text("NAME"), "the name in a node's certificate (default: the host of --nodes)"
    )

    def __post_init__(self) -> None:
        _require(self, "node_ca_certs", by=("node_certfile", "node_server_name"))
        _require(self, "node_certfile", by=("node_keyfile",))

    def to_access(self, scheduler: "Access") -> "Access":
        from msgspec.structs import replace

        from kvplane.common.tls import Tls

        tls = Tls(
            certfile=self.node_certfile,
            keyfile=self.node_keyfile,
            ca_certs=self.node_ca_certs,
            prefix="--node-",
        )
        return replace(scheduler, tls=tls, server_name=self.node_server_name).checked()


@settings
class NodeLogin(PeerLogin):
    """What a router shows its nodes."""

    node_token_file: str | None = flag(
        SECRET_FILE, "send the gateway's key on its first line (default: --scheduler-token-file)"
    )

    def to_access(self, scheduler: "Access") -> "Access":
        from kvplane.common.access import Access

        if self.node_token_file:
            scheduler = Access(token_file=self.node_token_file, token_flag="--node-token-file")
        return PeerLogin.to_access(self, scheduler)


@settings
class RouterTrust:
    """How `kvplane nodes` and a router know each other."""

    router_ca_certs: str | None = flag(
        SECRET_FILE, "who signs its certificate (default: the system's authorities)"
    )
    router_certfile: str | None = flag(SECRET_FILE, "a client's certificate, for mutual TLS")
    router_keyfile: str | None = flag(SECRET_FILE, "its private key (default: in the same file)")
    router_server_name: str | None = flag(
        text("NAME"), "the name in the router's certificate (default: the host of URL)"
    )

    def __post_init__(self) -> None:
        _require(self, "router_certfile", by=("router_keyfile",))

    def to_tls(self) -> "Tls":
        from kvplane.common.tls import Tls

        return Tls(
            certfile=self.router_certfile,
            keyfile=self.router_keyfile,
            ca_certs=self.router_ca_certs,
            prefix="--router-",
        )


def _require(group: object, needed: str, by: tuple[str, ...]) -> None:
    for name in by:
        if getattr(group, name) and not getattr(group, needed):
            given, missing = (f"--{each.replace('_', '-')}" for each in (name, needed))
            raise UserError(f"{given} has no effect without {missing}. Give both, or neither.")
