"""The output of requests in flight, from the engine's token ids to what an API sends."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from functools import partial

import msgspec
from msgspec.structs import replace

from kvplane.dataplane.frontend.errors import FAILURE_OF, ApiError
from kvplane.dataplane.frontend.request import GenerationRequest
from kvplane.dataplane.frontend.turns import TurnReader
from kvplane.dataplane.protocol.kv_transfer import Copied
from kvplane.dataplane.protocol.messages import Abort, Command, Delivered, Ended, Ready, Report
from kvplane.dataplane.protocol.sampling import Logprobs
from kvplane.dataplane.protocol.submission import Outcome, Submission
from kvplane.dataplane.text.detokenizer import Detokenizer
from kvplane.dataplane.text.pieces import Content, Piece
from kvplane.dataplane.text.thought_formats import UNKNOWN_THINKING, Thinking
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


def leaving(submission: Submission) -> Abort:
    """How a request ends whose client leaves now."""
    if is_at_deadline(submission, time.monotonic_ns()):
        return Abort(submission.id, Outcome.EXPIRED, "The client left at its deadline.")
    return Abort(submission.id)


class Delta(msgspec.Struct, frozen=True, kw_only=True):
    """The next piece of one choice's output."""

    index: int  # of the choice
    text: str
    token_ids: list[int]
    finish_reason: str | None = None  # on the last delta only
    logprobs: list[Logprobs] = []  # one for each token, if asked for
    stop_reason: str | int | None = None  # the request's own stop string or token, if one came
    # These two are for a request with a `turn`.
    pieces: list[Piece] = []  # what the text is made of
    reasoning_tokens: int = 0  # how many of these tokens are the thought's


class TokenStream:
    """One choice, which is one request of the engine's. It has one reader."""

    def __init__(
        self,
        request: GenerationRequest,
        submission: Submission,
        tokenizer: Tokenizer,
        send: Callable[[Command], None],
        wake: Callable[[asyncio.Future[None]], None],
        index: int = 0,
        thinking: Thinking = UNKNOWN_THINKING,
    ) -> None:
        self.request = request
        self.submission = submission
        self.id = submission.id
        self.index = index
        self.prompt = memoryview(submission.prompt).cast("i")
        # Only ids are kept for a client that reads slowly, so max_tokens bounds its memory.
        self.tokens: list[int] = []
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] = []  # from its second token; set by the first delta
        self.first_token_ns = 0
        self.last_token_ns = 0
        self.end: Ended | None = None
        self._accepted = False
        self._tokenizer = tokenizer
        self._thinking = thinking
        self._send = send
        self._wake_soon = wake
        self._piece = _MOST_TOKENS_PER_DELTA if request.stream else _UNSTREAMED_AT_A_TIME
        # What the reader waits on, and for how many tokens. An Event would cost each token more.
        self._waiter: asyncio.Future[None] | None = None
        self._wake_at = 0

    def note_accepted(self) -> None:
        self._accepted = True
        self._wake()

    def note_token(self, token: int, now_ns: int) -> None:
        self.tokens.append(token)
        self.last_token_ns = now_ns
        if len(self.tokens) >= self._wake_at:
            self._wake()
        if not self.first_token_ns:
            self.first_token_ns = now_ns

    def note_end(self, end: Ended) -> None:
        self.end = end
        self._wake()

    def abort(self) -> None:
        """Free the request's slot and KV. It does nothing once the request has ended."""
        if not self.end:
            self._send(leaving(self.submission))

    async def accepted(self) -> None:
        """Wait until the engine has queued the request. Raise ApiError if it will not."""
        while not self._accepted and not self.end:
            await self._news()
        if not self._accepted:
            self._raise_if_failed()

    async def started(self, timeout_s: float) -> None:
        """Wait a while for the first token. Raise ApiError if the request ends without one."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not self.tokens and not self.end:
                    await self._news()
        if not self.tokens:
            self._raise_if_failed()

    async def deltas(self) -> AsyncGenerator[Delta]:
        """Yield output as it comes. Raise ApiError if it ends other than by stop or length."""
        detokenizer = self._detokenizer()
        reader = TurnReader.of(self.request, self.prompt, self._thinking, self._tokenizer)
        sent = 0
        at_a_time = 1 if self.request.stream else self._piece
        try:
            while True:
                self._wake_at = sent + at_a_time
                while len(self.tokens) < self._wake_at and not self.end:
                    await self._news()
                if sent == len(self.tokens):
                    self._raise_if_failed()
                delta = self._delta(detokenizer, reader, sent)
                sent += len(delta.token_ids)
                yield delta
                if delta.finish_reason:
                    return
                if len(self.tokens) - sent >= self._piece:
                    await asyncio.sleep(0)
        finally:
            self._report_slow_reader()

    @property
    def cached_tokens(self) -> int:
        return self.end.cached_tokens if self.end else 0

    def _news(self) -> asyncio.Future[None]:
        self._waiter = asyncio.Future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter:
            self._wake_soon(self._waiter)
            self._waiter = None

    def _detokenizer(self) -> Detokenizer | None:
        request = self.request
        if not (request.detokenize or request.stop):
            return None
        return Detokenizer(
            partial(
                self._tokenizer.decode, skip_special_tokens=self.submission.skip_special_tokens
            ),
            prompt=self.prompt,
            stop=request.stop,
            min_tokens=self.submission.sampling.min_tokens,
            show_stop=request.include_stop_str_in_output,
        )

    def _delta(
        self, detokenizer: Detokenizer | None, reader: TurnReader | None, sent: int
    ) -> Delta:
        span = slice(sent, sent + self._piece)
        tokens = shown = self.tokens[span]
        hidden = self.submission.stop_token_ids
        if not (hidden.isdisjoint(tokens) or self.request.include_stop_str_in_output):
            shown = [token for token in tokens if token not in hidden]
        last = self.end if span.stop >= len(self.tokens) else None
        finish_reason = last.outcome.value if last and last.outcome not in FAILURE_OF else None
        texts: list[str] = []
        if detokenizer:
            texts = [*map(detokenizer.push, shown)] if reader else [detokenizer.push_all(shown)]
        rest = detokenizer.finish() if detokenizer and finish_reason else ""
        text = "".join(texts) + rest
        delta = Delta(
            index=self.index,
            text=text,
            token_ids=tokens,
            finish_reason=finish_reason,
            logprobs=self.logprobs[span],
            stop_reason=self._stop_reason(detokenizer) if finish_reason else None,
            pieces=[Content(text)] if text and self.request.turn else [],
        )
        if not reader:
            return delta
        parser = reader.parser
        thought_tokens = parser.thought_tokens
        cut = finish_reason == "length" or delta.stop_reason is not None
        pieces = reader.read(shown, texts, rest, ended=bool(finish_reason), cut=cut)
        return replace(
            delta,
            pieces=pieces,
            reasoning_tokens=parser.thought_tokens - thought_tokens,
            finish_reason="tool_calls"
            if finish_reason == "stop" and parser.called
            else finish_reason,
        )

    def _report_slow_reader(self) -> None:
        if self.end and self.end.ended_ns:
            lag_ns = time.monotonic_ns() - self.end.ended_ns
            if lag_ns > _SLOW_READER_NS:
                self._send(Delivered(id=self.id, lag_ns=lag_ns))

    def _stop_reason(self, detokenizer: Detokenizer | None) -> str | int | None:
        if self.tokens and self.tokens[-1] in self.request.stop_token_ids:
            return self.tokens[-1]
        return detokenizer.stopped if detokenizer else None

    def _raise_if_failed(self) -> None:
        if not self.end or self.end.outcome not in FAILURE_OF:
            return
        failure = FAILURE_OF[self.end.outcome]
        message = self.end.detail or failure.name.lower()
        if self.end.quote:
            message += f" The cause: {self.end.quote}"
        raise ApiError(failure, message, request_id=self.id, retry_after_s=self.end.retry_after_s)


class Choices:
    """The streams of one response: the first prompt's `n` choices, then the second's, and so on."""

    def __init__(self, streams: list[TokenStream], n: int) -> None:
        self.streams = streams
        self.id = streams[0].id
        self.first_of_each_prompt = streams[::n]

    def abort(self) -> None:
        for stream in self.streams:
            stream.abort()

    async def accepted(self) -> None:
        """Wait until the engine has queued them. If this raises, they are aborted."""
        try:
            for stream in self.streams:
                await stream.accepted()
        except BaseException:
            self.abort()
            raise

    async def started(self, timeout_s: float) -> None:
        """Wait a while for each first token. Raise ApiError if a choice ends without one."""
        deadline = time.monotonic() + timeout_s
        for stream in self.streams:
            await stream.started(deadline - time.monotonic())

    def deltas(self) -> AsyncGenerator[Delta]:
        """Yield each choice's output as it comes, or raise the first ApiError."""
        return self.streams[0].deltas() if len(self.streams) == 1 else self._merged()

    async def _merged(self) -> AsyncGenerator[Delta]:
        # With no room to spare, so that a slow reader's backlog stays as token ids.
        merged: asyncio.Queue[Delta | Exception] = asyncio.Queue(1)

        async def forward(stream: TokenStream) -> None:
            try:
                async with aclosing(stream.deltas()) as deltas:
                    async for delta in deltas:
                        await merged.put(delta)
            except Exception as error:
                await merged.put(error)

        tasks = [asyncio.create_task(forward(stream)) for stream in self.streams]
        try:
            unfinished = len(tasks)
            while unfinished:
                item = await merged.get()
                if isinstance(item, Exception):
                    raise item
                unfinished -= item.finish_reason is not None
                yield item
        finally:
            self.abort()
            for task in tasks:
                task.cancel()


class Observer:
    """Watches every stream, for metrics, traces or a gateway. It must not block or change one."""

    def note_ready(self, ready: Ready) -> None:
        """The model is loaded. In a router this comes again when nodes come or go."""

    def note_start(self, stream: TokenStream) -> None:
        """The request is about to go to the engine, and `note_end` will follow."""

    def note_report(self, report: Report, in_flight: Mapping[str, TokenStream]) -> None:
        """The streams have not yet had the report's tokens and ends."""

    def note_end(self, end: Ended, stream: TokenStream) -> None:
        """The stream has all its tokens."""

    def note_copied(self, copied: Copied) -> None:
        """The engine has read or written a piece of KV."""

    def note_drain(self) -> None:
        """No more requests will be taken."""

    def note_stop(self) -> None:
        """The engine is gone, and every request has ended."""
