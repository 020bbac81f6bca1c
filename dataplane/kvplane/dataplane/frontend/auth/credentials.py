"""Authentication: from a key, a certificate or an address to the rights that it carries."""

import hashlib
import ipaddress
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import grpc

from kvplane.common.access import Access, bearer, tokens_of
from kvplane.common.watched import Watched
from kvplane.dataplane.frontend.errors import ApiError, Failure
from kvplane.dataplane.protocol.submission import DEFAULT_TENANT


@dataclass(frozen=True)
class Rights:
    tenant: str = DEFAULT_TENANT
    best_class: str = ""
    gateway: bool = False  # it speaks for any tenant, and may see what each has sent


GATEWAY = Rights(tenant="", gateway=True)


@dataclass(frozen=True)
class Keyring:
    by_digest: Mapping[str, Rights] = field(default_factory=dict)
    by_certificate: Mapping[str, Rights] = field(default_factory=dict)


def digest(key: str) -> str:
    """Only this is kept of a key, so the time of a look-up tells nothing about one."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


@dataclass(frozen=True, kw_only=True)
class Authenticator:
    """Its methods raise ApiError for a stranger."""

    keyring: Watched[Keyring] | None
    needs_certificate: bool
    grpc_gateways: tuple[ipaddress.IPv4Network | ipaddress.IPv6Network, ...]
    fleet: Access = field(default_factory=Access)  # what this node shows its scheduler

    @property
    def is_open(self) -> bool:
        """The operator has set up no authentication, so every caller counts as a gateway."""
        return not (self.keyring or self.needs_certificate or self.grpc_gateways)

    def http_rights(self, key: str, certificate: Mapping[str, Any] | None) -> Rights:
        """`certificate` is the client's verified one, as `getpeercert` gives it."""
        if self.is_open:
            return GATEWAY
        return self._rights(key, _names(certificate) if certificate else None)

    def grpc_rights(self, context: grpc.aio.ServicerContext[Any, Any]) -> Rights:
        if self.is_open:
            return GATEWAY
        key = _grpc_key(context)
        names = _grpc_names(context.auth_context())
        if self._is_gateway(context.peer()):
            return self._listed(key, names) or GATEWAY
        return self._rights(key, names)

    def require_member(self, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        """A router asserts any tenant and class. It needs the fleet's token, or such rights."""
        tokens = tokens_of(self.fleet)
        if digest(_grpc_key(context)) in map(digest, tokens):
            return
        with suppress(ApiError):
            if self.grpc_rights(context) == GATEWAY and not (self.is_open and tokens):
                return
        raise _stranger(
            "This node takes a router only with a token of its --scheduler-token-file, or with a "
            "gateway's key or certificate that has no best_class."
        )

    def _rights(self, key: str, names: Collection[str] | None) -> Rights:
        """`names` are those of the client's certificate, if it showed one."""
        if self.needs_certificate and names is None:
            raise _stranger(
                "This node needs a client certificate from an authority that it trusts."
            )
        if rights := self._listed(key, names):
            return rights
        if self.keyring is None and self.needs_certificate:
            return Rights()
        if self.keyring is None:
            raise _stranger("This node serves only its gateways. Call one of them.")
        if key:
            raise _stranger("This API key is not valid. Check it with the node's operator.")
        raise _stranger("This node needs an API key. Send the header `Authorization: Bearer KEY`.")

    def _listed(self, key: str, names: Collection[str] | None) -> Rights | None:
        """A key counts first: where a gateway passes one on, it is the client's."""
        if self.keyring is None:
            return None
        keyring = self.keyring.value
        if key and digest(key) in keyring.by_digest:
            return keyring.by_digest[digest(key)]
        named = (rights for name, rights in keyring.by_certificate.items() if name in (names or ()))
        return next(named, None)

    def _is_gateway(self, peer: str) -> bool:
        """gRPC writes a peer as `ipv4:10.0.0.7:41000` or `ipv6:%5B::1%5D:41000`."""
        family, _, place = unquote(peer).partition(":")
        if not self.grpc_gateways or family not in ("ipv4", "ipv6"):
            return False
        address = ipaddress.ip_address(place.rpartition(":")[0].strip("[]"))
        address = getattr(address, "ipv4_mapped", None) or address
        return any(address in network for network in self.grpc_gateways)


def _grpc_key(context: grpc.aio.ServicerContext[Any, Any]) -> str:
    pairs: Any = context.invocation_metadata() or ()
    return bearer(dict(iter(pairs)).get("authorization", ""))


def _names(certificate: Mapping[str, Any]) -> set[str]:
    subject = (pair for part in certificate.get("subject", ()) for pair in part)
    pairs = (*certificate.get("subjectAltName", ()), *subject)
    return {name for kind, name in pairs if kind in ("DNS", "URI", "commonName")}


def _grpc_names(auth: Mapping[str, Any]) -> set[str] | None:
    if "x509_pem_cert" not in auth:
        return None
    kinds = "peer_dns", "peer_uri", "x509_common_name"
    return {name.decode(errors="replace") for kind in kinds for name in auth.get(kind, ())}


def _stranger(message: str) -> ApiError:
    return ApiError(Failure.UNAUTHENTICATED, message)
