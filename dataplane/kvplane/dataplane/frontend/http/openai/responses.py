"""OpenAI's response objects, whole or as server-sent events."""

import time
from collections.abc import Awaitable, Callable, Sequence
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
        self.choices = choices
        self.streaming = bool(body.stream)
        self._writers = writers
        options = body.stream_options or StreamOptions()
        self._include_usage = options.include_usage
        self._continuous_usage = options.continuous_usage_stats
        self._scores_prompt = body.prompt_logprobs is not None
        self._chat = isinstance(body, ChatBody)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._envelope = {
            "id": choices.id,
            "object": kind if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._once: Json = {}
        if self._chat and body.return_token_ids:  # where vLLM puts them
            self._once["prompt_token_ids"] = choices.streams[0].prompt.tolist()

    async def whole(self) -> Json:
        parts: list[list[Json]] = [[] for _ in self._writers]
        async with aclosing(self.choices.deltas()) as deltas:
            async for delta in deltas:
                parts[delta.index].append(await self._writers[delta.index].write(delta))
        choices = [writer.whole(own) for writer, own in zip(self._writers, parts, strict=True)]
        if self._scores_prompt:
            holders = [self._once] if self._chat else choices  # where vLLM puts them
            for holder, writer in zip(holders, self._writers, strict=False):
                holder.update(await writer.prompt_logprobs())
        return self._envelope | self._once | {"choices": choices, "usage": self._usage()}

    async def send_events(self, send: Callable[[bytes], Awaitable[None]]) -> None:
        # OpenAI's client needs each choice opened in order, by a chunk without logprobs. These go
        # with the first token, since benchmarks take the first chunk for it.
        openings = b"".join(
            self._chunk(opening, self._once if index == 0 else {})
            for index, writer in enumerate(self._writers)
            if (opening := writer.opening())
        )
        try:
            async with aclosing(self.choices.deltas()) as deltas:
                async for delta in deltas:
                    choice = await self._writers[delta.index].write(delta)
                    await send(openings + self._chunk(choice, {}))
                    openings = b""
            if self._include_usage:
                await send(_event(self._envelope | {"choices": [], "usage": self._usage()}))
        except ApiError as error:
            await send(_event(error_of(error)))
        await send(b"data: [DONE]\n\n")

    def _chunk(self, choice: Json, more: Json) -> bytes:
        chunk = {**self._envelope, **more, "choices": [choice]}
        if self._include_usage:
            chunk["usage"] = self._usage() if self._continuous_usage else None
        return _event(chunk)

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = self.choices.first_of_each_prompt
        prompt_tokens = sum(len(stream.prompt) for stream in firsts)
        cached_tokens = sum(stream.cached_tokens for stream in firsts)
        output_tokens = sum(writer.tokens_written for writer in self._writers)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }


def _event(payload: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(payload)
