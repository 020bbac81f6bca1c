"""Guards a whole port: a route or RPC is closed to strangers unless it is named here."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

import grpc
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from kvplane.common.access import HEALTH_CHECK
from kvplane.dataplane.frontend.auth.credentials import Authenticator, Rights
from kvplane.dataplane.frontend.errors import ApiError
from kvplane.dataplane.frontend.http.openai.responses import error_of

HEALTH_PATHS = frozenset({"/health", "/health/live"})
HEALTH_METHODS = frozenset({HEALTH_CHECK, "/grpc.health.v1.Health/Watch"})

CERTIFICATE = "kvplane.certificate"
"""In a request's ASGI state: its client's verified certificate."""

Context = grpc.aio.ServicerContext[Any, Any]

# By whether the requests are a stream, and whether the responses are.
_KINDS: dict[tuple[bool, bool], tuple[str, Callable[..., Any]]] = {
    (False, False): ("unary_unary", grpc.unary_unary_rpc_method_handler),
    (False, True): ("unary_stream", grpc.unary_stream_rpc_method_handler),
    (True, False): ("stream_unary", grpc.stream_unary_rpc_method_handler),
    (True, True): ("stream_stream", grpc.stream_stream_rpc_method_handler),
}


def http_rights(authenticator: Authenticator, scope: Scope) -> Rights:
    authorization = dict(scope["headers"]).get(b"authorization", b"").decode("latin-1")
    return authenticator.http_rights(authorization, scope.get("state", {}).get(CERTIFICATE))


def guard_http(app: ASGIApp, authenticator: Authenticator) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["path"] not in HEALTH_PATHS:
                http_rights(authenticator, scope)
        except ApiError as error:
            challenge = {"www-authenticate": "Bearer"}
            refusal = JSONResponse(error_of(error), error.failure.http_status, challenge)
            await refusal(scope, receive, send)
        else:
            await app(scope, receive, send)

    return app if authenticator.is_open else guarded


def guard_grpc(authenticator: Authenticator) -> list[grpc.aio.ServerInterceptor]:
    return [] if authenticator.is_open else [_Guard(authenticator)]


class _Guard(grpc.aio.ServerInterceptor):
    """An interceptor sees neither address nor certificate, so the check goes into the handler."""

    def __init__(self, authenticator: Authenticator) -> None:
        self._authenticator = authenticator

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        handler = await continuation(handler_call_details)
        if handler_call_details.method in HEALTH_METHODS:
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
                    await context.write(response)
            return None

        return guarded


def _unimplemented(_: Any, context: Any) -> Any:
    return context.abort(grpc.StatusCode.UNIMPLEMENTED, "There is no such method.")
