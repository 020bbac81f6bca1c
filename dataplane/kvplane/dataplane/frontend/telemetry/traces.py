"""A span for each request, made from the engine's reports, so the engine does no tracing.

Its children are queue, prefill, decode each preempted stretch, and on a router each placement.
None is made for a token.
"""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvplane.common.tracing import Tracing
from kvplane.contract.choice import Choice, is_notable
from kvplane.contract.plan import Reason, Verdict
from kvplane.contract.settings import DEFAULT_CLASSES, ServiceClass, class_of
from kvplane.dataplane.frontend.auth.caller import Caller
from kvplane.dataplane.frontend.streams import Observer, TokenStream
from kvplane.dataplane.protocol.messages import Changed, Decided, Ended, Ready, Report
from kvplane.dataplane.protocol.submission import Outcome, Submission
from kvplane.dataplane.scheduler_client.placements import Assigned, Placed

MOST_PREEMPTED_SPANS = 64  # of one request; the audit has every eviction

_MOST_LINKS = 32
_NO_FAULT = (Outcome.STOP, Outcome.LENGTH, Outcome.ABORTED, Outcome.MOVED)
_W3C = TraceContextTextMapPropagator()

Attributes = dict[str, Any]


@dataclass
class _Wait:
    """A stretch without KV, and how long each reason held."""

    span: Span
    since_ns: int
    reason: int = 0
    by_reason: Counter[int] = field(default_factory=Counter)

    def note(self, reason: int, at_ns: int) -> None:
        if self.reason:
            self.by_reason[self.reason] += at_ns - self.since_ns
        self.reason = reason
        self.since_ns = at_ns


class _RequestSpans:
    """The spans of one request. Times are given on the monotonic clock."""

    def __init__(self, tracer: trace.Tracer, root: Span, arrived_ns: int) -> None:
        self.root = root
        self.tokens = Counter[str]()  # attributes that its steps add to, on all of its nodes
        self._tracer = tracer
        self._context = trace.set_span_in_context(root)
        self._utc_offset_ns = _utc_offset_ns()
        self._wait: _Wait | None = _Wait(span=self._child("queue", arrived_ns), since_ns=arrived_ns)
        self._admitted_ns: int | None = None
        self._evictions = 0

    def note_deferred(self, change: Changed) -> None:
        if self._wait:
            self._wait.note(change.reason, change.at_ns)

    def note_granted(self, change: Changed, decision: Sequence[Link]) -> None:
        self._admitted_ns = self._admitted_ns or change.at_ns
        self._end_wait(change.at_ns, decision)

    def note_evicted(self, change: Changed, links: Sequence[Link], beneficiary_trace: str) -> None:
        self._evictions += 1
        if self._evictions <= MOST_PREEMPTED_SPANS:
            attributes = {
                "kvplane.step": change.step,
                "kvplane.reason": Reason(change.reason).name.lower(),
                "kvplane.beneficiary": change.other,
                "kvplane.beneficiary.trace_id": beneficiary_trace or None,
                "kvplane.kv": "swapped" if change.swap else "dropped",
                "kvplane.kv_tokens": change.tokens,
            }
            span = self._child("preempted", change.at_ns, _given(attributes), links)
            self._wait = _Wait(span=span, since_ns=change.at_ns)

    def note_assigned(self, assigned: Assigned, links: Sequence[Link]) -> None:
        """For a move, the span covers the copying of its KV too."""
        placed = assigned.placed
        choice = Choice.of(placed.snapshot, placed.placement, assigned.row)
        other_ns = choice.runner_up_expected_ns
        attributes = {
            "kvplane.attempt": assigned.attempt,
            "kvplane.node": choice.node,
            "kvplane.why": choice.why,
            "kvplane.cached_tokens": choice.cached_tokens,
            "kvplane.expected": choice.expected_ns / 1e9,
            "kvplane.runner_up": choice.runner_up,
            "kvplane.runner_up.expected": other_ns and other_ns / 1e9,
            "kvplane.fallback": placed.fallback,
        }
        span = self._child(assigned.verdict, placed.asked_ns, _given(attributes), links)
        span.end(assigned.at_ns + self._utc_offset_ns)

    def end(self, end: Ended, stream: TokenStream) -> None:
        # If the engine died, the front end ends the request, and has only its own times.
        ended = end.ended_ns or time.monotonic_ns()
        first = end.first_token_ns or stream.first_token_ns or None
        arrived = stream.submission.arrived_ns
        admitted = self._admitted_ns
        self._end_wait(ended)
        if admitted:
            self._child("prefill", admitted).end((first or ended) + self._utc_offset_ns)
        if first:
            self._child("decode", first).end(ended + self._utc_offset_ns)
        for name, since, until in (
            ("time_in_queue", arrived, admitted or ended),
            ("time_to_first_token", arrived, first),
            ("e2e", arrived, ended),
            ("time_in_model_prefill", admitted, first),
            ("time_in_model_decode", first, ended),
            ("time_in_model_inference", admitted, ended),
        ):
            if since and until:
                self.root.set_attribute(f"gen_ai.latency.{name}", (until - since) / 1e9)
        if first:
            self.root.set_attribute("gen_ai.response.time_to_first_chunk", (first - arrived) / 1e9)
        if end.outcome not in _NO_FAULT:
            self.root.set_attribute("error.type", end.outcome.value)
            self.root.set_status(StatusCode.ERROR, end.detail)
        self.root.end(ended + self._utc_offset_ns)

    def _end_wait(self, at_ns: int, links: Sequence[Link] = ()) -> None:
        wait = self._wait
        if wait is None:
            return
        self._wait = None
        wait.note(0, at_ns)
        for reason, waited_ns in wait.by_reason.items():
            name = Reason(reason).name.lower()
            wait.span.set_attribute(f"kvplane.waited.{name}", waited_ns / 1e9)
        for link in links:
            wait.span.add_link(link.context, link.attributes)
        wait.span.end(at_ns + self._utc_offset_ns)

    def _child(
        self,
        name: str,
        at_ns: int,
        attributes: Attributes | None = None,
        links: Sequence[Link] = (),
    ) -> Span:
        return self._tracer.start_span(
            name,
            context=self._context,
            attributes=attributes,
            links=links,
            start_time=at_ns + self._utc_offset_ns,
        )


def callers_trace_id(caller: Caller) -> str:
    """The audit gets this for a request whose own span is not exported."""
    if not caller.traceparent:
        return ""
    return _trace_id(trace.get_current_span(_parent(caller)))


class Traces(Observer):
    def __init__(self, tracing: Tracing, model_name: str) -> None:
        self._tracing = tracing
        self._model_name = model_name
        self._classes: tuple[ServiceClass, ...] = DEFAULT_CLASSES
        self._sampled: dict[str, _RequestSpans] = {}
        self._placements: WeakKeyDictionary[Placed, list[Link]] = WeakKeyDictionary()

    def note_ready(self, ready: Ready) -> None:
        self._classes = ready.classes

    def begin(self, submission: Submission, caller: Caller, n: int) -> str:
        """Start the request's span. Return its trace id, or "" if it is not sampled."""
        root = self._tracing.tracer.start_span(
            "llm_request",
            context=_parent(caller),
            kind=SpanKind.SERVER,
            attributes=_asked(submission, n, self._model_name),
            start_time=submission.arrived_ns + _utc_offset_ns(),
        )
        if not root.is_recording():
            return ""
        self._sampled[submission.id] = _RequestSpans(
            self._tracing.tracer, root, submission.arrived_ns
        )
        return _trace_id(root)

    def note_report(self, report: Report, in_flight: Mapping[str, TokenStream]) -> None:
        self._classes = report.classes or self._classes
        decision = self._decision(report.decided, report.changes) if report.decided else []
        for change in report.changes:
            spans = self._sampled.get(change.id)
            if spans is None:
                continue
            if change.verdict == Verdict.DEFERRED:
                spans.note_deferred(change)
            elif change.verdict == Verdict.GRANTED:
                spans.note_granted(change, decision)
            else:
                links = [*self._links("beneficiary", [change.other]), *decision]
                other = in_flight.get(change.other)
                spans.note_evicted(change, links, other.submission.trace_id if other else "")
        for draft in report.drafts:
            if spans := self._sampled.get(draft.id):
                spans.tokens["kvplane.drafted_tokens"] += draft.drafted
                spans.tokens["kvplane.accepted_tokens"] += draft.accepted
        for encoded in report.encodes:
            if spans := self._sampled.get(encoded.id):
                spans.tokens["kvplane.encoded_tokens"] += encoded.tokens

    def note_end(self, end: Ended, stream: TokenStream) -> None:
        if spans := self._sampled.pop(end.id, None):
            spans.root.set_attributes({**_result(end, stream), **spans.tokens})
            spans.root.set_attribute("kvplane.class", class_of(end.priority, self._classes).name)
            spans.end(end, stream)

    def note_assigned(self, assigned: Assigned) -> None:
        placed = assigned.placed
        if placed not in self._placements:
            self._placements[placed] = self._placement(placed)
        if spans := self._sampled.get(assigned.id):
            spans.note_assigned(assigned, self._placements[placed])

    def _placement(self, placed: Placed) -> list[Link]:
        """As `_decision`, for a router's call."""
        notable = is_notable(placed.snapshot, placed.placement)
        ids = self._tracing.placement(placed.asked_ns, notable)
        if ids is None:
            return []
        attributes = {"kvplane.requests": len(placed.snapshot), "kvplane.fallback": placed.fallback}
        began_ns = placed.asked_ns + _utc_offset_ns()
        options = {"attributes": attributes, "start_time": began_ns}
        span = self._tracing.start_as(ids, "placement", kind=SpanKind.CLIENT, **options)
        span.end(began_ns + placed.latency_ns)
        return [Link(span.get_span_context(), {"kvplane.link": "decision"})]

    def _decision(self, decided: Decided, changes: Sequence[Changed]) -> list[Link]:
        """Make the span for the call to the scheduler, if it is sampled. Return a link to it."""
        ids = self._tracing.decision(decided.step, decided.now_ns, decided.preempted > 0)
        if ids is None:
            return []
        evictions = [change for change in changes if change.verdict == Verdict.PREEMPTED]
        links = [
            *self._links("victim", [change.id for change in evictions]),
            *self._links("beneficiary", [change.other for change in evictions]),
            *self._links("changed", [c.id for c in changes if c.verdict != Verdict.PREEMPTED]),
        ]
        attributes = {
            "kvplane.step": decided.step,
            "kvplane.fallback": decided.fallback,
            "kvplane.engine_waited": decided.waited_ns / 1e9,
            "kvplane.granted": decided.granted,
            "kvplane.deferred": sum(decided.deferred.values()),
            "kvplane.preempted": decided.preempted,
        }
        began_ns = decided.asked_ns + _utc_offset_ns()
        options = {"attributes": attributes, "links": links[:_MOST_LINKS], "start_time": began_ns}
        span = self._tracing.start_as(ids, "schedule", kind=SpanKind.CLIENT, **options)
        span.end(began_ns + decided.latency_ns)
        return [Link(span.get_span_context(), {"kvplane.link": "decision"})]

    def _links(self, role: str, request_ids: Sequence[str]) -> Iterator[Link]:
        for request_id in dict.fromkeys(request_ids):
            if spans := self._sampled.get(request_id):
                yield Link(spans.root.get_span_context(), {"kvplane.link": role})


def _parent(caller: Caller) -> Context:
    headers = {"traceparent": caller.traceparent, "tracestate": caller.tracestate}
    return _W3C.extract(headers, Context())


def _trace_id(span: Span) -> str:
    ids = span.get_span_context()
    return trace.format_trace_id(ids.trace_id) if ids.is_valid else ""


def _asked(submission: Submission, n: int, model_name: str) -> Attributes:
    """vLLM's attributes, and those of the semantic conventions. Stop strings are a user's text."""
    sampling = submission.sampling
    chat = submission.id.startswith("chatcmpl-")
    attributes = {
        "gen_ai.operation.name": "chat" if chat else "text_completion",
        "gen_ai.provider.name": "kvplane",
        "gen_ai.request.id": submission.id,
        "gen_ai.request.model": model_name,
        "gen_ai.request.max_tokens": submission.max_tokens,
        "gen_ai.request.temperature": float(sampling.temperature),
        "gen_ai.request.top_p": float(sampling.top_p),
        "gen_ai.request.top_k": sampling.top_k or None,
        "gen_ai.request.n": n,
        "gen_ai.request.choice.count": n if n > 1 else None,
        "gen_ai.response.id": submission.id,
        "gen_ai.response.model": model_name,
        "kvplane.tenant": submission.tenant,
        "kvplane.alias": submission.alias or None,
        "kvplane.image_tokens": sum(span.length for span in submission.images) or None,
    }
    return _given(attributes)


def _result(end: Ended, stream: TokenStream) -> Attributes:
    return {
        "gen_ai.response.finish_reasons": [end.outcome.value],
        "gen_ai.usage.prompt_tokens": len(stream.prompt),
        "gen_ai.usage.input_tokens": len(stream.prompt),
        "gen_ai.usage.completion_tokens": len(stream.tokens),
        "gen_ai.usage.output_tokens": len(stream.tokens),
        "gen_ai.usage.cache_read.input_tokens": end.cached_tokens,
        "kvplane.priority": end.priority,
        "kvplane.preemptions": end.preemptions,
        "kvplane.recomputed_tokens": end.recomputed_tokens,
    }


def _given(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}


def _utc_offset_ns() -> int:
    return time.time_ns() - time.monotonic_ns()
