import time
from contextlib import closing
from types import SimpleNamespace
from unittest import mock

import pytest
from playwright.sync_api import expect, sync_playwright

from kvplane.controlplane.audit.store.commit import store
from kvplane.controlplane.audit.store.database import Database
from kvplane.dataplane.audit import spool as spools
from kvplane.dataplane.protocol.limits import QueueBounds
from support import needs
from support.recording import payloads, writer
from support.timeline_page import WAIT_MS, settled
from support.world import World

MARKUP = '<img src=x onerror="document.title=1">'
QUIET = """--disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync"""


@pytest.fixture(scope="module")
def browser():
    program = needs.program("chromium")
    expect.set_options(timeout=WAIT_MS)
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=program, args=QUIET.split())
        yield launched
        launched.close()


@pytest.fixture
def visit(browser):
    """The page may raise no error, and ask nothing of another server."""
    page, faults = browser.new_page(viewport={"width": 1366, "height": 768}), []
    page.set_default_timeout(WAIT_MS)
    page.on("pageerror", lambda error: faults.append(error))

    def visit(ui, address=""):
        page.ui = ui
        page.goto("about:blank")
        page.goto(ui.home + address)
        settled(page)
        return page

    page.on("request", lambda r: r.url.startswith(page.ui.home) or faults.append(r.url))
    yield visit
    page.close()
    assert faults == []
    assert "Traceback" not in page.ui.log


def play_evening(world, spool):
    spool.register(world.live)

    def run(steps):
        for _ in range(steps):
            spool.append(world.step())

    world.submit([0] * 10, 6, id="victim", priority=2, tenant=MARKUP, alias=MARKUP)
    run(4)
    world.submit([1] * 4, 4, id="urgent", tenant="chat", trace_id="ab" * 16)
    world.submit([2] * 4, 2, id="patient", priority=2, tenant="100%")
    world.submit([2] * 4, 2, id="shed", priority=2, tenant="100%")
    run(12)
    world.submit([2] * 2, 9, id=MARKUP)
    run(3)
    spool.close_segment()


@pytest.fixture
def record_evening(tmp_path):
    """Stores a short run of the real engine, with steps of 1 ms, that has each kind of lane."""

    def record(url):
        world = World(max_num_seqs=1, prefix_caching=False, bounds=QueueBounds(2))
        world.now = time.monotonic_ns()
        spool = writer(tmp_path / "spool")
        offset_ns = time.time_ns() - world.now
        clock = SimpleNamespace(
            monotonic_ns=lambda: world.now, time_ns=lambda: world.now + offset_ns
        )
        with mock.patch.object(spools, "time", clock):
            play_evening(world, spool)
        with closing(Database(url, create=True)) as database:
            database.upgrade()
            for payload in payloads(tmp_path / "spool"):
                store(database, payload)
        return url

    record.markup = MARKUP
    return record
