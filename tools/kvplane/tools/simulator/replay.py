"""Recorded traffic on the simulated clock, and how its requests fare before and after."""

import copy
import heapq
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from kvplane.contract.settings import ServiceClass, class_of
from kvplane.dataplane.engine.requests.request import Request
from kvplane.dataplane.protocol.submission import Outcome
from kvplane.tools.simulator.attainment import Scoreboard, percentiles
from kvplane.tools.simulator.playback import Playback
from kvplane.tools.simulator.simulator import COMPLETED, NewSite, SimulatedNode, one_node
from kvplane.tools.simulator.traffic import Traffic, came_ns, name_of
from kvplane.tools.traces.trace import Row
from kvplane.v1.record_pb2 import RequestRecord

# Any other outcome is none of the scheduler's doing, so a replay keeps it and no target judges it.
_JUDGED = (*COMPLETED, Outcome.SHED, Outcome.EXPIRED)
_STEP_COUNTS = ("drafted_tokens", "accepted_tokens", "encoded_tokens")


class Result(NamedTuple):
    id: str
    tenant: str
    service_class: ServiceClass
    judged: bool
    outcome: str
    ttft_ns: int | None
    latency_ns: int | None
    output_tokens: int
    preemptions: int
    cached_tokens: int
    recomputed_tokens: int
    attempt: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    encoded_tokens: int = 0

    @property
    def name(self) -> str:
        return name_of(self.id, self.attempt)

    @property
    def tpot_ns(self) -> float | None:
        if self.ttft_ns is None or self.latency_ns is None or self.output_tokens < 2:
            return None
        return (self.latency_ns - self.ttft_ns) / (self.output_tokens - 1)

    @property
    def attained(self) -> bool:
        targets = self.service_class
        in_time = (self.ttft_ns or 0) <= targets.ttft_ns and (self.tpot_ns or 0) <= targets.tpot_ns
        return self.outcome in COMPLETED and in_time


def as_recorded(traffic: Traffic, classes: Sequence[ServiceClass]) -> list[Result]:
    return [
        Result(
            id=r.id,
            tenant=r.tenant,
            service_class=class_of(r.priority, classes),
            judged=r.outcome in _JUDGED,
            outcome=r.outcome or "unfinished",
            ttft_ns=r.first_token_ns - r.arrived_ns if r.HasField("first_token_ns") else None,
            latency_ns=r.ended_ns - r.arrived_ns if r.outcome else None,
            output_tokens=r.output_tokens,
            preemptions=r.preemptions or traffic.preemptions[name_of(r.id, r.attempt)],
            cached_tokens=r.cached_tokens,
            recomputed_tokens=r.recomputed_tokens,
            attempt=r.attempt,
            **{name: getattr(r, name) for name in _STEP_COUNTS},
        )
        for r in (each.record for each in traffic.requests)
    ]


def last_attempts(results: Iterable[Result]) -> list[Result]:
    """Each request once. Its earlier attempts only load their nodes."""
    return list({each.id: each for each in sorted(results, key=attrgetter("attempt"))}.values())


def recounted(result: Result, request: Request) -> Result:
    """With an engine's counts. Of an unfinished request, the record has only the evictions."""
    if result.outcome == "unfinished":
        return result._replace(preemptions=request.preemptions)
    counts = ["preemptions", "recomputed_tokens", *_STEP_COUNTS]
    if not request.submission.output:  # else the hit that counts was on an earlier node
        counts.append("cached_tokens")
    return result._replace(**{name: getattr(request, name) for name in counts})


def simulated(
    traffic: Traffic,
    node: SimulatedNode,
    rate_multiple: float,
    before: list[Result],
    new_site: NewSite = one_node,
) -> list[Result]:
    after = {result.name: result for result in before}
    for request in _run(traffic, node, rate_multiple, new_site):
        assert request.ended_ns is not None
        result = recounted(after[request.id], request)
        arrived_ns = request.submission.arrived_ns
        first_token_ns = request.submission.first_token_ns or request.first_token_ns
        if result.outcome != "unfinished":
            result = result._replace(
                outcome=str(request.outcome) if result.judged else result.outcome,
                ttft_ns=first_token_ns and first_token_ns - arrived_ns,
                latency_ns=request.ended_ns - arrived_ns,
                output_tokens=request.output_tokens,
            )
        after[request.id] = result
    return list(after.values())


def _run(
    traffic: Traffic, node: SimulatedNode, rate_multiple: float, new_site: NewSite
) -> Iterator[Request]:
    model = Playback(traffic, node.cost, node.block_size)
    recorded = traffic.node
    if (node.draft_acceptance, node.draft_misses) == (
        recorded.draft_acceptance,
        recorded.draft_misses,
    ):
        model.guess = lambda ask: traffic.requests[ask.sampling.seed].chances.guess(ask)
    site = new_site(node, lambda: copy.copy(model))
    start_ns = came_ns(traffic.requests[0].record)
    coming = deque(
        (start_ns + round((came_ns(record) - start_ns) / rate_multiple), index, record)
        for index, record in enumerate(each.record for each in traffic.requests)
        if _reached_the_queue(record)
    )
    leaving: list[tuple[int, str]] = []
    while coming or site:
        if not site:
            site.idle_until(coming[0][0])
        while coming and coming[0][0] <= site.now_ns:
            at_ns, index, record = coming.popleft()
            shift_ns = at_ns - came_ns(record)
            submission = model.submission(index, record.arrived_ns + shift_ns, node.max_model_len)
            if record.HasField("deadline_ns"):
                submission = msgspec.structs.replace(
                    submission, deadline_ns=record.deadline_ns + shift_ns
                )
            site.submit(submission, record.brought_tokens)
            if record.outcome not in _JUDGED:  # it stays for as long as it did
                heapq.heappush(leaving, (_left_ns(record, traffic) + shift_ns, submission.id))
        while leaving and leaving[0][0] <= site.now_ns:
            site.abort(heapq.heappop(leaving)[1])
        yield from site.step()


def _reached_the_queue(record: RequestRecord) -> bool:
    """Or was turned away there. One that ended while it was prepared keeps its outcome."""
    if record.number:
        return True
    was_compiling = any(part.startswith("grammar") for part in record.spent_ns)
    return record.outcome in _JUDGED and record.prompt_tokens > 0 and not was_compiling


def _left_ns(record: RequestRecord, traffic: Traffic) -> int:
    return record.ended_ns if record.outcome else traffic.ended_ns


def is_sustained(results: Sequence[Result], classes: Sequence[ServiceClass]) -> bool:
    judged = [result for result in results if result.judged]
    rows = [
        Row(number, 0, 0, each.output_tokens, pieces=(), priority=each.service_class.priority)
        for number, each in enumerate(judged)
    ]
    scoreboard = Scoreboard(rows, classes)
    for row, result in zip(rows, judged, strict=True):
        if result.outcome in COMPLETED:
            scoreboard.note_completed(row, result.ttft_ns or 0, result.latency_ns or 0)
        else:
            scoreboard.note_failed(row)
    return scoreboard.sustained


def totals(results: Sequence[Result]) -> dict[str, Any]:
    judged = [result for result in results if result.judged]
    done = [result for result in judged if result.outcome in COMPLETED]
    ends = ("refused", "shed", "expired")
    counts = ("preemptions", "recomputed_tokens", "cached_tokens", "output_tokens", *_STEP_COUNTS)
    return {
        "requests": len(results),
        "completed": len(done),
        **{end: sum(result.outcome == end for result in results) for end in ends},
        **{name: sum(getattr(result, name) for result in results) for name in counts},
        "attainment": sum(result.attained for result in judged) / len(judged) if judged else None,
        "ttft_s": percentiles([result.ttft_ns or 0 for result in done]),
        "latency_s": percentiles([result.latency_ns or 0 for result in done]),
        "tpot_s": percentiles([ns for result in done if (ns := result.tpot_ns) is not None]),
    }
