"""KV from node to node over gRPC. The target calls the source's gRPC port, under its TLS.

Each end proves that it knows the request's ticket, which only the source's routers can make, and
the fleet's token if there is one. Neither is sent, so an address that is wrong learns nothing.

    target -> source   Call, with the target's proof
    source -> target   the source's proof, and then the pieces
"""

import asyncio
import hmac
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import grpc
import msgspec
from msgspec.structs import replace

from kvplane.common.access import Access, open_async_channel, tokens_of
from kvplane.dataplane.frontend.engine_client import EngineClient
from kvplane.dataplane.frontend.grpc.calls import Context, write
from kvplane.dataplane.frontend.moves.engine_kv import EngineKv
from kvplane.dataplane.protocol.kv_transfer import Piece, TransferError
from kvplane.dataplane.protocol.router_link import SERVICE, Fetch, ticket_for

EXPORT = "Export"

_SILENCE_S = 10.0  # after so long without a piece, either end gives the other up
_CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", 1 << 30),  # the last piece has a whole recurrent state
)


class Call(msgspec.Struct, kw_only=True):
    id: str
    revision: str
    kv_layout: str
    nonce: bytes
    proof: bytes


def _proof(end: str, ticket: bytes, nonce: bytes, token: str) -> bytes:
    return hmac.digest(ticket + token.encode(), end.encode() + nonce, "sha256")


def _tokens(access: Access) -> list[str]:
    return tokens_of(access) or [""]


class Exporter:
    """The source's end."""

    def __init__(self, engine: EngineClient, kv: EngineKv, access: Access) -> None:
        self.secret = secrets.token_bytes(32)  # for routers to make tickets with
        self._engine = engine
        self._kv = kv
        self._access = access

    async def export(self, message: bytes, context: Context) -> None:
        try:
            call = msgspec.msgpack.decode(message, type=Call)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the call is malformed")
        proof = self._answer_to(call)
        if proof is None:
            why = "the source refuses the ticket, or has another --scheduler-token-file"
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, why)
        try:
            self._require_alike(call)
            await write(context, proof)
            await self._send(call.id, context)
        except TransferError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        except TimeoutError:
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "the transfer has stalled")

    def _answer_to(self, call: Call) -> bytes | None:
        ticket = ticket_for(self.secret, call.id)
        for token in _tokens(self._access):
            if hmac.compare_digest(call.proof, _proof("target", ticket, call.nonce, token)):
                return _proof("source", ticket, call.nonce, token)
        return None

    def _require_alike(self, call: Call) -> None:
        ready = self._engine.ready
        if not ready or (call.revision, call.kv_layout) != (ready.revision, ready.kv_layout):
            raise TransferError("the two nodes differ in their revision or KV layout")

    async def _send(self, request_id: str, context: Context) -> None:
        loop = asyncio.get_running_loop()
        async with (
            asyncio.timeout(_SILENCE_S) as patience,
            aclosing(self._kv.read(request_id)) as pieces,
        ):
            async for piece in pieces:
                await write(context, msgspec.msgpack.encode(piece))
                patience.reschedule(loop.time() + _SILENCE_S)


class GrpcTransport:
    """The target's end."""

    def __init__(self, engine: EngineClient, access: Access) -> None:
        self._engine = engine
        self._access = access

    async def pieces(self, fetch: Fetch) -> AsyncGenerator[Piece]:
        ready = self._engine.ready
        assert ready is not None
        token = _tokens(self._access)[0]
        nonce = secrets.token_bytes(16)
        call = Call(
            id=fetch.id,
            revision=ready.revision,
            kv_layout=ready.kv_layout,
            nonce=nonce,
            proof=_proof("target", fetch.ticket, nonce, token),
        )
        async with aclosing(self._answers(fetch, call)) as answers:
            proof = await anext(answers, b"")
            if not hmac.compare_digest(proof, _proof("source", fetch.ticket, nonce, token)):
                raise TransferError(f"what answers at {fetch.address} is not the source")
            async for answer in answers:
                try:
                    yield msgspec.msgpack.decode(answer, type=Piece)
                except (msgspec.DecodeError, UnicodeError, RecursionError):
                    raise TransferError("the source has sent a malformed piece") from None

    async def _answers(self, fetch: Fetch, call: Call) -> AsyncGenerator[bytes]:
        access = replace(self._access, server_name=self._access.server_name or fetch.host)
        async with open_async_channel(fetch.address, access, _CHANNEL_OPTIONS) as channel:
            method: grpc.aio.UnaryStreamMultiCallable[Any, Any]
            method = channel.unary_stream(f"/{SERVICE}/{EXPORT}")
            stream = method(msgspec.msgpack.encode(call))
            try:
                while isinstance(
                    answer := await asyncio.wait_for(stream.read(), _SILENCE_S), bytes
                ):
                    yield answer
            except TimeoutError:
                raise TransferError(f"the source has been silent for {_SILENCE_S:g} s") from None
            except grpc.aio.AioRpcError as error:
                why = error.details() or error.code().name
                if error.code() is grpc.StatusCode.UNAVAILABLE:
                    why = f"the source cannot be reached; with TLS, see --node-ca-certs ({why})"
                raise TransferError(why) from None
