"""Exporting spans, as the standard OTEL_* variables ask. Without them nothing is sent anywhere.

A snapshot holds no trace id. A node and its scheduler each derive the ids of a decision's span,
and whether it is sampled, from the step's number and time.
"""

import hashlib
import threading
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanContext, TraceFlags

from kvplane.common import otel_variables
from kvplane.common.errors import UserError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

DECISIONS_PER_SPAN = 100  # and every one that evicts

_LAST_EXPORT_S = 3.0


class Tracing:
    def __init__(self, service: str, exporter: "SpanExporter") -> None:
        from kvplane.common import span_provider

        self._ids = span_provider.Ids()
        self._provider = span_provider.provider(service, exporter, self._ids)
        self.tracer = self._provider.get_tracer("kvplane")

    def decision(self, step: int, now_ns: int, evicts: bool) -> SpanContext | None:
        """The node's span for a decision, if that is sampled."""
        digest = hashlib.sha256(f"{step} {now_ns}".encode()).digest()
        trace_id, span_id, lot = map(int.from_bytes, (digest[:16], digest[16:24], digest[24:]))
        if lot % DECISIONS_PER_SPAN and not evicts:
            return None
        sampling = self._provider.sampler.should_sample(Context(), trace_id, "")
        if not sampling.decision.is_sampled():  # type: ignore[no-untyped-call]
            return None
        return SpanContext(
            trace_id, span_id, is_remote=True, trace_flags=TraceFlags(TraceFlags.SAMPLED)
        )

    def placement(self, asked_ns: int, is_notable: bool) -> SpanContext | None:
        """The same for a router's placement. No node has a step 0."""
        return self.decision(0, asked_ns, is_notable)

    def start_as(self, ids: SpanContext, name: str, **options: Any) -> Span:
        """Start a root span with these ids. No other thread may start one meanwhile."""
        self._ids.preset = ids
        try:
            return self.tracer.start_span(name, Context(), **options)
        finally:
            self._ids.preset = None

    def close(self) -> None:
        """Export what is left, but do not wait out the retries to a dead collector."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(_LAST_EXPORT_S)


def from_environment(service: str) -> Tracing | None:
    if not otel_variables.wants_traces():
        return None
    try:
        otel_variables.drop_unusable()
        return Tracing(service, _exporter(otel_variables.otlp("ENDPOINT")))
    except Exception as error:  # the SDK raises several kinds, some of them private
        raise UserError(f"Cannot set up tracing: {error}. Check the OTEL_* variables.") from None


def _exporter(endpoint: str) -> "SpanExporter":
    if otel_variables.protocol(endpoint) == otel_variables.HTTP:
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        return http.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

    url = urlsplit(endpoint)
    if url.scheme == "http" and url.port is None:  # gRPC would take 443, even without TLS
        endpoint = f"http://{url.netloc}:80"
    return grpc.OTLPSpanExporter(endpoint or None)
