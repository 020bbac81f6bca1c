"""TLS and a password for `kvplane ui`, whose server is the standard library's."""

import base64
import hmac
import logging
import ssl
from argparse import Namespace
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from kvplane.app.settings.security import port_tls
from kvplane.common.errors import UserError
from kvplane.common.watched import Watched

log = logging.getLogger(__name__)

_HANDSHAKE_S = 60


class Login:
    def __init__(self, args: Namespace) -> None:
        tls = port_tls(args)

        def load() -> ssl.SSLContext:
            context = tls.context()
            context.verify_mode = ssl.VerifyMode(tls.cert_reqs)
            return context

        if args.ui_password == "":
            raise UserError("--ui-password is empty. Give one, or leave the flag out.")
        self._password: str | None = args.ui_password
        self.context = Watched(tls.paths, load) if tls.certfile else None
        self.scheme = "https" if tls.certfile else "http"
        self.is_open = not (self._password or tls.mutual)

    def accepts(self, authorization: str) -> bool:
        """HTTP Basic, for which a browser asks by itself. Any user name will do."""
        if self._password is None:
            return True
        with suppress(ValueError):
            _, _, given = base64.b64decode(authorization.partition(" ")[2]).partition(b":")
            return hmac.compare_digest(given, self._password.encode())
        return False


class GuardedServer(ThreadingHTTPServer):
    login: Login

    def finish_request(self, request: Any, client_address: Any) -> None:
        """This runs in the connection's thread, so a slow handshake holds up nobody else."""
        if self.login.context is None:
            return super().finish_request(request, client_address)
        request.settimeout(_HANDSHAKE_S)
        try:
            secured = self.login.context.value.wrap_socket(request, server_side=True)
        except OSError as error:
            return log.debug("No TLS with %s: %s", client_address[0], error)
        with secured, suppress(ssl.SSLError):
            return super().finish_request(secured, client_address)


class GuardedHandler(BaseHTTPRequestHandler):
    server: GuardedServer

    def parse_request(self) -> bool:
        """Every method and path passes here."""
        if not super().parse_request():
            return False
        if self.server.login.accepts(self.headers.get("Authorization", "")):
            return True
        self.send_response(HTTPStatus.UNAUTHORIZED)
        self.send_header("WWW-Authenticate", 'Basic realm="kvplane", charset="UTF-8"')
        self.send_header("Content-Length", "0")
        self.end_headers()
        return False
