"""What watches a node's traffic: its request log, its traces and its audit's gauges."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from kvplane.common import tracing
from kvplane.dataplane.audit.shipper import Shipper
from kvplane.dataplane.frontend.engine_client import EngineClient
from kvplane.dataplane.frontend.telemetry.request_log import RequestLog
from kvplane.dataplane.frontend.telemetry.traces import CallersTraceIds, Traces


@contextmanager
def watching(node: EngineClient, shipper: Shipper) -> Iterator[None]:
    node.metrics.watch_audit(shipper)
    if (exporting := tracing.from_environment("kvplane-node")) is None:
        node.observers += [CallersTraceIds(), RequestLog()]
        yield
        return
    node.observers += [Traces(exporting, node.model_name), RequestLog()]
    with closing(exporting):
        yield
