"""OpenAI's response objects, whole or as server-sent events."""

import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

import msgspec

from kvplane.dataplane.frontend.errors import ApiError
from kvplane.dataplane.frontend.http.openai.chat import ChatBody
from kvplane.dataplane.frontend.http.openai.choices import ChoiceWriter
from kvplane.dataplane.frontend.http.openai.requests import SamplingBody, StreamOptions
from kvplane.dataplane.frontend.request import Json
from kvplane.dataplane.frontend.streams import Choices


def error_object(message: str, kind: str, param: str | None, status: int) -> Json:
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def error_of(error: ApiError) -> Json:
    failure = error.failure
    return error_object(str(error), failure.openai_type, error.param, failure.http_status)


class Reply:
    def __init__(
        self, body: SamplingBody, choices: Choices, writers: Sequence[ChoiceWriter], model: str
    ) -> None:
        self.choices, self.streams = choices, bool(body.stream)
        self._writers, self._options = writers, body.stream_options or StreamOptions()
        self._scores_prompt = body.prompt_logprobs is not None
        self._chat = chat = isinstance(body, ChatBody)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._envelope = {
            "id": choices.id,
            "object": kind if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._once: Json = {}
        if chat and body.return_token_ids:  # where vLLM puts them
            self._once["prompt_token_ids"] = choices.streams[0].prompt.tolist()

    async def whole(self) -> Json:
        parts: list[list[Json]] = [[] for _ in self._writers]
        async with aclosing(self.choices.deltas()) as deltas:
            async for index, delta in deltas:
                parts[index].append(await self._writers[index].write(delta))
        choices = [
            {"index": index} | writer.whole(parts[index])
            for index, writer in enumerate(self._writers)
        ]
        if self._scores_prompt:
            holders = [self._once] if self._chat else choices  # where vLLM puts them
            for holder, writer in zip(holders, self._writers, strict=False):
                holder.update(await writer.prompt_logprobs())
        return self._envelope | self._once | {"choices": choices, "usage": self._usage()}

    async def events(self) -> AsyncGenerator[bytes]:
        # OpenAI's client needs each choice opened in order, by a chunk without logprobs. These go
        # with the first token, since benchmarks take the first chunk for it.
        openings = b"".join(
            self._chunk(index, opening, self._once if index == 0 else {})
            for index, writer in enumerate(self._writers)
            if (opening := writer.opening())
        )
        try:
            async with aclosing(self.choices.deltas()) as deltas:
                async for index, delta in deltas:
                    yield openings + self._chunk(index, await self._writers[index].write(delta), {})
                    openings = b""
            if self._options.include_usage:
                yield _event(self._envelope | {"choices": [], "usage": self._usage()})
        except ApiError as error:
            yield _event(error_of(error))
        yield b"data: [DONE]\n\n"

    def _chunk(self, index: int, choice: Json, more: Json) -> bytes:
        chunk = self._envelope | more | {"choices": [{"index": index} | choice]}
        if self._options.include_usage:
            chunk["usage"] = self._usage() if self._options.continuous_usage_stats else None
        return _event(chunk)

    def _usage(self) -> Json:
        usage = self.choices.prompt_usage
        output = sum(writer.tokens_written for writer in self._writers)
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": output,
            "total_tokens": usage.prompt_tokens + output,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }


def _event(payload: Json) -> bytes:
    return b"data: " + msgspec.json.encode(payload) + b"\n\n"
