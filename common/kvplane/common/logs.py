"""One log format for every process, on standard error: text, or a JSON object a line.

The choice travels in the environment, so that child processes follow it.
"""

import json
import logging
import math
import os
import sys
from datetime import UTC, datetime
from typing import Any

FORMAT = "KVPLANE_LOG_FORMAT"
LEVEL = "KVPLANE_LOG_LEVEL"
REQUESTS = "KVPLANE_ENABLE_LOG_REQUESTS"

_TRACING_COMPLAINT_S = 60


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    """What the call gave as `extra={"fields": ...}`."""
    given = getattr(record, "fields", {})
    return {name: value for name, value in given.items() if value is not None}


class _Text(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__(f"%(asctime)s %(levelname)s {process}: %(message)s", "%Y-%m-%d %H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        pairs = (f" {name}={json.dumps(value)}" for name, value in _fields(record).items())
        return super().formatMessage(record) + "".join(pairs)


class _Json(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | _fields(record), default=str)


class _QuietTracing(logging.Filter):
    """OpenTelemetry logs each retry to a dead collector, and each bad header from a client."""

    _last_s = -math.inf

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith("opentelemetry"):
            return True
        due = record.created - self._last_s >= _TRACING_COMPLAINT_S
        if due:
            self._last_s = record.created
        return due


def configure(process: str) -> None:
    handler = logging.StreamHandler()
    as_json = os.environ.get(FORMAT) == "json"
    handler.setFormatter(_Json(process) if as_json else _Text(process))
    handler.addFilter(_QuietTracing())
    level = logging.getLevelNamesMapping().get(os.environ.get(LEVEL, "").upper(), logging.INFO)
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING))
    logging.captureWarnings(True)
    logging.getLogger("kvplane").setLevel(level)
    every_request = os.environ.get(REQUESTS) == "true"
    request_level = logging.INFO if every_request else max(level, logging.WARNING)
    logging.getLogger("kvplane.requests").setLevel(request_level)
    if as_json or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
