"""The page's HTTP server. It needs nothing of the `node` extra, and only ever reads."""

import asyncio
import base64
import hmac
import ipaddress
import json
import logging
import signal
import ssl
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from http import HTTPStatus
from importlib.resources import files
from urllib.parse import urlsplit

from aiohttp import web

from kvplane.common.errors import UserError
from kvplane.common.http import https_context, start_http
from kvplane.common.listening import address, bind
from kvplane.common.tls import Tls
from kvplane.controlplane.audit.store.database import Database, UnreachableError
from kvplane.tools.timeline import routes

log = logging.getLogger(__name__)

_FILES = {file.name: file for file in (files(__package__) / "static").iterdir()}
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_LAST_BYTES_S = 1


def create_app(database: Database, *, password: str | None, local_only: bool) -> web.Application:
    """With `local_only`, a request must name the host as localhost or by a loopback address."""

    async def answer(request: web.Request) -> web.Response:
        if password is not None and not _has_password(request, password):
            challenge = {"WWW-Authenticate": 'Basic realm="kvplane", charset="UTF-8"'}
            return web.Response(status=HTTPStatus.UNAUTHORIZED, headers=challenge)
        if request.method != "GET":
            return _error(HTTPStatus.NOT_IMPLEMENTED, "The timeline only reads. Use GET.")
        if local_only and not _is_local(request.headers.get("Host", "")):
            # Or any site could read the audit, by pointing a name of its own at 127.0.0.1.
            return _error(HTTPStatus.FORBIDDEN, "Open the page as localhost, or by its address.")
        name = request.path.removeprefix("/") or "index.html"
        if name in _FILES:
            return _response(
                HTTPStatus.OK, _TYPES[name.rpartition(".")[2]], _FILES[name].read_bytes()
            )
        return await asyncio.to_thread(_query, database, name, request.query)

    app = web.Application()
    app.router.add_route("*", "/{path:(?s:.*)}", answer)
    return app


def serve(database: Database, *, host: str, port: int, tls: Tls, password: str | None) -> None:
    """Until SIGINT or SIGTERM."""
    https = https_context(tls, ssl.VerifyMode(tls.cert_reqs))
    listener = bind(host, port, "--port")
    bound_host, bound_port = listener.getsockname()[:2]
    is_open = password is None and not tls.mutual
    is_local = ipaddress.ip_address(bound_host).is_loopback
    if is_open and not is_local:
        log.warning("Whoever reaches this port can read the audit. Set --ui-password")

    async def until_signal() -> None:
        signalled = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, signalled.set)
        app = create_app(database, password=password, local_only=is_open and is_local)
        server = await start_http(app, listener, https, _LAST_BYTES_S)
        url = f"{'https' if https else 'http'}://{address(host, bound_port)}/"
        log.info("The timeline of %s is at %s", database, url)
        await signalled.wait()
        await server.cleanup()

    asyncio.run(until_signal())


def _has_password(request: web.Request, password: str) -> bool:
    """HTTP Basic, for which a browser asks by itself. Any user name will do."""
    _, _, encoded = request.headers.get("Authorization", "").partition(" ")
    with suppress(ValueError):
        _, _, given = base64.b64decode(encoded).partition(b":")
        return hmac.compare_digest(given, password.encode())
    return False


def _query(database: Database, route: str, query: Mapping[str, str]) -> web.Response:
    try:
        found = routes.read(database, route, query)
    except UnreachableError as error:
        return _error(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
    except UserError as error:
        return _error(HTTPStatus.BAD_REQUEST, str(error))
    if found is None:
        return _error(HTTPStatus.NOT_FOUND, "There is no such page. The timeline is at /.")
    return _json(HTTPStatus.OK, found)


def _error(status: HTTPStatus, message: str) -> web.Response:
    return _json(status, {"error": message})


def _json(status: HTTPStatus, value: object) -> web.Response:
    text = json.dumps(value, default=datetime.isoformat, separators=(",", ":"))
    return _response(status, "application/json", text.encode())


def _response(status: HTTPStatus, kind: str, body: bytes) -> web.Response:
    return web.Response(
        status=status, body=body, content_type=kind, charset="utf-8", headers=_HEADERS
    )


def _is_local(host_header: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host_header}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    return False
