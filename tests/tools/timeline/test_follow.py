"""The page keeps up with two real nodes on one host."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from support.processes import events
from support.timeline_page import lanes, start_ui, view

pytestmark = pytest.mark.system

REQUESTS = 240
PER_SECOND = 30


def test_an_empty_page_goes_live_and_misses_no_request(processes, tiny_model, visit):
    scheduler = processes.scheduler()
    page = visit(start_ui(processes))
    expect(page.locator("#notice")).to_contain_text(processes.db)
    flags = "--scheduler", scheduler.address, "--fake-step-ms", 20
    nodes = [processes.node(tiny_model, *flags) for _ in range(2)]
    expect(page.locator("#notice")).to_contain_text("It knows 2 nodes. Send a request")

    def send(number):
        time.sleep(max(0, began_s + number / PER_SECOND - time.monotonic()))
        return nodes[number % 2].complete(max_tokens=2).json()["id"]

    began_s = time.monotonic()
    with ThreadPoolExecutor(16) as pool:
        sent = pool.map(send, range(REQUESTS))
        expect(page.locator(".lane").first).to_be_visible()
        page.reload()
        expect(page.locator("#follow")).to_have_attribute("aria-pressed", "true")
        ids = list(sent)
    expect(page.locator("#count")).to_have_text(f"{REQUESTS} requests in view")
    expect(page.locator(f".lane[data-id={ids[-1]}]")).to_be_in_viewport()
    expect(page.locator("#outline")).to_contain_text(f"{REQUESTS} requests")
    node_of = lanes(page, ".cell-node")
    assert set(node_of) == set(ids)
    assert node_of[ids[0]] != node_of[ids[1]]
    expect(page.locator(".strip")).to_have_count(2)

    for follows in (True, False):
        stream = nodes[0].stream()
        chunks = events(stream)
        running = next(chunks)["id"]
        page.goto(f"{page.ui.home}#follow=1&outcome=unfinished")
        page.click(f"#panel li button[data-id={running}]")
        expect(page.locator(".answer")).to_contain_text("Has not ended")
        expect(page.locator(".lane.selected .remark.quiet")).to_have_text("still running")
        if not follows:
            page.click("#follow")
        stream.close()
        expect(page.locator(".answer")).to_contain_text("Its client left")
        expect(page.locator(".lane.selected")).to_contain_text("its client left")
        assert ("follow" in view(page)) == follows
