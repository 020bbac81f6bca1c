"""Serving an aiohttp application, with certificates that can be replaced meanwhile."""

import asyncio
import json
import logging
import socket
import ssl
import threading
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvplane.common.descriptors import Room, for_clients
from kvplane.common.http_site import Occupancy, Overflow, Site
from kvplane.common.tls import Tls
from kvplane.common.watched import Watched

# Longer than clients and proxies keep an idle connection, or they would reuse a closed one.
_KEEP_ALIVE_S = 75
_LONGEST_HEADER_BYTES = 1 << 16
_MOST_HEADERS = 256


class _Rotating(ssl.SSLContext):
    """Gives each new connection to a context that has the files as they are now."""

    latest: Watched[ssl.SSLContext]

    def wrap_bio(self, *args: Any, **options: Any) -> ssl.SSLObject:
        return self.latest.value.wrap_bio(*args, **options)


def https_context(tls: Tls, verify_mode: ssl.VerifyMode) -> ssl.SSLContext | None:
    if not tls.certfile:
        return None

    def load() -> ssl.SSLContext:
        context = tls.context()
        context.verify_mode = verify_mode
        return context

    rotating = _Rotating(ssl.PROTOCOL_TLS_SERVER)
    rotating.latest = Watched(tls.paths, load)
    return rotating


async def start_http(
    app: web.Application,
    listener: socket.socket,
    https: ssl.SSLContext | None,
    grace_s: float,
    overflow: Overflow | None = None,
) -> web.AppRunner:
    """A handler is cancelled when its client leaves, or `grace_s` after the result's `cleanup`."""
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    occupancy = Occupancy(overflow or _plain_overflow(Room("HTTP", for_clients())))
    app.middlewares.insert(0, occupancy.middleware)
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        shutdown_timeout=grace_s / 2,  # aiohttp waits this long twice
    )
    await runner.setup()
    site = Site(
        runner,
        listener,
        https,
        occupancy,
        keepalive_timeout=_KEEP_ALIVE_S,
        max_line_size=_LONGEST_HEADER_BYTES,
        max_field_size=_LONGEST_HEADER_BYTES,
        max_headers=_MOST_HEADERS,
        auto_decompress=False,
        access_log=None,
    )
    await site.start()
    return runner


def serve_on_a_thread(app: web.Application, listener: socket.socket, room: Room) -> None:
    """For a process with no event loop of its own. It serves for as long as the process lives."""
    loop = asyncio.new_event_loop()
    loop.run_until_complete(start_http(app, listener, None, 0, _plain_overflow(room)))
    threading.Thread(target=loop.run_forever, name="http", daemon=True).start()


def _plain_overflow(room: Room) -> Overflow:
    return Overflow(room=room, body=json.dumps({"error": room.why_full}).encode())


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp's report of a malformed request quotes the bad line, which may hold a key."""
    error = record.exc_info and record.exc_info[1]
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)
