"""`kvplane ui` with TLS and a password."""

from contextlib import closing
from types import SimpleNamespace

import httpx
import pytest

from kvplane.controlplane.audit.store.database import Database
from support.certificates import Authority
from support.guarded import http
from support.processes import Process


def test_the_timeline_needs_its_certificate_and_password(processes, tmp_path, monkeypatch):
    with closing(Database(processes.db, create=True)) as database:
        database.upgrade()
    authority = Authority(tmp_path)
    monkeypatch.setenv("KVPLANE_UI_PASSWORD", "hüsh:1")
    flags = *authority.server_flags(), "--ssl-ca-certs", authority.file
    ui = processes.start(Process, "ui", "--db", processes.db, "--port", 0, *flags)
    page = SimpleNamespace(url=ui.wait_for(r"is at (https://\S+)/")[1])
    known = authority.context(authority.issue("operator"))

    with pytest.raises(httpx.TransportError):
        http(page, authority.context(), path="/", auth=("me", "hüsh:1"))
    for path in ("/", "/api/extent"):
        assert http(page, known, path=path, auth=("me", "hüsh:1")).status_code == 200
        for wrong in ({}, {"auth": ("hüsh:1", "")}, {"key": "not base64"}, {"method": "PUT"}):
            refusal = http(page, known, path=path, **wrong)
            assert (refusal.status_code, refusal.content) == (401, b"")
            assert refusal.headers["www-authenticate"].startswith("Basic")
    assert "hüsh" not in ui.log
    assert "Traceback" not in ui.log
