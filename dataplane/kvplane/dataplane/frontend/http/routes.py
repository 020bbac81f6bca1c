"""The HTTP routes."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import aclosing

import msgspec
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from kvplane.dataplane.frontend.auth.caller import Caller, identify
from kvplane.dataplane.frontend.auth.credentials import Authenticator
from kvplane.dataplane.frontend.auth.middleware import guard_http, http_rights
from kvplane.dataplane.frontend.engine_client import EngineClient
from kvplane.dataplane.frontend.errors import ApiError, Failure
from kvplane.dataplane.frontend.http import probes
from kvplane.dataplane.frontend.http.openai import tokens
from kvplane.dataplane.frontend.http.openai.chat import ChatBody, ChatModel
from kvplane.dataplane.frontend.http.openai.choices import MessageWriter, TextWriter
from kvplane.dataplane.frontend.http.openai.parsing import SomeBody, parse
from kvplane.dataplane.frontend.http.openai.requests import CompletionBody
from kvplane.dataplane.frontend.http.openai.responses import Reply, error_object, error_of
from kvplane.dataplane.frontend.http.openai.spec import openapi_document
from kvplane.dataplane.frontend.http.openai.tokens import DetokenizeBody, TokenizeBody
from kvplane.dataplane.frontend.request import Json
from kvplane.dataplane.frontend.validation import MAX_BODY_BYTES, check_model
from kvplane.dataplane.text.tool_formats import find_tool_style

_LARGE_BODY_BYTES = 100_000
_MAIN_ROUTES = "/v1/chat/completions", "/v1/completions", "/v1/models", "and those in /openapi.json"


def create_app(engine: EngineClient, authenticator: Authenticator) -> ASGIApp:
    """Completions skip FastAPI's dozen layers, which each token would pass in and out of."""
    routes = _Routes(engine, authenticator)
    everything = _fastapi(engine, routes)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        complete = routes.completions.get(scope["path"])
        if complete is None or scope["method"] != "POST":
            return await everything(scope, receive, send)
        try:
            response = await complete(Request(scope, receive))
        except ApiError as error:
            response = _error_response(error)
        return await response(scope, receive, send)

    return guard_http(app, authenticator)


def _fastapi(engine: EngineClient, routes: "_Routes") -> FastAPI:
    app = FastAPI(openapi_url=None, default_response_class=Response)
    app.include_router(probes.router(engine))
    app.include_router(routes.router())

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi(request: Request) -> Response:
        routes.caller(request)
        return _json(openapi_document(app, engine.model_names, engine.settings.max_logprobs))

    @app.exception_handler(ApiError)
    async def api_error(_: Request, error: ApiError) -> Response:
        return _error_response(error)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        allowed = (error.headers or {}).get("Allow")
        cure = f"Use {allowed}." if allowed else f"The routes are {', '.join(_MAIN_ROUTES)}."
        message = f"{error.detail}: {request.method} {request.url.path}. {cure}"
        kind = "NotFoundError" if error.status_code == 404 else "BadRequestError"
        body = error_object(message, kind, None, error.status_code)
        return _json(body, error.status_code, error.headers)

    return app


class _Routes:
    """Each asks who the caller is before it reads the body."""

    def __init__(self, engine: EngineClient, authenticator: Authenticator) -> None:
        self._authenticator = authenticator
        self._engine, self._started = engine, int(time.time())
        style = find_tool_style(engine.tokenizer, engine.settings.tool_call_parser)
        self._model = ChatModel(engine.tokenizer, style)
        self.completions = {
            "/v1/completions": self.create_completion,
            "/v1/chat/completions": self.create_chat_completion,
        }

    def caller(self, request: Request) -> Caller:
        return identify(http_rights(self._authenticator, request.scope), request.scope["headers"])

    def router(self) -> APIRouter:
        routes = APIRouter(default_response_class=JSONResponse)
        routes.get("/v1/models")(self.list_models)
        routes.get("/v1/models/{name:path}")(self.retrieve_model)
        for path, complete in self.completions.items():
            routes.post(path)(complete)
        routes.post("/tokenize")(self.tokenize)
        routes.post("/detokenize")(self.detokenize)
        return routes

    async def list_models(self, request: Request) -> Response:
        self.caller(request)
        return _json({"object": "list", "data": list(map(self._card, self._engine.model_names))})

    async def retrieve_model(self, request: Request, name: str) -> Response:
        if not name:
            return await self.list_models(request)
        self.caller(request)
        check_model(name, self._engine.model_names)
        return _json(self._card(name))

    async def create_completion(self, request: Request) -> Response:
        engine, caller = self._engine, self.caller(request)
        body = await _body_of(request, CompletionBody)
        requests = body.requests(caller, request.headers.get("x-request-id"))
        choices = await engine.start_choices(requests, body.choices_per_prompt)
        writers = [TextWriter(body, one, engine.tokenizer) for one in choices.streams]
        return _WhileConnected(
            Reply(body, choices, writers, engine.model_name), engine.status_wait_s
        )

    async def create_chat_completion(self, request: Request) -> Response:
        engine, caller = self._engine, self.caller(request)
        body = await _body_of(request, ChatBody)
        asked = body.chat_request(self._model, caller, request.headers.get("x-request-id"))
        choices = await engine.start_choices([asked], body.choices_per_prompt)
        writers = [MessageWriter(body, one, self._model) for one in choices.streams]
        return _WhileConnected(
            Reply(body, choices, writers, engine.model_name), engine.status_wait_s
        )

    async def tokenize(self, request: Request) -> Response:
        self.caller(request)
        body = await _body_of(request, TokenizeBody)
        return _json(await tokens.tokenize(self._engine, self._model.style, body))

    async def detokenize(self, request: Request) -> Response:
        self.caller(request)
        body = await _body_of(request, DetokenizeBody)
        return _json(await tokens.detokenize(self._engine, body))

    def _card(self, name: str) -> Json:
        ready = self._engine.ready
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "kvplane",
            "root": self._engine.model_name,
            "parent": None,
            "max_model_len": ready.max_model_len if ready else None,
        }


class _WhileConnected(Response):
    """Sends a reply, and aborts its requests the moment that the client leaves."""

    def __init__(self, reply: Reply, status_wait_s: float) -> None:
        super().__init__()
        self._reply, self._status_wait_s = reply, status_wait_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def abort_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self._reply.choices.abort()

        watcher = asyncio.create_task(abort_on_disconnect())
        try:
            await self._respond(scope, receive, send)
        except ApiError as error:
            await _error_response(error)(scope, receive, send)
        finally:
            watcher.cancel()
            self._reply.choices.abort()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply, headers = self._reply, {"x-request-id": self._reply.choices.id}
        if not reply.streams:
            await _json(await reply.whole(), 200, headers)(scope, receive, send)
            return
        await reply.choices.started(self._status_wait_s)
        async with aclosing(reply.events()) as events:
            await StreamingResponse(events, 200, headers, "text/event-stream").stream_response(send)


async def _body_of(request: Request, kind: type[SomeBody]) -> SomeBody:
    """A large one is parsed on a thread, so that streams get turns between the steps."""
    if len(data := await _read_body(request)) < _LARGE_BODY_BYTES:
        return parse(kind, data)
    return await asyncio.to_thread(parse, kind, data)


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                message = f"The body is over {MAX_BODY_BYTES} bytes. Shorten the prompt."
                raise ApiError(Failure.TOO_LARGE, message)
    except ClientDisconnect:
        raise ApiError(Failure.CANCELLED, "The client left while sending.") from None
    return bytes(body)


def _json(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def _error_response(error: ApiError) -> Response:
    headers = error.headers
    if error.failure is Failure.UNAVAILABLE:
        headers["connection"] = "close"  # or the retry would come to this node again
    return _json(error_of(error), error.failure.http_status, headers)
