"""OpenAI's response objects, whole or as server-sent events."""

import time
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from kvplane.dataplane.api.errors import ApiError
from kvplane.dataplane.api.generation import Delta, Generation
from kvplane.dataplane.api.openai_requests import Body, ChatBody

Json = dict[str, Any]


def error_object(message: str, kind: str, param: str | None, status: int) -> Json:
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def error_of(error: ApiError) -> Json:
    failure = error.failure
    return error_object(str(error), failure.openai_type, error.param, failure.http_status)


class Reply:
    def __init__(self, body: Body, generation: Generation, model_name: str) -> None:
        self._body, self._generation = body, generation
        self._chat = isinstance(body, ChatBody)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._envelope = {
            "id": generation.id,
            "object": kind if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }

    async def whole(self) -> Json:
        return self._object(await self._generation.whole(), first=True) | {"usage": self._usage()}

    async def events(self) -> AsyncIterator[bytes]:
        first = True
        try:
            async for delta in self._generation.deltas():
                yield _event(self._object(delta, first))
                first = False
            if self._body.stream_options and self._body.stream_options.include_usage:
                yield _event(self._envelope | {"choices": [], "usage": self._usage()})
        except ApiError as error:
            yield _event(error_of(error))
        yield b"data: [DONE]\n\n"

    def _object(self, delta: Delta, first: bool) -> Json:
        choice: Json = {"index": 0, "logprobs": None, "finish_reason": delta.finish_reason}
        whole = self._envelope | {"choices": [choice]}
        if self._chat:
            role = {"role": "assistant"} if first else {}
            choice["delta" if self._body.stream else "message"] = role | {"content": delta.text}
        else:
            choice["text"] = delta.text
        if self._body.return_token_ids:
            choice["token_ids"] = delta.token_ids
            if first:  # where vLLM puts them
                holder = whole if self._chat else choice
                holder["prompt_token_ids"] = self._generation.prompt.tolist()
        return whole

    def _usage(self) -> Json:
        prompt, output = len(self._generation.prompt), len(self._generation.tokens)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": self._generation.cached_tokens},
        }


def _event(payload: Json) -> bytes:
    return b"data: " + msgspec.json.encode(payload) + b"\n\n"
