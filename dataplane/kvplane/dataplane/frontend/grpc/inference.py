"""`kvplane.v1.Inference`, the node's own gRPC service."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing

import grpc

from kvplane.dataplane.frontend.auth.caller import Caller, Claims
from kvplane.dataplane.frontend.auth.credentials import Authenticator
from kvplane.dataplane.frontend.engine_client import EngineClient
from kvplane.dataplane.frontend.errors import invalid
from kvplane.dataplane.frontend.grpc.calls import (
    Context,
    answering,
    common_fields,
    optional,
    sampling_of,
    start,
    timeout_ms,
)
from kvplane.dataplane.frontend.images.attachments import Attached, Attachments
from kvplane.dataplane.frontend.request import Chat, GenerationRequest, Prompt
from kvplane.dataplane.frontend.streams import Delta, TokenStream
from kvplane.dataplane.protocol.sampling import Logprobs
from kvplane.v1 import inference_pb2 as pb
from kvplane.v1 import inference_pb2_grpc

SERVICE = pb.DESCRIPTOR.services_by_name["Inference"].full_name


def add_service(
    server: grpc.aio.Server, engine: EngineClient, authenticator: Authenticator
) -> None:
    inference_pb2_grpc.add_InferenceServicer_to_server(_Inference(engine, authenticator), server)


class _Inference(inference_pb2_grpc.InferenceServicer):
    def __init__(self, engine: EngineClient, authenticator: Authenticator) -> None:
        self._engine = engine
        self._authenticator = authenticator

    async def Generate(
        self, request: pb.GenerateRequest, context: Context
    ) -> AsyncIterator[pb.GenerateResponse]:
        async with answering(self._authenticator, context) as caller:
            asked = _generation_request(request, context, caller)
            choices = await start(self._engine, asked, request.n, context)
            begun: set[int] = set()
            async with aclosing(choices.deltas()) as deltas:
                async for delta in deltas:
                    yield _response(choices.streams[delta.index], delta, delta.index not in begun)
                    begun.add(delta.index)


def _generation_request(
    request: pb.GenerateRequest, context: Context, caller: Caller
) -> GenerationRequest:
    return GenerationRequest(
        prompt=_prompt(request),
        model=request.model,
        **common_fields(request),
        sampling=sampling_of(request),
        skip_special_tokens=optional(request, "skip_special_tokens") is not False,
        cache_salt=request.cache_salt,
        timeout_ms=timeout_ms(context, optional(request, "timeout_ms")),
        alias=request.request_id,
        claims=Claims(
            tenant=request.tenant, priority=request.priority, service_tier=request.service_tier
        ),
        caller=caller,
    )


def _prompt(request: pb.GenerateRequest) -> Prompt:
    match request.WhichOneof("prompt"):
        case "text":
            return request.text
        case "token_ids":
            return list(request.token_ids.ids)
        case "chat":
            return _chat(request.chat)
    raise invalid("prompt", "There is no prompt. Set text, token_ids or chat.")


def _chat(chat: pb.Chat) -> Chat:
    attachments = Attachments()
    messages = []
    for message in chat.messages:
        parts = [_part(part, attachments) for part in message.parts]
        opening = [message.content] if message.content else []
        messages.append({"role": message.role, "content": attachments.content([*opening, *parts])})
    return Chat(messages, attachments=attachments if attachments.images else None)


def _part(part: pb.ContentPart, attachments: Attachments) -> str | Attached:
    match part.WhichOneof("part"):
        case "text":
            return part.text
        case "image":
            return attachments.add(part.image)
        case "image_url":
            return attachments.add(part.image_url)
    raise invalid("messages", "A part is empty. Set its text, image or image_url.")


def _response(stream: TokenStream, delta: Delta, first: bool) -> pb.GenerateResponse:
    response = pb.GenerateResponse(
        id=stream.id,
        index=delta.index,
        text=delta.text,
        token_ids=delta.token_ids,
        logprobs=_logprobs(delta.token_ids, delta.logprobs),
        finish_reason=delta.finish_reason or "",
    )
    if first:
        scored = _logprobs(stream.prompt[1:], stream.prompt_logprobs)
        response.prompt_logprobs.extend(scored)
    if delta.finish_reason:
        response.usage.prompt_tokens = len(stream.prompt)
        response.usage.completion_tokens = len(stream.tokens)
        response.usage.cached_tokens = stream.cached_tokens
    if isinstance(delta.stop_reason, str):
        response.stop_string = delta.stop_reason
    elif delta.stop_reason is not None:
        response.stop_token_id = delta.stop_reason
    return response


def _logprobs(tokens: Sequence[int], entries: list[Logprobs]) -> Iterator[pb.TokenLogprobs]:
    """There are no entries unless they were asked for."""
    for token, entry in zip(tokens, entries, strict=False):
        yield pb.TokenLogprobs(
            token_id=token,
            logprob=entry.logprob,
            top_token_ids=entry.top_ids,
            top_logprobs=entry.top_logprobs,
        )
