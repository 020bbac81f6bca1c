"""The HTTP routes. A handler is cancelled the moment that its client leaves."""

import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from importlib.metadata import version
from typing import TypeVar

import msgspec
from aiohttp import HttpVersion11, web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from kvplane.dataplane.frontend.auth.caller import Caller
from kvplane.dataplane.frontend.engine_client import EngineClient
from kvplane.dataplane.frontend.errors import ApiError, Failure, invalid
from kvplane.dataplane.frontend.http.adapter.body import AdaptedBody
from kvplane.dataplane.frontend.http.adapter.reply import ItemReply
from kvplane.dataplane.frontend.http.anthropic import errors as anthropic
from kvplane.dataplane.frontend.http.anthropic.body import CountTokensBody, MessagesBody
from kvplane.dataplane.frontend.http.anthropic.reply import MessageReply
from kvplane.dataplane.frontend.http.openai import tokens
from kvplane.dataplane.frontend.http.openai.chat import ChatBody, ChatModel
from kvplane.dataplane.frontend.http.openai.parsing import Body, ignored_header
from kvplane.dataplane.frontend.http.openai.replies import (
    LAST_EVENT,
    MessageWriter,
    Reply,
    TextWriter,
)
from kvplane.dataplane.frontend.http.openai.requests import CompletionBody
from kvplane.dataplane.frontend.http.openai.tokens import DetokenizeBody, TokenizeBody
from kvplane.dataplane.frontend.http.responses.body import ResponsesBody
from kvplane.dataplane.frontend.http.responses.reply import ResponseReply
from kvplane.dataplane.frontend.http.spec import Route, openapi_document
from kvplane.dataplane.frontend.http.upload import Upload
from kvplane.dataplane.frontend.request import Json
from kvplane.dataplane.frontend.streams import Choices
from kvplane.dataplane.frontend.validation import check_model
from kvplane.dataplane.text.tool_formats import find_tool_style

CALLER = web.RequestKey("caller", Caller)

_Adapted = TypeVar("_Adapted", bound=AdaptedBody)


class Routes:
    """The OpenAPI document names each operation after its handler, so the names are public."""

    def __init__(self, engine: EngineClient, more: Sequence[Route] = ()) -> None:
        self._engine = engine
        self._started = int(time.time())
        style = find_tool_style(engine.tokenizer, engine.settings.tool_call_parser)
        self._model = ChatModel(engine.tokenizer, style)
        self._documented = (
            Route("/health", self.health, returns_json=False),
            Route("/health/live", self.live, returns_json=False),
            Route("/ping", self.ping, returns_json=False),
            Route("/version", self.show_version),
            Route("/load", self.load),
            Route("/metrics", self.metrics, returns_json=False),
            Route("/v1/models", self.list_models),
            Route("/v1/models/{name}", self.retrieve_model),
            Route("/v1/completions", self.create_completion, CompletionBody, streams=True),
            Route("/v1/chat/completions", self.create_chat_completion, ChatBody, streams=True),
            Route("/v1/responses", self.create_response, ResponsesBody, streams=True),
            Route("/v1/messages", self.create_message, MessagesBody, streams=True),
            Route("/v1/messages/count_tokens", self.count_tokens, CountTokensBody),
            Route("/tokenize", self.tokenize, TokenizeBody),
            Route("/detokenize", self.detokenize, DetokenizeBody),
            *more,
        )

    def add_to(self, router: web.UrlDispatcher) -> None:
        for route in (*self._documented, Route("/openapi.json", self.openapi)):
            path = route.path.replace("{name}", "{name:.*}")  # a model's name may have slashes
            router.add_route(route.method, path, route.handler)
        router.add_post("/ping", self.ping)

    async def health(self, request: web.Request) -> web.Response:
        if trouble := self._engine.trouble:
            raise ApiError(Failure.UNAVAILABLE, trouble)
        return web.Response()

    async def live(self, request: web.Request) -> web.Response:
        """A node that loads, drains or has lost its schedulers gains nothing from a restart."""
        if stall := self._engine.stall:
            raise ApiError(Failure.UNAVAILABLE, stall)
        return web.Response()

    async def ping(self, request: web.Request) -> web.Response:
        """SageMaker's name for /health. It takes POST too."""
        return await self.health(request)

    async def show_version(self, request: web.Request) -> web.Response:
        return json_response({"version": version("kvplane")})

    async def load(self, request: web.Request) -> web.Response:
        """How many requests the node has taken and not ended."""
        return json_response({"server_load": self._engine.in_flight})

    async def metrics(self, request: web.Request) -> web.Response:
        text = generate_latest(self._engine.metrics.registry)
        return web.Response(body=text, headers={"content-type": CONTENT_TYPE_LATEST})

    async def openapi(self, request: web.Request) -> web.Response:
        names = self._engine.model_names
        max_logprobs = self._engine.settings.max_logprobs
        return json_response(openapi_document(self._documented, names, max_logprobs))

    async def list_models(self, request: web.Request) -> web.Response:
        cards = [self._card(name) for name in self._engine.model_names]
        return json_response({"object": "list", "data": cards})

    async def retrieve_model(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        if not name:
            return await self.list_models(request)
        check_model(name, self._engine.model_names)
        return json_response(self._card(name))

    async def create_completion(self, request: web.Request) -> web.StreamResponse:
        engine = self._engine
        async with self._upload(request) as upload:
            body = await upload.parse(CompletionBody)
            asked = await upload.convert(body.requests)
            choices = await engine.submit(upload.intake, asked, body.choices_per_prompt)
        await choices.accepted()
        writers = [TextWriter(body, stream, engine.tokenizer) for stream in choices.streams]
        return await self._send(request, body, Reply(body, choices, writers, engine.model_name))

    async def create_chat_completion(self, request: web.Request) -> web.StreamResponse:
        engine = self._engine
        async with self._upload(request) as upload:
            body = await upload.parse(ChatBody)
            asked = await upload.convert(partial(body.chat_request, self._model))
            choices = await engine.submit(upload.intake, [asked], body.choices_per_prompt)
        await choices.accepted()
        writers = [MessageWriter(body, stream, self._model) for stream in choices.streams]
        return await self._send(request, body, Reply(body, choices, writers, engine.model_name))

    async def create_response(self, request: web.Request) -> web.StreamResponse:
        engine = self._engine
        body, choices = await self._start_chat(request, ResponsesBody)
        reply = ResponseReply(body, choices, engine.model_name, engine.tokenizer)
        return await self._send(request, body, reply)

    async def create_message(self, request: web.Request) -> web.StreamResponse:
        body, choices = await self._start_chat(request, MessagesBody)
        return await self._send(request, body, MessageReply(choices, self._engine.model_name))

    async def count_tokens(self, request: web.Request) -> web.Response:
        async with self._upload(request) as upload:
            body = await upload.parse(CountTokensBody)
            check_model(body.model, self._engine.model_names)
            with body.naming_own_fields():
                asked = await upload.convert(partial(body.chat_request, self._model))
                prompts = upload.intake.builder.prompts
                prompt = await prompts.tokens(upload.ticket, asked.prompt, asked.add_special_tokens)
        return _answer(body, {"input_tokens": len(prompt)})

    async def tokenize(self, request: web.Request) -> web.Response:
        async with self._upload(request) as upload:
            body = await upload.parse(TokenizeBody)
            return _answer(
                body, await tokens.tokenize(self._engine, upload, self._model.style, body)
            )

    async def detokenize(self, request: web.Request) -> web.Response:
        async with self._upload(request) as upload:
            body = await upload.parse(DetokenizeBody)
            return _answer(body, await tokens.detokenize(self._engine, upload, body))

    async def _start_chat(
        self, request: web.Request, kind: type[_Adapted]
    ) -> tuple[_Adapted, Choices]:
        async with self._upload(request) as upload:
            body = await upload.parse(kind)
            with body.naming_own_fields():
                asked = await upload.convert(partial(body.chat_request, self._model))
                choices = await self._engine.submit(upload.intake, [asked], n=1)
        with body.naming_own_fields():
            await choices.accepted()
        return body, choices

    @asynccontextmanager
    async def _upload(self, request: web.Request) -> AsyncIterator[Upload]:
        try:
            data = await request.read()
        except web.HTTPRequestEntityTooLarge:
            message = f"The body is over {request.client_max_size} bytes. Shorten the prompt"
            message += ", or send smaller images." if self._engine.settings.image_processor else "."
            raise ApiError(Failure.TOO_LARGE, message) from None
        except web.RequestPayloadError:
            message = "The body's chunked encoding is broken. Check the client."
            raise invalid(None, message) from None
        with self._engine.intake() as intake:
            yield Upload(intake, self._engine.preparer, request[CALLER], data)

    async def _send(
        self, request: web.Request, body: Body, reply: Reply | ItemReply
    ) -> web.StreamResponse:
        """However this ends, the reply's requests end with it."""
        headers = id_headers(request.path, reply.choices.id) | ignored_header(body.ignored)
        try:
            if not reply.streaming:
                return json_response(await reply.whole(), headers=headers)
            await reply.choices.started(self._engine.status_wait_s)
            headers["content-type"] = "text/event-stream; charset=utf-8"
            response = web.StreamResponse(headers=headers)
            if request.version < HttpVersion11:
                response.force_close()  # without chunks, nothing else marks the end
            with suppress(ConnectionError):  # a write can notice before the cancellation comes
                await response.prepare(request)
                await reply.send_events(response.write)
                await response.write_eof(LAST_EVENT if isinstance(reply, Reply) else b"")
            return response
        finally:
            reply.choices.abort()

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


def id_headers(path: str, request_id: str) -> dict[str, str]:
    names = ["x-request-id", "request-id"] if anthropic.has_route(path) else ["x-request-id"]
    return dict.fromkeys(names, request_id)


def _answer(body: Body, answer: Json) -> web.Response:
    return json_response(answer, headers=ignored_header(body.ignored))


def json_response(
    body: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(body),
        status=status,
        headers=headers,
        content_type="application/json",
    )
