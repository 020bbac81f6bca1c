"""Guards the gRPC port: a method is closed to strangers unless it is named here."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

import grpc

from kvplane.common.access import HEALTH_CHECK
from kvplane.dataplane.frontend.auth.credentials import Authenticator
from kvplane.dataplane.frontend.errors import ApiError
from kvplane.dataplane.frontend.grpc.calls import Context, write
from kvplane.dataplane.protocol import router_link

_OPEN_METHODS = frozenset({HEALTH_CHECK, "/grpc.health.v1.Health/Watch"})
_SELF_GUARDED = f"/{router_link.SERVICE}/"  # its methods ask for more than an API key

# By whether the requests are a stream, and whether the responses are.
_KINDS: dict[tuple[bool, bool], tuple[str, Callable[..., Any]]] = {
    (False, False): ("unary_unary", grpc.unary_unary_rpc_method_handler),
    (False, True): ("unary_stream", grpc.unary_stream_rpc_method_handler),
    (True, False): ("stream_unary", grpc.stream_unary_rpc_method_handler),
    (True, True): ("stream_stream", grpc.stream_stream_rpc_method_handler),
}


class Guard(grpc.aio.ServerInterceptor):
    """An interceptor sees neither address nor certificate, so the check goes into the handler."""

    def __init__(self, authenticator: Authenticator) -> None:
        self._authenticator = authenticator

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        handler = await continuation(handler_call_details)
        if handler_call_details.method in _OPEN_METHODS:
            return handler
        if handler and handler_call_details.method.startswith(_SELF_GUARDED):
            return handler
        handler = handler or grpc.stream_stream_rpc_method_handler(_unimplemented)
        name, new_handler = _KINDS[handler.request_streaming, handler.response_streaming]
        guarded = self._guarded(getattr(handler, name))
        return new_handler(guarded, handler.request_deserializer, handler.response_serializer)

    def _guarded(self, behave: Callable[[Any, Context], Any]) -> Callable[[Any, Context], Any]:
        async def guarded(request: Any, context: Context) -> Any:
            try:
                self._authenticator.grpc_rights(context)
            except ApiError as error:
                await context.abort(error.failure.grpc_status, str(error))
            answer = behave(request, context)
            if not inspect.isasyncgen(answer):
                return await answer if inspect.isawaitable(answer) else answer
            async with aclosing(answer) as responses:
                async for response in responses:
                    await write(context, response)
            return None

        return guarded


def _unimplemented(_: Any, context: Any) -> Any:
    return context.abort(grpc.StatusCode.UNIMPLEMENTED, "There is no such method.")
