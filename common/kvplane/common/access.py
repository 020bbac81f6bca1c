"""How a node and a scheduler know each other: by certificates, by a token, or by both."""

import hmac
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import grpc
import msgspec
from google.protobuf.message import DecodeError

from kvplane.common.errors import UserError
from kvplane.common.reading import read_text
from kvplane.common.tls import Pems, Tls
from kvplane.common.watched import Watched

HEALTH_CHECK = "/grpc.health.v1.Health/Check"

SECRET = re.compile(r"[!-~]+")
"""What a header can carry whole."""

_FLAG = "--scheduler-token-file"
_REFUSAL = f"This scheduler needs a token. Give the node the same {_FLAG}."


class Access(msgspec.Struct, frozen=True):
    """One end's settings. By default there is neither TLS nor a token."""

    tls: Tls = Tls()
    token_file: str | None = None
    token: str = ""  # in place of a file, between the processes of one command
    token_flag: str = _FLAG  # for messages
    server_name: str | None = None  # for a node: what a scheduler's certificate must name

    def __repr__(self) -> str:
        return f"Access({self.tls}, token_file={self.token_file!r})"

    def checked(self) -> "Access":
        """Raise UserError now, if a file would cause one later."""
        _tokens(self)
        _pems(self.tls)
        return self


@cache
def private_access() -> Access:
    """For a scheduler that serves this process and its children, and nobody else on the host."""
    return Access(token=secrets.token_urlsafe(32))


def open_channel(address: str, access: Access, options: Sequence[tuple[str, Any]]) -> grpc.Channel:
    """Each call carries the present token, but a channel keeps the certificates of its opening."""
    if access.tls.ca_certs:
        channel = grpc.secure_channel(address, *_secured(access, options))
    else:
        channel = grpc.insecure_channel(address, options)
    tokens = _tokens(access)
    return grpc.intercept_channel(channel, _SendsToken(tokens)) if tokens.value else channel


def open_async_channel(
    address: str, access: Access, options: Sequence[tuple[str, Any]]
) -> grpc.aio.Channel:
    """Give each call `credentials_of(access)`. An interceptor would slow every message."""
    if access.tls.ca_certs:
        return grpc.aio.secure_channel(address, *_secured(access, options))
    return grpc.aio.insecure_channel(address, options)


def credentials_of(access: Access) -> tuple[tuple[str, str], ...]:
    """A call's metadata."""
    return tuple(("authorization", f"Bearer {token}") for token in tokens_of(access)[:1])


def tokens_of(access: Access) -> list[str]:
    """The first is sent, and any is accepted."""
    return _tokens(access).value


def interceptors(access: Access) -> list[grpc.ServerInterceptor]:
    """For a scheduler's server. With a token, every method but health needs it, known or not."""
    tokens = _tokens(access)
    return [_NeedsToken(tokens), _JunkIsEmpty()] if tokens.value else [_JunkIsEmpty()]


def bearer(authorization: str) -> str:
    scheme, _, secret = authorization.strip().partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


def _secured(
    access: Access, options: Sequence[tuple[str, Any]]
) -> tuple[grpc.ChannelCredentials, Sequence[tuple[str, Any]]]:
    if access.server_name:
        options = [*options, ("grpc.ssl_target_name_override", access.server_name)]
    return grpc.ssl_channel_credentials(*_pems(access.tls).value), options


def _accepts(tokens: Sequence[str], authorization: str) -> bool:
    given = bearer(authorization).encode(errors="replace")
    return any(hmac.compare_digest(given, token.encode()) for token in tokens)


@cache
def _pems(tls: Tls) -> Watched[Pems]:
    return Watched(tls.paths, tls.pems)


@cache
def _token_file(path: str, flag: str) -> Watched[list[str]]:
    return Watched([path], lambda: _read_tokens(path, flag))


def _tokens(access: Access) -> Watched[list[str]]:
    if access.token_file:
        return _token_file(access.token_file, access.token_flag)
    return Watched([], lambda: [access.token] if access.token else [])


def _read_tokens(path: str, flag: str) -> list[str]:
    lines = read_text(path, flag).splitlines()
    tokens = [line.strip() for line in lines if line.strip()]
    if not tokens or not all(map(SECRET.fullmatch, tokens)):
        raise UserError(
            f"{flag} {path} should hold a token on each line, in printable ASCII with no spaces. "
            "Make one with `openssl rand -hex 32`."
        )
    return tokens


class _Details(grpc.ClientCallDetails):
    def __init__(self, details: grpc.ClientCallDetails, token: str) -> None:
        for name in ("method", "timeout", "credentials", "wait_for_ready", "compression"):
            setattr(self, name, getattr(details, name))
        self.metadata = (*(details.metadata or ()), ("authorization", f"Bearer {token}"))


class _SendsToken(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    """gRPC's own call credentials would do, but they refuse a channel without TLS."""

    def __init__(self, tokens: Watched[list[str]]) -> None:
        self._tokens = tokens

    def _send(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return continuation(_Details(client_call_details, self._tokens.value[0]), request)

    intercept_unary_unary = intercept_unary_stream = _send
    intercept_stream_unary = intercept_stream_stream = _send  # type: ignore[assignment]


class _NeedsToken(grpc.ServerInterceptor):
    def __init__(self, tokens: Watched[list[str]]) -> None:
        self._tokens = tokens

    def intercept_service(
        self, continuation: Callable[[Any], Any], handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        authorization = str(dict(handler_call_details.invocation_metadata).get("authorization", ""))
        if _accepts(self._tokens.value, authorization):
            return continuation(handler_call_details)
        # These handlers take a stream and do not read it. If one waited for a message, or
        # served Watch, a stranger could hold all of a scheduler's calls open.
        if handler_call_details.method != HEALTH_CHECK:
            return grpc.stream_stream_rpc_method_handler(_refuse)
        check = continuation(handler_call_details)
        return grpc.stream_unary_rpc_method_handler(
            lambda _, context: check.unary_unary(check.request_deserializer(b""), context),
            response_serializer=check.response_serializer,
        )


class _JunkIsEmpty(grpc.ServerInterceptor):
    """Hands on an empty message, which the service refuses, for bytes that are not protobuf.

    If gRPC refuses them itself, it may never let go of the call, and the server never stops.
    """

    def intercept_service(
        self, continuation: Callable[[Any], Any], handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        if (handler := continuation(handler_call_details)) is None:
            return None

        def parse(data: bytes) -> Any:
            try:
                return handler.request_deserializer(data)
            except DecodeError:
                return handler.request_deserializer(b"")

        return handler._replace(request_deserializer=handler.request_deserializer and parse)


def _refuse(_: Iterable[bytes], context: grpc.ServicerContext) -> Any:
    context.abort(grpc.StatusCode.UNAUTHENTICATED, _REFUSAL)
