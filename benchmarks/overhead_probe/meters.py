"""Adds up the CPU time of the calls that do the audit and the tracing, in a file that all share."""

import functools
import os
import pkgutil
import time
from collections import Counter

import numpy as np

_NODE, _SCHEDULER = "kvplane.dataplane", "kvplane.controlplane"
_EXPORTER = "opentelemetry.exporter.otlp.proto.grpc.trace_exporter:OTLPSpanExporter"

# The part, the owner, its method, and whether the time counts for the part or against it.
CALLS = (
    ("Writing the spool", f"{_NODE}.engine.records.entries:EntryWriter", "append", 1),
    ("Writing the spool", f"{_NODE}.audit.spool:SpoolWriter", "close_segment", 1),
    ("Shipping", f"{_NODE}.audit.shipper:Shipper", "_ship_all", 1),
    ("Storing", f"{_SCHEDULER}.service:_Scheduler", "Record", 1),
    ("Making spans", f"{_NODE}.frontend.telemetry.traces:Traces", "begin", 1),
    ("Making spans", f"{_NODE}.frontend.telemetry.traces:Traces", "note_report", 1),
    ("Making spans", f"{_NODE}.frontend.telemetry.traces:Traces", "note_end", 1),
    ("Making spans", f"{_SCHEDULER}.traced:TracedPolicy", "decide", 1),
    ("Making spans", f"{_SCHEDULER}.traced", "decide", -1),
    ("Exporting spans", _EXPORTER, "export", 1),
)


def install(path: str) -> None:
    spent_ns = np.memmap(f"{path}/{os.getpid()}", np.int64, "w+", shape=len(CALLS))
    for slot, (_, owner_name, name, _) in enumerate(CALLS):
        owner = pkgutil.resolve_name(owner_name)
        setattr(owner, name, _metered(getattr(owner, name), memoryview(spent_ns), slot))


def _metered(call, spent_ns, slot):
    @functools.wraps(call)
    def metered(*args, **options):
        began_ns = time.thread_time_ns()
        try:
            return call(*args, **options)
        finally:
            spent_ns[slot] += time.thread_time_ns() - began_ns

    return metered


def seconds(folder) -> Counter[str]:
    spent = Counter()
    for file in folder.iterdir():
        for (part, *_, sign), ns in zip(CALLS, np.fromfile(file, np.int64).tolist(), strict=True):
            spent[part] += sign * ns / 1e9
    return spent
