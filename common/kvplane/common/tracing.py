"""Exporting spans, as the standard OTEL_* variables ask. Without them nothing is sent anywhere.

A snapshot holds no trace id. A node and its scheduler each derive the ids of a decision's span,
and whether it is sampled, from the step's number and time.
"""

import hashlib
import os
import socket
import threading
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace import Span, SpanContext, TraceFlags

from kvplane.common.errors import UserError

DECISIONS_PER_SPAN = 100  # and every one that evicts

_HTTP = "http/protobuf"
_GRPC = "grpc"
_HTTP_PORT = 4318
_LAST_EXPORT_S = 3.0


class _Ids(RandomIdGenerator):
    """The SDK has no other way to give a span its ids."""

    preset: SpanContext | None = None

    def generate_trace_id(self) -> int:
        return self.preset.trace_id if self.preset else super().generate_trace_id()

    def generate_span_id(self) -> int:
        return self.preset.span_id if self.preset else super().generate_span_id()


class Tracing:
    def __init__(self, service: str, exporter: SpanExporter) -> None:
        defaults = {"service.name": service, "host.name": socket.gethostname()}
        resource = Resource.create(defaults).merge(OTELResourceDetector().detect())
        self._ids = _Ids()
        self._provider = TracerProvider(
            resource=resource, shutdown_on_exit=False, id_generator=self._ids
        )
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self.tracer = self._provider.get_tracer("kvplane")

    def decision(self, step: int, now_ns: int, evicts: bool) -> SpanContext | None:
        """The node's span for a decision, if that is sampled."""
        digest = hashlib.sha256(f"{step} {now_ns}".encode()).digest()
        trace_id, span_id, lot = map(int.from_bytes, (digest[:16], digest[16:24], digest[24:]))
        if lot % DECISIONS_PER_SPAN and not evicts:
            return None
        sampling = self._provider.sampler.should_sample(Context(), trace_id, "")
        if sampling.decision is not Decision.RECORD_AND_SAMPLE:
            return None
        return SpanContext(
            trace_id, span_id, is_remote=True, trace_flags=TraceFlags(TraceFlags.SAMPLED)
        )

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
    endpoint = _setting("ENDPOINT")
    wanted = os.environ.get("OTEL_TRACES_EXPORTER", "").strip() or ("otlp" if endpoint else "none")
    if wanted == "none" or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    if wanted != "otlp":
        raise UserError(f"OTEL_TRACES_EXPORTER is {wanted!r}. Set it to otlp or none.")
    try:
        return Tracing(service, _exporter(protocol(endpoint)))
    except Exception as error:  # the SDK raises several kinds, some of them private
        raise UserError(f"Cannot set up tracing: {error}. Check the OTEL_* variables.") from None


def protocol(endpoint: str) -> str:
    """The one that is set. Otherwise gRPC, unless the endpoint is plainly HTTP's."""
    url = urlsplit(endpoint)
    looks_http = url.port == _HTTP_PORT or url.path.endswith("/v1/traces")
    return _setting("PROTOCOL") or (_HTTP if looks_http else _GRPC)


def _exporter(name: str) -> SpanExporter:
    if name == _GRPC:
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter()
    if name == _HTTP:
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        return http.OTLPSpanExporter()
    raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {name!r}, not {_GRPC} or {_HTTP}")


def _setting(name: str) -> str:
    general = os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
    return (os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or general).strip()
