"""The standard OTEL_* variables.

OpenTelemetry's specification says to warn of a value that cannot be used, and to go on as if it
were not set. Python's SDK raises instead, so such values leave the environment before it looks.
"""

import logging
import os
import re
from urllib.parse import urlsplit

log = logging.getLogger(__name__)

HTTP = "http/protobuf"
GRPC = "grpc"

_HTTP_PORT = 4318
_OTLP = "OTEL_EXPORTER_OTLP_(TRACES_)?"
_QUEUE_SIZE = "OTEL_BSP_MAX_QUEUE_SIZE"
_BATCH_SIZE = "OTEL_BSP_MAX_EXPORT_BATCH_SIZE"


def wants_traces() -> bool:
    _keep_only("OTEL_SDK_DISABLED", "true|false", "true or false")
    if os.environ.get("OTEL_SDK_DISABLED") == "true":
        return False
    listed = os.environ.get("OTEL_TRACES_EXPORTER", "").lower().split(",")
    exporters = {name.strip() for name in listed} - {""}
    for name in sorted(exporters - {"otlp", "none"}):
        log.warning("Ignoring %r in OTEL_TRACES_EXPORTER. It takes otlp or none", name)
    return "otlp" in exporters or ("none" not in exporters and bool(otlp("ENDPOINT")))


def drop_unusable() -> None:
    _keep_only(f"{_OTLP}PROTOCOL", f"{GRPC}|{HTTP}", f"{GRPC} or {HTTP}")
    _keep_only(f"{_OTLP}TIMEOUT", r"\d+(\.\d*)?|inf", "a number")
    _keep_only(r"OTEL_(ATTRIBUTE|SPAN|EVENT|LINK)_\w+_LIMIT", r"\d+", "a whole number")
    _keep_only(r"OTEL_BSP_\w+", r"0*[1-9]\d*", "a whole number above 0")
    if protocol(otlp("ENDPOINT")) == HTTP:
        _keep_only(f"{_OTLP}COMPRESSION", "gzip|deflate|none", "gzip, deflate or none")
        return
    _keep_only(f"{_OTLP}COMPRESSION", "gzip|none", "gzip or none")
    if otlp("COMPRESSION") == "none":  # which the gRPC exporter does not know
        for name in _named(f"{_OTLP}COMPRESSION"):
            del os.environ[name]


def batch_size() -> int:
    """The SDK raises if a batch, by default of 512 spans, is larger than its queue."""
    return min(int(os.environ.get(_BATCH_SIZE, 512)), int(os.environ.get(_QUEUE_SIZE, 2048)))


def protocol(endpoint: str) -> str:
    """The one that is set. Otherwise gRPC, unless the endpoint is plainly HTTP's."""
    url = urlsplit(endpoint)
    looks_http = url.port == _HTTP_PORT or url.path.endswith("/v1/traces")
    return otlp("PROTOCOL") or (HTTP if looks_http else GRPC)


def otlp(name: str) -> str:
    """The exporter's setting for traces, or else the one for all signals."""
    general = os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
    return (os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or general).strip()


def _named(pattern: str) -> list[str]:
    return [name for name in os.environ if re.fullmatch(pattern, name)]


def _keep_only(names: str, values: str, wanted: str) -> None:
    """Both are patterns. As the specification says, case does not count, and empty means unset."""
    for name in _named(names):
        given = os.environ.pop(name)
        value = given.strip().lower()
        if re.fullmatch(values, value):
            os.environ[name] = value
        elif value:
            log.warning("Ignoring %s, which is %r. It takes %s", name, given, wanted)
