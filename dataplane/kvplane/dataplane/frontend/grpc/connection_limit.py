"""Keeps long calls off the last connections of the gRPC port, so that a newcomer gets an answer."""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

import grpc

from kvplane.common.descriptors import Room
from kvplane.common.listening import SCARCE_IDLE_S
from kvplane.dataplane.frontend.grpc.calls import Context, when_done

# Any sooner, and a refused client's connection would never be idle for long enough to be closed.
_RETRY_AFTER_S = SCARCE_IDLE_S + 1
_TRAILERS = (
    ("retry-after", str(_RETRY_AFTER_S)),
    ("grpc-retry-pushback-ms", str(1000 * _RETRY_AFTER_S)),
)


class ConnectionLimit(grpc.aio.ServerInterceptor):
    """A connection that has a call already may have any number more: they cost no descriptor."""

    def __init__(self, room: Room) -> None:
        self._room = room
        self._calls: Counter[str] = Counter()  # by the connection's far end

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        handler = await continuation(handler_call_details)
        if not handler or not handler_call_details.method.endswith("/Generate"):
            return handler

        async def generate(request: Any, context: Context) -> AsyncIterator[Any]:
            await self._admit(context)
            async with aclosing(handler.unary_stream(request, context)) as responses:
                async for response in responses:
                    yield response

        return grpc.unary_stream_rpc_method_handler(
            generate, handler.request_deserializer, handler.response_serializer
        )

    async def _admit(self, context: Context) -> None:
        peer = context.peer()
        if peer not in self._calls and len(self._calls) >= self._room.busiest:
            self._room.note_refusal()
            message = f"{self._room.why_full} Try again later, or share a connection."
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, message, _TRAILERS)
        self._calls[peer] += 1
        when_done(lambda: self._release(peer))

    def _release(self, peer: str) -> None:
        self._calls[peer] -= 1
        if not self._calls[peer]:
            del self._calls[peer]
