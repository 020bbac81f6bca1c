"""Logs, traces and the timeline page."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from urllib.parse import urlsplit

from kvplane.app.settings.audit import add_db
from kvplane.app.settings.common import DEFAULT, NewCommand, add_host, add_port
from kvplane.app.settings.security import add_login
from kvplane.common import logs

_UI_PORT = 8080


def _collector(text: str) -> str:
    """vLLM's users write HOST:PORT or grpc://HOST:PORT, and mean no TLS."""
    address = text.removeprefix("grpc://")
    with suppress(ValueError):
        url = urlsplit(address if "://" in address else f"http://{address}")
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url.geturl()
    raise ArgumentTypeError(f"{text!r} is not a collector's address, such as http://HOST:4317")


def add_telemetry(parser: ArgumentParser, *, requests: bool) -> None:
    add = parser.add_argument_group("logs and traces").add_argument
    meaning = "json writes one object a line" + DEFAULT
    add("--log-format", choices=["text", "json"], default="text", help=meaning)
    levels = ["debug", "info", "warning", "error"]
    meaning = "the least that is logged" + DEFAULT
    add("--log-level", type=str.lower, choices=levels, default="info", help=meaning)
    if requests:
        meaning = "log each request's end, with its ids and times but none of its text"
        add("--enable-log-requests", action="store_true", help=meaning)
    meaning = "send traces to this collector (default: as the OTEL_* variables say, or nowhere)"
    add("--otlp-traces-endpoint", metavar="URL", type=_collector, help=meaning)


def export_telemetry(args: Namespace) -> None:
    """Put those flags in the environment, where this process and its children read them."""
    if "log_format" not in args:
        return
    os.environ[logs.FORMAT], os.environ[logs.LEVEL] = args.log_format, args.log_level
    os.environ[logs.REQUESTS] = str(getattr(args, "enable_log_requests", False)).lower()
    if endpoint := args.otlp_traces_endpoint:
        # The SDK adds HTTP's usual path to the general variable, but not to the one for traces.
        specific = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
        os.environ.pop(specific, None)
        has_path = urlsplit(endpoint).path.strip("/")
        os.environ[specific if has_path else "OTEL_EXPORTER_OTLP_ENDPOINT"] = endpoint


def add_ui(command: NewCommand) -> None:
    ui = command("ui", "Serve a timeline of the audit, for a browser.")
    add_db(ui)
    add_host(ui)
    add_port(ui, "--port", _UI_PORT, "HTTP port")
    add_login(ui)
