"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from huggingface_hub import constants

COMMIT = "c0ffee".ljust(40, "0")


class Hub(BaseHTTPRequestHandler):
    """Serves a folder as owner/model, and as owner/gated, whose files need a token."""

    def do_GET(self) -> None:
        path, folder = self.path.partition("?")[0], self.server.folder
        files = {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*.*")}
        if "/owner/model" not in path and "/owner/gated" not in path:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif path.endswith("/revision/typo"):
            self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
            self.answer(200, json.dumps(tree).encode(), {})
        elif path.startswith("/api/"):
            info = {
                "id": "owner/model",
                "sha": COMMIT,
                "siblings": [{"rfilename": f} for f in files],
            }
            self.answer(200, json.dumps(info).encode(), {})
        elif "/owner/gated" in path and self.headers["Authorization"] != "Bearer let-in":
            self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        elif asked := self.headers["Range"]:
            name = unquote(path.partition(f"/{COMMIT}/")[2])
            self.server.peeked.add(name)
            part = files[name][: int(asked.removeprefix("bytes=0-")) + 1]
            self.answer(206, part, {"Content-Range": f"bytes 0-{len(part) - 1}/{len(files[name])}"})
        else:
            name = unquote(path.partition(f"/{COMMIT}/")[2])
            self.server.served.add(name)
            self.answer(200, files[name], {"X-Repo-Commit": COMMIT, "ETag": digest(files[name])})

    def do_HEAD(self) -> None:
        self.do_GET()

    def answer(self, status: int, body: bytes, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # The reader of a header hangs up.
                self.wfile.write(body)


def digest(data: bytes) -> str:
    return hashlib.sha1(data).hexdigest()


@contextmanager
def hub_serving(folder, cache, monkeypatch):
    """The server has the names of the files that it has `served`, and of those `peeked` into."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder = folder
    server.served = set()
    server.peeked = set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield server
    server.shutdown()
    server.server_close()
