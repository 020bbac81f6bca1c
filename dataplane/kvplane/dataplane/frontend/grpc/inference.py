"""`kvplane.v1.Inference`, the node's own gRPC service."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing

import grpc

from kvplane.dataplane.frontend.auth.caller import Caller, Claims
from kvplane.dataplane.frontend.engine_client import EngineClient
from kvplane.dataplane.frontend.errors import invalid
from kvplane.dataplane.frontend.grpc.calls import (
    Context,
    answering,
    common_fields,
    optional,
    start,
    timeout_ms,
)
from kvplane.dataplane.frontend.request import Chat, GenerationRequest, Prompt
from kvplane.dataplane.frontend.streams import Delta, Generation
from kvplane.dataplane.protocol.sampling import Logprobs
from kvplane.v1 import inference_pb2 as pb
from kvplane.v1 import inference_pb2_grpc

SERVICE = pb.DESCRIPTOR.services_by_name["Inference"].full_name


def add_service(server: grpc.aio.Server, node: EngineClient) -> None:
    inference_pb2_grpc.add_InferenceServicer_to_server(_Inference(node), server)


class _Inference(inference_pb2_grpc.InferenceServicer):
    def __init__(self, node: EngineClient) -> None:
        self._node = node

    async def Generate(
        self, request: pb.GenerateRequest, context: Context
    ) -> AsyncIterator[pb.GenerateResponse]:
        async with answering(self._node, context) as caller:
            wanted = _generation_request(request, context, caller)
            choices = await start(self._node, wanted, request.n, context)
            begun: set[int] = set()
            async with aclosing(choices.deltas()) as deltas:
                async for index, delta in deltas:
                    yield _response(choices.generations[index], index, delta, index not in begun)
                    begun.add(index)


def _generation_request(
    request: pb.GenerateRequest, context: Context, caller: Caller
) -> GenerationRequest:
    return GenerationRequest(
        prompt=_prompt(request),
        model=request.model,
        **common_fields(request),
        top_k=request.top_k or None,
        top_p=optional(request, "top_p"),
        min_p=optional(request, "min_p"),
        repetition_penalty=optional(request, "repetition_penalty"),
        skip_special_tokens=optional(request, "skip_special_tokens") is not False,
        cache_salt=request.cache_salt,
        timeout_ms=timeout_ms(context, optional(request, "timeout_ms")),
        alias=request.request_id,
        claims=Claims(request.tenant, request.priority, request.service_tier),
        caller=caller,
    )


def _prompt(request: pb.GenerateRequest) -> Prompt:
    match request.WhichOneof("prompt"):
        case "text":
            return request.text
        case "token_ids":
            return list(request.token_ids.ids)
        case "chat":
            return Chat([{"role": m.role, "content": m.content} for m in request.chat.messages])
    raise invalid("prompt", "There is no prompt. Set text, token_ids or chat.")


def _response(generation: Generation, index: int, delta: Delta, first: bool) -> pb.GenerateResponse:
    response = pb.GenerateResponse(
        id=generation.id,
        index=index,
        text=delta.text,
        token_ids=delta.token_ids,
        logprobs=_logprobs(delta.token_ids, delta.logprobs),
        finish_reason=delta.finish_reason or "",
    )
    if first:
        scored = _logprobs(generation.prompt[1:], generation.prompt_logprobs)
        response.prompt_logprobs.extend(scored)
    if delta.finish_reason:
        response.usage.prompt_tokens = len(generation.prompt)
        response.usage.completion_tokens = len(generation.tokens)
        response.usage.cached_tokens = generation.cached_tokens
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
