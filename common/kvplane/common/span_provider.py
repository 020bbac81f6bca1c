"""What tracing takes from OpenTelemetry's SDK, whose very import fails on some bad variables."""

import socket

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace import SpanContext

from kvplane.common.otel_variables import batch_size


class Ids(RandomIdGenerator):
    """The SDK has no other way to give a span its ids."""

    preset: SpanContext | None = None

    def generate_trace_id(self) -> int:
        return self.preset.trace_id if self.preset else super().generate_trace_id()

    def generate_span_id(self) -> int:
        return self.preset.span_id if self.preset else super().generate_span_id()


def provider(service: str, exporter: SpanExporter, ids: Ids) -> TracerProvider:
    defaults = {"service.name": service, "host.name": socket.gethostname()}
    resource = Resource.create(defaults).merge(OTELResourceDetector().detect())
    made = TracerProvider(resource=resource, shutdown_on_exit=False, id_generator=ids)
    made.add_span_processor(BatchSpanProcessor(exporter, max_export_batch_size=batch_size()))
    return made
