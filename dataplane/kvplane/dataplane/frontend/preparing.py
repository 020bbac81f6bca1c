"""A request's waits in the front end: for its body, its images and its prompt to be read.

Slow work goes to threads, so that it holds up no stream. The wait for one is like the queue's:
ranked and bounded, and over when the client leaves or time is up.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from msgspec.structs import replace

from kvplane.contract.settings import DEFAULT_CLASSES, ServiceClass, class_of
from kvplane.dataplane.frontend.auth.caller import Caller, Claims
from kvplane.dataplane.frontend.errors import FAILURE_OF, ApiError
from kvplane.dataplane.frontend.streams import Observer, TokenStream
from kvplane.dataplane.protocol.classes import in_class
from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.dataplane.protocol.messages import Ready, Report
from kvplane.dataplane.protocol.submission import Outcome, Rejection, Submission
from kvplane.dataplane.protocol.waiting import TimeLimit
from kvplane.dataplane.ranked_pool import Claim, Job, RankedPool, ShedError

Stage = Literal["parsing", "fetching", "images", "tokenizing", "grammar"]
Result = TypeVar("Result")

# Up to so many characters take about a millisecond, which is not worth a thread.
# Parsing includes the rewriting of tools' schemas, which is far slower than reading JSON.
_QUICK_CHARS: dict[Stage, int] = {
    "parsing": 10_000,
    "images": 0,
    "tokenizing": 4000,
    "grammar": 1000,
}


class TurnedAwayError(ApiError):
    """A sound request could not wait any longer."""

    def __init__(self, outcome: Outcome, why: str, rejection: Rejection | None) -> None:
        super().__init__(FAILURE_OF[outcome], why, retry_after_s=int(outcome is Outcome.SHED))
        self.outcome = outcome
        self.rejection = rejection


@dataclass(slots=True)
class Ticket:
    """Who waits, since when and until when: a submission that has no prompt yet."""

    submission: Submission
    limit: TimeLimit | None = None
    spent_ns: Counter[str] = field(default_factory=Counter)

    @property
    def so_far(self) -> Submission:
        return replace(self.submission, prepared_ns=dict(self.spent_ns))


def ticket_for(
    caller: Caller,
    body: Claims | None = None,
    *,
    request_id: str = "",
    arrived_ns: int | None = None,
    timeout_ms: int | None = None,
    alias: str = "",
) -> Ticket:
    claims = caller.with_body(body or Claims())
    arrived_ns = arrived_ns or time.monotonic_ns()
    submission = Submission(
        id=request_id,
        prompt=b"",
        max_tokens=0,
        arrived_ns=arrived_ns,
        deadline_ns=None if timeout_ms is None else arrived_ns + timeout_ms * 1_000_000,
        alias=alias,
        tenant=claims.tenant,
        priority=claims.priority or 0,
        service_tier=claims.service_tier,
        objective=claims.objective,
        ttft_target_ns=claims.ttft_target_ns,
        tpot_target_ns=claims.tpot_target_ns,
        best_class=caller.rights.best_class,
    )
    return Ticket(submission)


class Preparer(Observer):
    def __init__(self, bounds: QueueBounds) -> None:
        self.waiting = Counter[tuple[Stage, int]]()  # by stage and priority; running jobs too
        self.interrupted = ""  # why no more can wait
        self._timeouts: set[asyncio.Timeout] = set()  # one for each wait
        self._classes: tuple[ServiceClass, ...] = DEFAULT_CLASSES
        self._bounds = bounds
        self._pools = {
            # A body may hold its class, so it is shed unread only if there is no room for it.
            "parsing": RankedPool("the JSON parser", QueueBounds()),
            "images": RankedPool("the image decoder", bounds),
            "tokenizing": RankedPool("the tokenizer", bounds),
            "grammar": RankedPool("a grammar to be read", bounds),
        }

    def note_ready(self, ready: Ready) -> None:
        self._classes = ready.classes

    def note_report(self, report: Report, in_flight: Mapping[str, TokenStream]) -> None:
        self._classes = report.classes or self._classes

    def class_of(self, submission: Submission) -> ServiceClass:
        return class_of(in_class(submission, self._classes).priority, self._classes)

    def interrupt(self, why: str) -> None:
        """End every wait, now and from now on."""
        self.interrupted = why
        while self._timeouts:
            if not (timeout := self._timeouts.pop()).expired():
                timeout.reschedule(0)

    async def run(
        self, ticket: Ticket, stage: Stage, characters: int, work: Callable[[], Result]
    ) -> Result:
        """Work on a text of that length. Raise TurnedAwayError if the ticket cannot wait."""
        if characters <= _QUICK_CHARS[stage]:
            return work()
        if self.interrupted:
            raise self._out_of_time(ticket)
        claim = Claim.of(in_class(ticket.submission, self._classes), self._classes, characters)
        job = self._pools[stage].submit(claim, work)
        try:
            async with self._waiting(ticket, stage):
                await _done(job)
            return job.result()
        except ShedError as error:
            raise TurnedAwayError(Outcome.SHED, str(error), error.rejection) from None
        finally:
            job.cancel()
            ticket.spent_ns += job.spent_ns(stage)
            del job  # or its exception would hold it through this frame, with its text

    async def wait(
        self, ticket: Ticket, stage: Stage, work: Callable[[], Awaitable[Result]]
    ) -> Result:
        """The same, for work that needs no thread. The queue's bound holds for each priority."""
        if self.interrupted:
            raise self._out_of_time(ticket)
        most = self._bounds.max_num_queued_reqs
        if most and self.waiting[stage, self._priority(ticket)] >= most:
            why = f"{most} requests are {stage} already. Try again later."
            raise TurnedAwayError(Outcome.SHED, why, Rejection.QUEUED_REQUESTS)
        started_ns = time.monotonic_ns()
        try:
            async with self._waiting(ticket, stage):
                return await work()
        finally:
            ticket.spent_ns[stage] += time.monotonic_ns() - started_ns

    @asynccontextmanager
    async def _waiting(self, ticket: Ticket, stage: Stage) -> AsyncIterator[None]:
        counted = Counter({(stage, self._priority(ticket)): 1})
        self.waiting += counted
        left_s = (ticket.limit.at_ns - time.monotonic_ns()) / 1e9 if ticket.limit else None
        timeout = asyncio.timeout(left_s)
        self._timeouts.add(timeout)
        try:
            async with timeout:
                yield
        except TimeoutError:
            raise self._out_of_time(ticket) from None
        finally:
            self._timeouts.discard(timeout)
            self.waiting -= counted

    def _priority(self, ticket: Ticket) -> int:
        return in_class(ticket.submission, self._classes).priority

    def _out_of_time(self, ticket: Ticket) -> TurnedAwayError:
        if self.interrupted or ticket.limit is None:
            return TurnedAwayError(Outcome.INTERRUPTED, self.interrupted, None)
        return TurnedAwayError(ticket.limit.outcome, ticket.limit.why, ticket.limit.rejection)


async def _done(job: Job[Any]) -> None:
    """`asyncio.wrap_future` would tie the job into a cycle, which only a full collection frees."""
    loop = asyncio.get_running_loop()
    done = asyncio.Event()

    def tell(_: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(done.set)

    job.add_done_callback(tell)
    await done.wait()
