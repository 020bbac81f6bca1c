"""A request in flight, as its client sees it."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial

import msgspec

from kvplane.dataplane.frontend.errors import FAILURE_OF, ApiError
from kvplane.dataplane.frontend.request import GenerationRequest
from kvplane.dataplane.protocol.messages import Abort, Command, Delivered, Ended
from kvplane.dataplane.protocol.sampling import Logprobs
from kvplane.dataplane.protocol.submission import Outcome, Submission
from kvplane.dataplane.text.detokenizer import Detokenizer
from kvplane.dataplane.text.tokenizer import Tokenizer

# A slow reader's backlog goes out in pieces, with a turn for the other streams between them.
_MOST_TOKENS_PER_DELTA = 64
_UNSTREAMED_AT_A_TIME = 256
_SLOW_READER_NS = 250_000_000
# A client's timer runs out before ours. gRPC rounds a timeout up by as much as 1%, and sends an
# earlier call's in its place if that is under 3% longer. Ours also starts after the transit.
_OVERSTATED_PERCENT = 5
_TRANSIT_NS = 250_000_000


def is_at_deadline(submission: Submission, now_ns: int) -> bool:
    """Whether a client that leaves now has run out of time, rather than changed its mind."""
    if submission.deadline_ns is None:
        return False
    timeout_ns = submission.deadline_ns - submission.arrived_ns
    margin_ns = min(timeout_ns * _OVERSTATED_PERCENT // 100 + _TRANSIT_NS, timeout_ns // 2)
    return now_ns >= submission.deadline_ns - margin_ns


class Delta(msgspec.Struct, frozen=True):
    text: str
    token_ids: list[int]
    finish_reason: str | None  # on the last delta only
    logprobs: list[Logprobs] = []  # one for each token, if asked for
    stop_reason: str | int | None = None  # the request's own stop string or token, if one came


class TokenStream:
    def __init__(
        self,
        request: GenerationRequest,
        submission: Submission,
        tokenizer: Tokenizer,
        send: Callable[[Command], None],
    ) -> None:
        self.request, self.submission = request, submission
        self.id = submission.id
        self.prompt = memoryview(submission.prompt).cast("i")
        # Only ids are kept for a client that reads slowly, so max_tokens bounds its memory.
        self.tokens: list[int] = []
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] = []  # from its second token; set by the first delta
        self.first_token_ns = self.last_token_ns = 0
        self.end: Ended | None = None
        self._accepted = False
        self._tokenizer, self._send = tokenizer, send
        self._changed = asyncio.Event()
        self._piece = _MOST_TOKENS_PER_DELTA if request.stream else _UNSTREAMED_AT_A_TIME
        self._wake_at = 0  # how many tokens the reader waits for

    def note_accepted(self) -> None:
        self._accepted = True
        self._changed.set()

    def note_token(self, token: int, now_ns: int) -> None:
        self.tokens.append(token)
        self.last_token_ns = now_ns
        if len(self.tokens) >= self._wake_at:
            self._changed.set()
        if not self.first_token_ns:
            self.first_token_ns = now_ns

    def note_end(self, end: Ended) -> None:
        self.end = end
        self._changed.set()

    def abort(self) -> None:
        """Free the request's place and KV. It does nothing once the request has ended."""
        if self.end:
            return
        if is_at_deadline(self.submission, time.monotonic_ns()):
            self._send(Abort(self.id, Outcome.EXPIRED, "The client left at its deadline."))
        else:
            self._send(Abort(self.id))

    async def accepted(self) -> None:
        """Wait until the engine has queued the request. Raise ApiError if it will not."""
        await self._changed.wait()
        if not self._accepted:
            self._raise_if_failed()

    async def started(self, timeout_s: float) -> None:
        """Wait a while for the first token. Raise ApiError if the request ends without one."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._until(1)
        if not self.tokens:
            self._raise_if_failed()

    async def deltas(self) -> AsyncGenerator[Delta]:
        """Yield output as it comes. Raise ApiError if it ends other than by stop or length."""
        detokenizer, sent = self._detokenizer(), 0
        at_a_time = 1 if self.request.stream else self._piece
        try:
            while True:
                await self._until(sent + at_a_time)
                if sent == len(self.tokens):
                    self._raise_if_failed()
                delta = self._delta(detokenizer, sent)
                sent += len(delta.token_ids)
                yield delta
                if delta.finish_reason:
                    return
                if len(self.tokens) - sent >= self._piece:
                    await asyncio.sleep(0)
        finally:
            self._report_slow_reader()

    async def whole(self) -> Delta:
        deltas = [delta async for delta in self.deltas()]
        text = "".join(delta.text for delta in deltas)
        last = deltas[-1]
        return Delta(text, self.tokens, last.finish_reason, self.logprobs, last.stop_reason)

    @property
    def cached_tokens(self) -> int:
        return self.end.cached_tokens if self.end else 0

    async def _until(self, tokens: int) -> None:
        """Wait for so many tokens in all, or for the end."""
        self._wake_at = tokens
        while len(self.tokens) < tokens and not self.end:
            self._changed.clear()
            await self._changed.wait()

    def _detokenizer(self) -> Detokenizer | None:
        request = self.request
        if not (request.detokenize or request.stop):
            return None
        return Detokenizer(
            partial(self._tokenizer.decode, skip_special_tokens=request.skip_special_tokens),
            self.prompt,
            request.stop,
            self.submission.sampling.min_tokens,
            request.include_stop_str_in_output,
        )

    def _delta(self, detokenizer: Detokenizer | None, sent: int) -> Delta:
        span = slice(sent, sent + self._piece)
        tokens, logprobs = self.tokens[span], self.logprobs[span]
        shown, hidden = tokens, self.submission.stop_token_ids
        if not (hidden.isdisjoint(tokens) or self.request.include_stop_str_in_output):
            shown = [token for token in tokens if token not in hidden]
        text = detokenizer.push_all(shown) if detokenizer else ""
        if span.stop < len(self.tokens) or not self.end or self.end.outcome in FAILURE_OF:
            return Delta(text, tokens, None, logprobs)
        text += detokenizer.finish() if detokenizer else ""
        return Delta(text, tokens, self.end.outcome.value, logprobs, self._stop_reason(detokenizer))

    def _report_slow_reader(self) -> None:
        ended_ns = self.end and self.end.ended_ns
        if ended_ns and (lag_ns := time.monotonic_ns() - ended_ns) > _SLOW_READER_NS:
            self._send(Delivered(self.id, lag_ns))

    def _stop_reason(self, detokenizer: Detokenizer | None) -> str | int | None:
        if self.tokens and self.tokens[-1] in self.request.stop_token_ids:
            return self.tokens[-1]
        return detokenizer.stopped if detokenizer else None

    def _raise_if_failed(self) -> None:
        if self.end and (failure := FAILURE_OF.get(self.end.outcome)):
            message = self.end.detail or failure.name.lower()
            if self.end.quote:
                message += f" The cause: {self.end.quote}"
            raise ApiError(failure, message, None, self.id, self.end.retry_after_s)


@dataclass(frozen=True)
class PromptUsage:
    """A prompt counts once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int


class Choices:
    def __init__(self, streams: list[TokenStream], n: int) -> None:
        """`generations` has the first prompt's `n` choices, then the second's, and so on."""
        self.streams, self.id = streams, streams[0].id
        self._first_of_each_prompt = streams[::n]

    def abort(self) -> None:
        for stream in self.streams:
            stream.abort()

    async def started(self, timeout_s: float) -> None:
        """Wait a while for each first token. Raise ApiError if a choice ends without one."""
        deadline = time.monotonic() + timeout_s
        for stream in self.streams:
            await stream.started(deadline - time.monotonic())

    async def deltas(self) -> AsyncGenerator[tuple[int, Delta]]:
        """Yield each choice's index and output as it comes, or raise the first ApiError."""
        if len(self.streams) == 1:
            async with aclosing(self.streams[0].deltas()) as deltas:
                async for delta in deltas:
                    yield 0, delta
            return
        # With no room to spare, so that a slow reader's backlog stays as token ids.
        merged: asyncio.Queue[tuple[int, Delta] | Exception] = asyncio.Queue(1)

        async def forward(index: int, stream: TokenStream) -> None:
            try:
                async with aclosing(stream.deltas()) as deltas:
                    async for delta in deltas:
                        await merged.put((index, delta))
            except Exception as error:
                await merged.put(error)

        tasks = [asyncio.create_task(forward(*pair)) for pair in enumerate(self.streams)]
        try:
            unfinished = len(tasks)
            while unfinished:
                if isinstance(item := await merged.get(), Exception):
                    raise item
                unfinished -= item[1].finish_reason is not None
                yield item
        finally:
            self.abort()
            for task in tasks:
                task.cancel()

    @property
    def prompt_usage(self) -> PromptUsage:
        return PromptUsage(
            sum(len(stream.prompt) for stream in self._first_of_each_prompt),
            sum(stream.cached_tokens for stream in self._first_of_each_prompt),
        )
