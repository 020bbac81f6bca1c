"""vLLM's GenerateRequest as ours, and our output as its responses."""

from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing

from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from kvplane.dataplane.frontend.auth.caller import Caller
from kvplane.dataplane.frontend.errors import ApiError, Failure, invalid
from kvplane.dataplane.frontend.grpc.calls import Context, common_fields, sampling_of, timeout_ms
from kvplane.dataplane.frontend.grpc.vllm_engine import media
from kvplane.dataplane.frontend.request import GenerationRequest
from kvplane.dataplane.frontend.streams import Choices, Delta, TokenStream
from kvplane.dataplane.protocol.sampling import Logprobs

_NO_TRANSFER = "This node transfers no KV. Run the gateway without prefill and decode workers."
_UNSUPPORTED = {
    "extra_mm_inputs": media.ONLY_IMAGES,
    "kv_transfer_params": _NO_TRANSFER,
    "kv_transfer_params_json": _NO_TRANSFER,
    "data_parallel_rank": "This node has only rank 0. Send to another node instead.",
}


def generation_request(
    request: pb.GenerateRequest, context: Context, caller: Caller
) -> GenerationRequest:
    params = request.sampling_params
    for field, value in (*request.ListFields(), *params.ListFields()):
        if value and field.name in _UNSUPPORTED:
            raise invalid(field.name, f"{field.name} is not supported. {_UNSUPPORTED[field.name]}")
    if not request.WhichOneof("input"):
        raise invalid("prompt", "There is no prompt. Set tokenized or text.")
    return GenerationRequest(
        prompt=media.prompt_of(request),
        **common_fields(params),
        # A 0 in these two keeps every token. In the others it asks for the default.
        sampling={"top_k": 0, "min_p": 0.0} | sampling_of(params),
        skip_special_tokens=params.skip_special_tokens,
        detokenize=False,
        stream=request.stream,
        timeout_ms=timeout_ms(context),
        alias=request.request_id,
        caller=caller,
    )


async def responses(choices: Choices, streaming: bool) -> AsyncIterator[pb.GenerateResponse]:
    """Each choice ends with one `complete`, even an aborted one."""
    sent = dict.fromkeys(range(len(choices.streams)), 0)  # tokens of each unfinished choice
    try:
        async with aclosing(choices.deltas()) as deltas:
            async for delta in deltas:
                index = delta.index
                stream = choices.streams[index]
                if streaming and delta.token_ids:
                    yield _chunk(stream, delta, first=not sent[index])
                sent[index] += len(delta.token_ids)
                if delta.finish_reason:
                    yield _complete(stream, sent.pop(index), delta, streaming)
    except ApiError as error:
        if error.failure is not Failure.CANCELLED:
            raise
        for index, count in sent.items():
            stream = choices.streams[index]
            made = count if streaming else len(stream.tokens)
            last = Delta(index=index, text="", token_ids=[], finish_reason="abort")
            yield _complete(stream, made, last, streaming)


def aborted_before_its_start(index: int) -> pb.GenerateResponse:
    return pb.GenerateResponse(complete=pb.GenerateComplete(index=index, finish_reason="abort"))


def _chunk(stream: TokenStream, delta: Delta, first: bool) -> pb.GenerateResponse:
    chunk = pb.GenerateStreamChunk(
        index=stream.index,
        token_ids=delta.token_ids,
        prompt_tokens=len(stream.prompt),
        completion_tokens=len(delta.token_ids),
        output_logprobs=_of_output(delta.token_ids, delta.logprobs),
        input_logprobs=_of_prompt(stream) if first else None,
    )
    return pb.GenerateResponse(chunk=chunk)


def _complete(stream: TokenStream, count: int, last: Delta, streaming: bool) -> pb.GenerateResponse:
    tokens = stream.tokens[:count]
    complete = pb.GenerateComplete(
        index=stream.index,
        output_ids=tokens,
        finish_reason=last.finish_reason,
        prompt_tokens=len(stream.prompt),
        completion_tokens=count,
        cached_tokens=stream.cached_tokens,
        output_logprobs=None if streaming else _of_output(tokens, stream.logprobs[:count]),
        input_logprobs=_of_prompt(stream),
    )
    if isinstance(last.stop_reason, str):
        complete.matched_stop_str = last.stop_reason
    elif last.stop_reason is not None:
        complete.matched_token_id = last.stop_reason
    return pb.GenerateResponse(complete=complete)


def _of_output(tokens: list[int], logprobs: Sequence[Logprobs]) -> pb.OutputLogProbs | None:
    if not logprobs:
        return None
    return pb.OutputLogProbs(
        token_ids=tokens,
        token_logprobs=[entry.logprob for entry in logprobs],
        top_logprobs=map(_top, logprobs),
    )


def _of_prompt(stream: TokenStream) -> pb.InputLogProbs | None:
    """Nothing comes before the first token, so its entries are empty."""
    if stream.request.prompt_logprobs is None or not stream.tokens:
        return None
    logprobs = stream.prompt_logprobs
    values = (pb.InputTokenLogProb(value=entry.logprob) for entry in logprobs)
    return pb.InputLogProbs(
        token_ids=stream.prompt.tolist(),
        token_logprobs=[pb.InputTokenLogProb(), *values],
        top_logprobs=[pb.TopLogProbs(), *map(_top, logprobs)],
    )


def _top(entry: Logprobs) -> pb.TopLogProbs:
    return pb.TopLogProbs(token_ids=entry.top_ids, values=entry.top_logprobs)
