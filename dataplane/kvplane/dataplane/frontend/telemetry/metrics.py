"""Prometheus metrics, under vLLM's names where it has them.

No label takes its value from a client, so the number of series is bounded.
"""

import collections
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate
from math import inf
from operator import attrgetter
from typing import TypeVar, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from kvplane.contract.plan import Reason, Verdict
from kvplane.contract.settings import DEFAULT_CLASSES, ServiceClass, class_of
from kvplane.dataplane.audit.shipper import Shipper
from kvplane.dataplane.frontend.preparing import Stage
from kvplane.dataplane.frontend.streams import Observer, TokenStream
from kvplane.dataplane.frontend.telemetry import edges
from kvplane.dataplane.protocol.messages import (
    Decided,
    EncodedSpan,
    Ended,
    Ready,
    Report,
    Speculated,
)
from kvplane.dataplane.protocol.submission import Outcome, Rejection
from kvplane.dataplane.scheduler_client.placements import Assigned

_COMPLETED = (Outcome.STOP, Outcome.LENGTH)
_FINISHED_REASONS = {
    Outcome.STOP: "stop",
    Outcome.LENGTH: "length",
    Outcome.ABORTED: "abort",
    Outcome.ERROR: "error",
}

_last_token_ns = attrgetter("last_token_ns")

Metric = TypeVar("Metric", Counter, Gauge)


class Histogram(Collector):
    """It takes many equal values at once, as the library's cannot. Only one thread may observe."""

    def __init__(
        self, name: str, meaning: str, labels: dict[str, str], bounds: Sequence[float]
    ) -> None:
        self._name = name
        self._meaning = meaning
        self._labels = labels
        self._bounds = [*bounds, inf]
        self._counts = [0] * len(self._bounds)
        self._sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._meaning, labels=list(self._labels))
        bounds = map(floatToGoString, self._bounds)
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        family.add_metric(list(self._labels.values()), buckets, self._sum)
        yield family


class _Series:
    """Makes metrics that have vLLM's two labels first."""

    def __init__(self, model_name: str) -> None:
        self.registry = CollectorRegistry()
        self.names = ("model_name", "engine")
        self.values = (model_name, "0")

    def family(self, kind: type[Metric], name: str, meaning: str, *labels: str) -> Metric:
        return kind(name, meaning, (*self.names, *labels), registry=self.registry)

    def of(self, family: Metric, *values: object) -> Metric:
        return family.labels(*self.values, *values)

    def gauge(self, name: str, meaning: str) -> Gauge:
        return self.of(self.family(Gauge, name, meaning))

    def counter(self, name: str, meaning: str) -> Counter:
        return self.of(self.family(Counter, name, meaning))

    def histogram(self, name: str, meaning: str, bounds: Sequence[float]) -> Histogram:
        labels = dict(zip(self.names, self.values, strict=True))
        histogram = Histogram(name, meaning, labels, bounds)
        self.registry.register(histogram)
        return histogram


class _Latencies:
    def __init__(self, series: _Series) -> None:
        def seconds(name: str, meaning: str, bounds: Sequence[float] = edges.REQUEST) -> Histogram:
            return series.histogram(f"vllm:{name}_seconds", meaning, bounds)

        def tokens(name: str, meaning: str) -> Histogram:
            return series.histogram(f"vllm:{name}_tokens", meaning, edges.TOKENS)

        self._first_token = seconds("time_to_first_token", "Arrival to first token.", edges.TTFT)
        self._between = seconds(
            "inter_token_latency", "A stream's pauses between steps.", edges.TPOT
        )
        meaning = "A request's mean time for each token after its first."
        self._per_token = seconds("request_time_per_output_token", meaning, edges.TPOT)
        self._whole = seconds("e2e_request_latency", "Arrival to last token.")
        self._queue = seconds("request_queue_time", "Arrival to first admission.")
        self._prefill = seconds("request_prefill_time", "First admission to first token.")
        self._decode = seconds("request_decode_time", "First token to last token.")
        self._inference = seconds("request_inference_time", "First admission to last token.")
        self._prompt = tokens("request_prompt", "Prompt size.")
        self._output = tokens("request_generation", "Output size.")

    def note_tokens(self, streams: list[TokenStream]) -> None:
        """Each gets a token now, or several. Nearly all had their last one together."""
        now_ns = time.monotonic_ns()
        last_tokens = collections.Counter(map(_last_token_ns, streams))
        if last_tokens.pop(0, 0):
            for first in (each for each in streams if not each.last_token_ns):
                self._first_token.observe((now_ns - first.submission.arrived_ns) / 1e9)
        for last_ns, count in last_tokens.items():
            self._between.observe((now_ns - last_ns) / 1e9, count)

    def note_completed(self, end: Ended, stream: TokenStream) -> None:
        arrived = stream.submission.arrived_ns / 1e9
        admitted = (end.admitted_ns or 0) / 1e9
        first = (end.first_token_ns or 0) / 1e9
        last = (end.ended_ns or 0) / 1e9
        self._whole.observe(last - arrived)
        self._queue.observe(admitted - arrived)
        self._prefill.observe(first - admitted)
        self._decode.observe(last - first)
        self._inference.observe(last - admitted)
        later_tokens = len(stream.tokens) - 1
        if later_tokens:
            self._per_token.observe((last - first) / later_tokens)
        self._prompt.observe(len(stream.prompt))
        self._output.observe(len(stream.tokens))


class _Waiting:
    """The requests that hold no KV, wherever in the node they are. They are counted at a scrape."""

    def __init__(self, series: _Series, preparing: Mapping[tuple[Stage, int], int]) -> None:
        self.queued: Mapping[int, int] = {}  # these two by priority
        self.compiling: Mapping[int, int] = {}
        self._preparing = preparing
        whole = series.gauge("vllm:num_requests_waiting", "Requests that hold no KV yet.")
        whole.set_function(lambda: sum(count for _, _, count in self.counts()))
        meaning = "Those of them that are not yet in the queue."
        by_stage = series.family(Gauge, "kvplane:requests_preparing", meaning, "stage")
        for stage in get_args(Stage):
            series.of(by_stage, stage).set_function(partial(self._in_stage, stage))

    def counts(self) -> Iterator[tuple[str, int, int]]:
        """As stage, priority and count."""
        yield from (("queue", *entry) for entry in self.queued.items())
        yield from (("grammar", *entry) for entry in self.compiling.items())
        yield from ((*key, count) for key, count in self._preparing.items())

    def _in_stage(self, wanted: str) -> int:
        return sum(count for stage, _, count in self.counts() if stage == wanted)


class _ByClass:
    def __init__(self, series: _Series, waiting: _Waiting) -> None:
        self._series = series
        family = series.family
        self._counter = cache(series.of)  # a lookup by labels costs more than the count
        self._depth = family(Gauge, "kvplane:queue_depth", "Requests that wait for KV.", "class")
        self._ends = family(Counter, "kvplane:requests", "Ended requests.", "class", "outcome")
        meaning = "Ended requests, by whether they met their class's targets."
        self._attainment = family(Counter, "kvplane:attainment", meaning, "class", "result")
        self._waiting = waiting
        self._classes: tuple[ServiceClass, ...] = DEFAULT_CLASSES

    def follow(self, classes: tuple[ServiceClass, ...]) -> None:
        """Start each series at 0, or a rate would miss its first event."""
        self._classes = classes
        series = self._series
        self._depth.clear()
        for service_class in classes:
            self._watch_depth(service_class)
            for outcome in Outcome:
                series.of(self._ends, service_class.name, outcome)
            for result in ("met", "missed"):
                series.of(self._attainment, service_class.name, result)

    def note_end(self, end: Ended, stream: TokenStream) -> None:
        service_class = class_of(end.priority, self._classes)
        self._counter(self._ends, service_class.name, end.outcome).inc()
        if result := _result(end, stream, service_class):
            self._counter(self._attainment, service_class.name, result).inc()

    def _watch_depth(self, service_class: ServiceClass) -> None:
        def depth() -> int:
            classes = self._classes
            waiting = self._waiting.counts()
            return sum(
                n for _, priority, n in waiting if class_of(priority, classes) == service_class
            )

        self._series.of(self._depth, service_class.name).set_function(depth)


def _result(end: Ended, stream: TokenStream, targets: ServiceClass) -> str | None:
    """None if the client's own mistake, or its leaving in good time, ended the request."""
    ended_ns = end.ended_ns or time.monotonic_ns()
    first_token_ns = end.first_token_ns or ended_ns
    began_in_time = first_token_ns - stream.submission.arrived_ns <= targets.ttft_ns
    left = end.outcome in (Outcome.ABORTED, Outcome.MOVED)
    if end.outcome is Outcome.REFUSED or (left and began_in_time):
        return None
    later_tokens = len(stream.tokens) - 1
    kept_pace = later_tokens < 1 or ended_ns - first_token_ns <= targets.tpot_ns * later_tokens
    return "met" if end.outcome in _COMPLETED and began_in_time and kept_pace else "missed"


class _Decisions:
    def __init__(self, series: _Series) -> None:
        self._count = series.counter("kvplane:decisions", "Plans applied.")
        self._fallbacks = series.counter("kvplane:fallback_decisions", "Plans made in process.")
        meaning = "Snapshot to plan."
        self._latency = series.histogram("kvplane:decision_seconds", meaning, edges.SECONDS)
        self._wait = series.counter("kvplane:decision_wait_seconds", "The engine stood still.")
        self._preemptions = series.counter("vllm:num_preemptions", "Evictions.")
        meaning = "Verdicts, one for each live request in each plan."
        verdicts = series.family(Counter, "kvplane:verdicts", meaning, "verdict", "reason")
        self._granted = series.of(verdicts, "granted", "")
        # A later release's scheduler may give a reason that is not listed here.
        self._deferred = cache(lambda r: series.of(verdicts, "deferred", Reason(r).name.lower()))
        for known in Reason:
            self._deferred(known.value)
        self._preempted = {
            reason.value: series.of(verdicts, "preempted", reason.name.lower())
            for reason in (Reason.NO_BLOCKS, Reason.NO_SLOT)
        }

    def note(self, decided: Decided, report: Report) -> None:
        self._count.inc()
        self._fallbacks.inc(decided.fallback)
        self._latency.observe(decided.latency_ns / 1e9)
        self._wait.inc(decided.waited_ns / 1e9)
        self._preemptions.inc(decided.preempted)
        self._granted.inc(decided.granted)
        for reason, count in decided.deferred.items():
            self._deferred(reason).inc(count)
        for change in report.changes:
            if change.verdict == Verdict.PREEMPTED:
                self._preempted[change.reason].inc()


class _Speculation:
    def __init__(self, series: _Series) -> None:
        self._drafts = series.counter("vllm:spec_decode_num_drafts", "Drafts verified.")
        self._drafted = series.counter("vllm:spec_decode_num_draft_tokens", "Their tokens.")
        self._accepted = series.counter("vllm:spec_decode_num_accepted_tokens", "Those kept.")
        name = "vllm:spec_decode_num_accepted_tokens_per_pos"
        family = series.family(Counter, name, "Those kept, by their place in a draft.", "position")
        self._at_position = cache(partial(series.of, family))

    def note(self, drafts: Sequence[Speculated]) -> None:
        self._drafts.inc(len(drafts))
        self._drafted.inc(sum(draft.drafted for draft in drafts))
        self._accepted.inc(sum(draft.accepted for draft in drafts))
        by_length = collections.Counter(draft.accepted for draft in drafts)
        longer = len(drafts)
        for position in range(max(draft.drafted for draft in drafts)):
            longer -= by_length[position]
            self._at_position(position).inc(longer)


class _Images:
    """A span is a hit if the encoder did not run for it: its output or its KV was cached."""

    def __init__(self, series: _Series) -> None:
        self._queries = series.counter("vllm:mm_cache_queries", "Image spans of prompts.")
        self._hits = series.counter("vllm:mm_cache_hits", "Those that were not encoded.")
        self._spans = series.counter("kvplane:encoded_spans", "Image spans encoded.")
        self._tokens = series.counter("kvplane:encoded_tokens", "Their embedding tokens.")
        self._encoded = collections.Counter[str]()  # spans, by request

    def note(self, encodes: Sequence[EncodedSpan]) -> None:
        self._spans.inc(len(encodes))
        self._tokens.inc(sum(span.tokens for span in encodes))
        self._encoded.update(span.id for span in encodes)

    def note_end(self, end: Ended, stream: TokenStream) -> None:
        encoded = self._encoded.pop(end.id, 0)
        spans = len(stream.submission.images)
        if spans and end.first_token_ns:  # else it may have left before its spans were reached
            self._queries.inc(spans)
            self._hits.inc(max(0, spans - encoded))


class Metrics(Observer):
    def __init__(self, model_name: str, preparing: Mapping[tuple[Stage, int], int]) -> None:
        """`preparing` is kept current by the front end: its requests, by stage and priority."""
        self._series = series = _Series(model_name)
        self._waiting = _Waiting(series, preparing)
        self.registry = series.registry
        self._latencies = _Latencies(series)
        self._by_class = _ByClass(series, self._waiting)
        self._decisions = _Decisions(series)
        self._speculation = _Speculation(series)
        self._images = _Images(series)
        self._kv_blocks = 1
        self._recording = True
        gauge = series.gauge
        counter = series.counter
        self._running = gauge("vllm:num_requests_running", "Requests that hold KV.")
        self._queued = gauge("kvplane:queued_tokens", "Prompt tokens of requests yet to start.")
        self._kv_usage = gauge("vllm:kv_cache_usage_perc", "Fraction of KV blocks held, 0 to 1.")
        pool_labels = "block_size", "num_gpu_blocks", "cache_dtype", "state_blocks"
        self._pool = series.family(Gauge, "vllm:cache_config_info", "The KV pool.", *pool_labels)
        self._prompt = counter("vllm:prompt_tokens", "Prompt tokens of admitted requests.")
        self._generated = counter("vllm:generation_tokens", "Output tokens.")
        self._steps = counter("kvplane:steps", "Forward passes of the model.")
        self._queries = counter("vllm:prefix_cache_queries", "Prompt tokens looked up.")
        self._hits = counter("vllm:prefix_cache_hits", "Prompt tokens found at first admission.")
        self._lost = counter("kvplane:audit_lost_entries", "Entries the spool could not hold.")
        self._gaps = counter("kvplane:audit_gaps", "Stretches of such entries.")
        finished = series.family(Counter, "vllm:request_success", "Ends.", "finished_reason")
        self._finished = {end: series.of(finished, name) for end, name in _FINISHED_REASONS.items()}
        labels = "model_name", "reason"
        rejected = Counter("vllm:admission_rejections", "Refusals.", labels, registry=self.registry)
        self._rejected = {reason: rejected.labels(model_name, reason) for reason in Rejection}

    def watch_audit(self, shipper: Shipper) -> None:
        lag = self._series.gauge("kvplane:audit_lag_seconds", "Age of the oldest unshipped audit.")
        lag.set_function(lambda: shipper.lag.seconds)
        size = self._series.gauge("kvplane:audit_spool_bytes", "Size of the unshipped audit.")
        size.set_function(lambda: shipper.lag.bytes)

    def count_placements(self) -> Callable[[Assigned], None]:
        """For a router, which reports each to the result."""
        series = self._series
        given = series.family(Counter, "kvplane:placements", "Requests given a node.", "verdict")
        by_verdict = {each: series.of(given, each) for each in ("placed", "resumed", "moved")}
        own = series.counter("kvplane:fallback_placements", "Those that no scheduler decided.")

        def count(assigned: Assigned) -> None:
            by_verdict[assigned.verdict].inc()
            own.inc(assigned.placed.fallback)

        return count

    def note_ready(self, ready: Ready) -> None:
        self._kv_blocks = ready.kv_blocks
        self._by_class.follow(ready.classes)
        self._pool.clear()
        values = ready.block_size, ready.kv_blocks, ready.kv_cache_dtype, ready.state_blocks
        self._series.of(self._pool, *values).set(1)

    def note_report(self, report: Report, in_flight: Mapping[str, TokenStream]) -> None:
        if report.classes:
            self._by_class.follow(report.classes)
        self._waiting.queued = report.waiting
        self._waiting.compiling = report.compiling
        self._running.set(report.running)
        self._queued.set(report.waiting_tokens)
        self._kv_usage.set(1 - report.free_blocks / self._kv_blocks)
        self._generated.inc(len(report.tokens))
        self._steps.inc(report.stepped)
        if not report.recorded:
            self._lost.inc()
            self._gaps.inc(self._recording)
        self._recording = report.recorded
        yielded: Iterable[str] = report.yielded
        if report.drafts:
            self._speculation.note(report.drafts)
            yielded = dict.fromkeys(yielded)  # as in vLLM, tokens that come together end one pause
        if report.encodes:
            self._images.note(report.encodes)
        self._latencies.note_tokens(list(map(in_flight.__getitem__, yielded)))
        if report.decided:
            self._decisions.note(report.decided, report)
        if report.prompt_tokens:
            self._prompt.inc(report.prompt_tokens)
            self._queries.inc(report.prompt_tokens)
            self._hits.inc(report.cached_tokens)

    def note_end(self, end: Ended, stream: TokenStream) -> None:
        self._by_class.note_end(end, stream)
        self._images.note_end(end, stream)
        if end.outcome in self._finished:
            self._finished[end.outcome].inc()
        if end.outcome in _COMPLETED:
            self._latencies.note_completed(end, stream)
        elif end.rejection:
            self._rejected[end.rejection].inc()
