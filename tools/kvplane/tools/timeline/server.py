"""The page's HTTP server. It needs nothing of the `node` extra, and only ever reads.

The routes under /api are the page's own, and change with it.
"""

import ipaddress
import json
import logging
import socket
from contextlib import suppress
from datetime import datetime
from http import HTTPStatus
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from kvplane.common.errors import UserError
from kvplane.controlplane.audit.query.story import stories
from kvplane.controlplane.audit.store.database import Database, UnreachableError
from kvplane.tools.timeline import history, lanes
from kvplane.tools.timeline.load import load
from kvplane.tools.timeline.login import GuardedHandler, GuardedServer, Login
from kvplane.tools.timeline.window import Window

log = logging.getLogger(__name__)

_FILES = {file.name: file for file in (files(__package__) / "static").iterdir()}
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_LATEST_MS = 10**14  # about the year 5000
_IDLE_S = 60


class TimelineServer(GuardedServer):
    def __init__(self, listener: socket.socket, database: Database, login: Login) -> None:
        super().__init__(listener.getsockname()[:2], _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.database, self.login = listener, database, login
        self.local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback


class _Handler(GuardedHandler):
    server: TimelineServer
    timeout = _IDLE_S

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        name = path.removeprefix("/") or "index.html"
        unguarded = self.server.local and self.server.login.is_open
        if unguarded and not _is_local(self.headers.get("Host", "")):
            # Or any site could read the audit, by pointing a name of its own at 127.0.0.1.
            self._fail(HTTPStatus.FORBIDDEN, "Open the page as localhost, or by its address.")
        elif name in _FILES:
            self._send(HTTPStatus.OK, _TYPES[name.rpartition(".")[2]], _FILES[name].read_bytes())
        else:
            self._answer(name, dict(parse_qsl(query)))

    def log_message(self, format: str, *args: Any) -> None:
        log.debug(format, *args)

    def _answer(self, route: str, query: dict[str, str]) -> None:
        try:
            answer = _read(self.server.database, route, query)
        except UnreachableError as error:
            self._fail(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
        except UserError as error:
            self._fail(HTTPStatus.BAD_REQUEST, str(error))
        else:
            if answer is None:
                self._fail(HTTPStatus.NOT_FOUND, "There is no such page. The timeline is at /.")
            else:
                self._send_json(HTTPStatus.OK, answer)

    def _fail(self, status: HTTPStatus, message: str) -> None:
        self._send_json(status, {"error": message})

    def _send_json(self, status: HTTPStatus, answer: object) -> None:
        body = json.dumps(answer, default=datetime.isoformat, separators=(",", ":"))
        self._send(status, "application/json", body.encode())

    def _send(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        with suppress(ConnectionError):  # the page drops answers that a zoom has outdated
            self.send_response(status)
            sized = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
            for name, value in (_HEADERS | sized).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)


def _read(database: Database, route: str, query: dict[str, str]) -> object:
    if any("\0" in value for value in query.values()):
        raise UserError("No id or name holds a NUL character. Leave it out.")
    text, selected = query.get("q", ""), query.get("id", "")
    if route == "api/request":
        return stories(database, selected)[0]
    with database.transaction() as connection:
        match route:
            case "api/extent":
                return history.extent(connection, query.get("node", ""))
            case "api/outline":
                return history.outline(connection, _window(query))
            case "api/window":
                found = lanes.in_window(connection, window := _window(query), text, selected)
                return found | {"load": load(connection, window)}
            case "api/search":
                return lanes.search(connection, text)
    return None


def _window(query: dict[str, str]) -> Window:
    with suppress(KeyError, ValueError):
        start_ms, end_ms = float(query["from"]), float(query["to"])
        if 0 <= start_ms <= end_ms - 0.001 <= _LATEST_MS:
            return Window(start_ms, end_ms, query.get("node", ""))
    raise UserError("Give `from` and a later `to`, in milliseconds since 1970.")


def _is_local(host_header: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host_header}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    return False
