"""The front end's client of the engine process: it submits requests and hands out the reports."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol

from msgspec.structs import replace

from kvplane.common.errors import UserError
from kvplane.common.tracing import Tracing
from kvplane.dataplane.frontend.auth.caller import Caller, Claims
from kvplane.dataplane.frontend.auth.credentials import GATEWAY
from kvplane.dataplane.frontend.errors import ApiError, Failure
from kvplane.dataplane.frontend.preparing import Preparer, TurnedAwayError
from kvplane.dataplane.frontend.request import GenerationRequest
from kvplane.dataplane.frontend.settings import ApiSettings
from kvplane.dataplane.frontend.streams import Choices, Observer, TokenStream, leaving
from kvplane.dataplane.frontend.submission import SubmissionBuilder
from kvplane.dataplane.frontend.telemetry.metrics import Metrics
from kvplane.dataplane.frontend.telemetry.request_log import RequestLog
from kvplane.dataplane.frontend.telemetry.traces import Traces, callers_trace_id
from kvplane.dataplane.frontend.validation import (
    check_choices,
    check_fits_queue,
    check_logprobs_held,
)
from kvplane.dataplane.frontend.wakeups import Wakeups
from kvplane.dataplane.protocol import messages
from kvplane.dataplane.protocol.kv_transfer import Copied
from kvplane.dataplane.protocol.limits import image_refusal, refusal
from kvplane.dataplane.protocol.messages import (
    Ended,
    Failed,
    ListCache,
    Ready,
    Report,
    Submit,
    TurnAway,
    Vocabulary,
)
from kvplane.dataplane.protocol.submission import Outcome, Submission
from kvplane.dataplane.text.thought_formats import find_thinking
from kvplane.dataplane.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from kvplane.dataplane.frontend.images.reader import ImageReader

# A stream's status waits this long for its first token, so that a request that is shed from the
# queue gets a real 429. Any longer, and clients might give up waiting for headers.
_STATUS_WAIT_S = 1.0
# A router's stream is counted here, and read there.
_ROUTED = GenerationRequest(prompt=[], caller=Caller(rights=GATEWAY, claims=Claims()))


class EngineLostError(Exception):
    """The engine process ended when it should not have."""


class Link(Protocol):
    """To what generates the tokens: a node's engine, or a router's many."""

    listens: bool

    @property
    def trouble(self) -> str | None:
        """Why requests would have to wait for now, or None."""

    def send(self, command: messages.Command) -> None: ...

    def hang_up(self) -> None:
        """End what is left. `receive` gives None after the last report of that."""

    async def receive(self) -> messages.Notice | None: ...


@dataclass
class EngineLink:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    listens: bool = True
    trouble: str | None = None

    def send(self, command: messages.Command) -> None:
        if self.listens and not self.writer.is_closing():
            self.writer.write(messages.framed(command))

    def hang_up(self) -> None:
        if self.listens and not self.writer.is_closing():
            self.writer.write_eof()
        self.listens = False

    async def receive(self) -> messages.Notice | None:
        try:
            [length] = messages.LENGTH.unpack(await self.reader.readexactly(messages.LENGTH.size))
            return messages.notices.decode(await self.reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None


class Intake(NamedTuple):
    """A call that the node has taken, and will finish although it may begin to drain."""

    builder: SubmissionBuilder
    arrived_ns: int


class EngineClient:
    def __init__(
        self,
        *,
        link: Link,
        tokenizer: Tokenizer,
        model_name: str,
        settings: ApiSettings,
        stall_timeout_s: float,
        tracing: Tracing | None,
    ) -> None:
        self.tokenizer = tokenizer
        self.thinking = find_thinking(tokenizer, settings.reasoning_parser)
        self.settings = settings
        self.status_wait_s = _STATUS_WAIT_S + (settings.queue.queue_timeout_ns or 0) / 1e9
        self.model_name = model_name
        self.model_names = (model_name, *settings.other_model_names)
        self.preparer = Preparer(settings.queue)
        self._images = _image_reader(tokenizer, settings, self.preparer)
        self.metrics = Metrics(model_name, self.preparer.waiting)
        self.traces = Traces(tracing, model_name) if tracing else None
        observers = self.preparer, self.metrics, self.traces, RequestLog()
        self.observers: list[Observer] = [*filter(None, observers)]
        self.ready: Ready | None = None
        self.draining = False
        self._link = link
        self._stall_timeout_s = stall_timeout_s
        self._builder: SubmissionBuilder | None = None
        self._closed_because: str | None = "The node is still loading the model."
        self._in_flight: dict[str, TokenStream] = {}
        self._wakeups = Wakeups()
        self._intakes = 0
        self._awaited: set[str] = set()  # the routers that have yet to hear of the drain
        self._fewer = asyncio.Event()  # set whenever a drain may have less to wait for
        self._last_heard = time.monotonic()

    @property
    def in_flight(self) -> int:
        """How many requests the node has taken and not ended."""
        return self._intakes + len(self._in_flight)

    @property
    def trouble(self) -> str | None:
        """Why the node cannot generate, or None."""
        return self.stall or self._link.trouble or self._closed_because

    @property
    def stall(self) -> str | None:
        """The one kind of trouble that a restart would mend."""
        silent_s = time.monotonic() - self._last_heard
        if self._in_flight and silent_s > self._stall_timeout_s:
            return f"The engine has work and has finished no step for {silent_s:.0f} s."
        return None

    async def load(self) -> Ready:
        """Wait until the engine has the model."""
        self._link.send(
            Vocabulary(
                tokenizer_json=self.tokenizer.serialized, eos_token_ids=self.tokenizer.eos_token_ids
            )
        )
        notice = await self._link.receive()
        if isinstance(notice, Failed):
            raise UserError(notice.message)
        if not isinstance(notice, Ready):
            raise EngineLostError
        self._closed_because = None
        self._note_ready(notice)
        return notice

    async def relay(self) -> None:
        """Pass the engine's reports to their requests, for as long as the engine lives."""
        try:
            while isinstance(notice := await self._link.receive(), Report | Ready | Copied):
                if isinstance(notice, Report):
                    self._take(notice)
                elif isinstance(notice, Copied):
                    for observer in self.observers:
                        observer.note_copied(notice)
                else:
                    self._note_ready(notice)
        finally:
            self._closed_because = "The engine has stopped."
            self.preparer.interrupt(self._closed_because)
            self._link.hang_up()
            for request_id in list(self._in_flight):
                self._finish(
                    Ended(id=request_id, outcome=Outcome.INTERRUPTED, detail=self._closed_because)
                )
            for observer in self.observers:
                observer.note_stop()

    async def start(self, request: GenerationRequest) -> TokenStream:
        """Queue a request. The caller must `abort` the result when it has done with it."""
        return (await self.start_choices([request])).streams[0]

    async def start_choices(self, requests: Sequence[GenerationRequest], n: int = 1) -> Choices:
        """Queue `n` choices for each request, or none at all. The caller must `abort` them too."""
        with self.intake() as intake:
            choices = await self.submit(intake, requests, n)
        await choices.accepted()
        return choices

    @contextmanager
    def intake(self) -> Iterator[Intake]:
        """Take a call, or raise ApiError. It is in flight for as long as it is being prepared."""
        intake = Intake(builder=self.require_open(), arrived_ns=time.monotonic_ns())
        self._intakes += 1
        try:
            yield intake
        finally:
            self._intakes -= 1
            self._fewer.set()
            if self.preparer.interrupted and not self._intakes:
                self._link.hang_up()

    async def submit(
        self, intake: Intake, requests: Sequence[GenerationRequest], n: int
    ) -> Choices:
        """Send requests that differ only in their prompts. The engine has yet to accept them."""
        check_choices(len(requests), n)
        request = requests[0]
        submissions = await self._prepare(intake, requests, n)
        ready = intake.builder.ready
        for submission in submissions:
            why = refusal(submission.prompt_tokens, submission.max_tokens, ready.max_model_len)
            longest_span = max((span.length for span in submission.images), default=0)
            if why := why or image_refusal(longest_span, ready.most_span_tokens):
                self._turn_away(request, TurnAway(submission, Outcome.REFUSED, why), n)
                raise ApiError(Failure.INVALID, why, param="prompt", request_id=submission.id)
        check_logprobs_held(submissions, n)
        check_fits_queue(submissions, n, self.settings.queue)
        submit = Submit.of(submissions, n)
        streams = [
            self._follow(requests[index // n], choice, index=index, n=n)
            for index, choice in enumerate(submit.choices())
        ]
        submit.trace_ids = [stream.submission.trace_id for stream in streams]
        self._link.send(submit)
        return Choices(streams, n)

    def adopt(self, submit: Submit, choices: Sequence[Submission]) -> str | None:
        """Send a router's requests, whose news reach it through an observer. Or say why not."""
        # Its last node has let it go, and may have exited. There may be no other.
        was_on_its_way = choices[0].attempt and self._awaited and self._link.listens
        if self._closed_because and not was_on_its_way:
            return self._closed_because
        if any(choice.id in self._in_flight for choice in choices):
            return "An earlier attempt of this request has yet to end on this node."
        for choice in choices:
            stream = self._open_stream(_ROUTED, replace(choice, images=()), index=0)
            if choice.output:  # so that its next token does not count as a first
                stream.last_token_ns = time.monotonic_ns()
        self._link.send(submit)
        return None

    def command(self, command: messages.Command) -> None:
        """Pass on what a router asks of a request that has been adopted."""
        self._link.send(command)

    def wait_for(self, router: str) -> None:
        """Keep the drain from ending, since that router may be handing a request over."""
        self._awaited.add(router)

    def stop_waiting_for(self, router: str) -> None:
        self._awaited.discard(router)
        self._fewer.set()

    def list_cache(self) -> None:
        """Have the reports carry the prefix cache: all of it now, and then each change."""
        self._link.send(ListCache())

    async def drain(self, timeout_s: float) -> None:
        """Refuse new requests, and wait for those in flight."""
        self._close()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self.in_flight or self._awaited:
                    self._fewer.clear()
                    await self._fewer.wait()

    def hang_up(self) -> None:
        """Have the engine end what is left. `relay` goes on until it has."""
        if not self._closed_because:
            self._close()
        self.preparer.interrupt("The node shut down.")
        if not self._intakes:  # else the last of them does, once they are all on record
            self._link.hang_up()

    def require_open(self) -> SubmissionBuilder:
        """Raise ApiError unless the node takes requests."""
        if self._closed_because or not self._builder:
            why = self._link.trouble or self._closed_because
            raise ApiError(Failure.UNAVAILABLE, f"{why} Try again later.")
        return self._builder

    def _close(self) -> None:
        self._closed_because = "The node is shutting down."
        self.draining = True
        for observer in self.observers:
            observer.note_drain()

    def _note_ready(self, ready: Ready) -> None:
        self.ready = ready
        self._builder = SubmissionBuilder(
            self.model_names,
            self.tokenizer,
            ready,
            self.settings,
            self.preparer,
            self.thinking,
            self._images,
        )
        for observer in self.observers:
            observer.note_ready(ready)

    async def _prepare(
        self, intake: Intake, requests: Sequence[GenerationRequest], n: int
    ) -> list[Submission]:
        """A request that ends meanwhile goes on record, unless it is invalid."""
        ticket = intake.builder.check(requests[0], intake.arrived_ns)
        try:
            submissions = await intake.builder.build(requests, ticket)
        except TurnedAwayError as error:
            end = TurnAway(ticket.so_far, error.outcome, str(error), error.rejection)
            self._turn_away(requests[0], end, n)
            error.request_id = ticket.submission.id
            raise
        except asyncio.CancelledError:
            left = leaving(ticket.submission)
            self._turn_away(requests[0], TurnAway(ticket.so_far, left.outcome, left.detail), n)
            raise
        if not self._link.listens:
            self.require_open()
        return submissions

    def _turn_away(self, request: GenerationRequest, end: TurnAway, n: int) -> None:
        """Tell the engine, for the audit. The client need not wait for that."""
        if self._link.listens:
            bare = replace(end.submission, images=())
            end.submission = self._follow(request, bare, index=0, n=n).submission
            self._link.send(end)

    def _follow(
        self, request: GenerationRequest, submission: Submission, *, index: int, n: int
    ) -> TokenStream:
        """Make the stream of a request that is about to go to the engine."""
        trace_id = self.traces.begin(submission, request.caller, n) if self.traces else ""
        submission = replace(submission, trace_id=trace_id or callers_trace_id(request.caller))
        return self._open_stream(request, submission, index)

    def _open_stream(
        self, request: GenerationRequest, submission: Submission, index: int
    ) -> TokenStream:
        if not self._in_flight:
            self._last_heard = time.monotonic()
        wake = partial(self._wakeups.add, self.preparer.class_of(submission).name)
        stream = TokenStream(
            request, submission, self.tokenizer, self._link.send, wake, index, self.thinking
        )
        self._in_flight[stream.id] = stream
        for observer in self.observers:
            observer.note_start(stream)
        return stream

    def _take(self, report: Report) -> None:
        self._last_heard = time.monotonic()
        now_ns = time.monotonic_ns()
        for observer in self.observers:
            observer.note_report(report, self._in_flight)
        for request_id in report.accepted:
            self._in_flight[request_id].note_accepted()
        for request_id, logprobs in report.prompt_logprobs.items():
            self._in_flight[request_id].prompt_logprobs = logprobs
        for request_id, logprobs in report.logprobs.items():
            self._in_flight[request_id].logprobs += logprobs
        yielding = map(self._in_flight.__getitem__, report.yielded)
        for stream, token in zip(yielding, report.tokens, strict=True):
            stream.note_token(token, now_ns)
        for end in report.ends:
            self._finish(end)

    def _finish(self, end: Ended) -> None:
        stream = self._in_flight.pop(end.id)
        for observer in self.observers:
            observer.note_end(end, stream)
        stream.note_end(end)
        self._fewer.set()


def _image_reader(
    tokenizer: Tokenizer, settings: ApiSettings, preparer: Preparer
) -> "ImageReader | None":
    if settings.image_processor is None:
        return None
    # Here, so that a model without images loads nothing for them.
    from kvplane.dataplane.frontend.images.reader import ImageReader

    return ImageReader(settings.image_processor, tokenizer, settings, preparer)
