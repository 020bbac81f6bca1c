"""`kvplane ui` in headless Chromium."""

import re
import shutil
import sqlite3
import time
from contextlib import closing

import pytest
from playwright.sync_api import expect

from kvplane.controlplane.audit.store.database import Database
from kvplane.tools.timeline.listing import MOST_LANES
from support import needs
from support.timeline_page import box, search, settled, start_ui

pytestmark = pytest.mark.system


@pytest.fixture
def open_page(processes, visit):
    ui = []

    def open_page():
        ui.append(start_ui(processes))
        opened_s = time.monotonic()
        page = visit(ui[0])
        page.opened_s = opened_s
        return page

    yield open_page
    assert ui[0].stop() == 0


def test_an_operator_sees_who_took_whose_place(open_page, processes, record_evening):
    record_evening(processes.db)
    page = open_page()
    expect(page.locator(".lane")).to_have_count(5)
    evicted = box(page, "[data-id=victim] .stretch.evicted")
    urgent = box(page, "[data-id=urgent] .stretch.decode")
    tail = box(page, ".arrow[data-beneficiary=urgent][data-victim=victim] circle")
    head = box(page, ".arrow path:last-child")
    assert urgent["top"] < tail["top"] < urgent["bottom"]
    assert head["top"] == pytest.approx(evicted["bottom"], abs=1)
    assert head["left"] < evicted["left"] < head["right"]
    assert box(page, ".depth")["height"] > 40
    expect(page.locator("[data-id=victim] .label")).to_contain_text("4.0 ms")
    expect(page.locator("[data-id=victim] .remark")).to_have_text("evicted for urgent")
    expect(page.locator(".lane[data-id=shed]")).to_contain_text("shed")

    page.mouse.move(evicted["left"] + 30, evicted["top"] + 5)
    expect(page.locator("#tip")).to_contain_text("evicted for urgent")
    page.mouse.click(evicted["left"] + 30, evicted["top"] + 5)
    expect(page.locator(".answer")).to_contain_text("once for urgent (priority 0)")
    expect(page.locator(".arrow.strong")).to_have_count(1)

    expect(page).to_have_url(re.compile("id=victim"))
    page.reload()  # the address holds the view
    expect(page.locator(".lane.selected")).to_have_attribute("data-id", "victim")
    assert box(page, "[data-id=victim] .stretch.evicted")["left"] == pytest.approx(
        evicted["left"], abs=60
    )

    settled(page)
    page.click("#in")
    assert box(page, "[data-id=victim] .stretch.evicted")["width"] > 1.5 * evicted["width"]
    settled(page)
    zoomed = page.evaluate("location.href")
    page.click("#all")
    expect(page).not_to_have_url(zoomed)
    settled(page)
    urgent, charts = box(page, "[data-id=urgent] .stretch.decode"), box(page, "#load")
    page.mouse.move(urgent["left"] + 2, charts["top"] + 50)
    page.mouse.down()
    page.mouse.move(urgent["right"] - 2, charts["top"] + 50, steps=2)
    page.mouse.up()
    expect(page.locator(".lane[data-id^='<img']")).to_have_count(0)
    assert box(page, "[data-id=urgent] .stretch.decode")["width"] > 3 * urgent["width"]

    search(page, "ab" * 16)
    expect(page.locator(".lane.selected")).to_have_attribute("data-id", "urgent")
    page.get_by_role("link", name="victim").first.click()
    expect(page.locator(".lane.selected")).to_have_attribute("data-id", "victim")
    search(page, "nobody")
    expect(page.locator("#panel")).to_contain_text("No request matches")


def test_an_empty_audit_fills_by_itself_and_markup_stays_text(open_page, processes, record_evening):
    with closing(Database(processes.db, create=True)) as database:
        database.upgrade()
    page, markup = open_page(), record_evening.markup
    expect(page.locator("#notice")).to_contain_text("no requests yet")
    expect(page.locator("#notice")).to_contain_text(f"kvplane serve MODEL --db {processes.db}")
    record_evening(processes.db)
    expect(page.locator(".lane")).to_have_count(5)
    expect(page.locator("#follow")).to_have_attribute("aria-pressed", "true")
    page.locator("#scroller").press("ArrowLeft")
    expect(page.locator("#follow")).to_have_attribute("aria-pressed", "false")
    page.click("#latest")

    def is_text_in(selector):
        expect(page.locator(selector)).to_contain_text(markup)
        assert page.locator("img").count() == 1, "only the logo"

    is_text_in("#panel")
    is_text_in("#tenant")
    page.hover(".lane[data-id=victim]")
    is_text_in("#tip")
    search(page, "onerror")
    expect(page.locator("#panel h2")).to_contain_text("Found 2 requests")
    page.click("#panel li button")
    is_text_in("#panel h2")
    search(page, markup + "?")
    expect(page.locator("#panel h2")).to_contain_text("Nothing to show")
    is_text_in("#panel h2 + p")
    assert page.title() == "kvplane timeline"


def test_an_older_database_is_shown_with_a_warning_that_it_stands_still(open_page, processes):
    shutil.copy(needs.REPOSITORY / "tests/stored/format-1/audit.db", processes.folder)
    page = open_page()
    expect(page.locator("#warning")).to_contain_text(f"kvplane db upgrade --db {processes.db}")
    page.locator("#panel li button").first.click()
    expect(page.locator(".answer")).to_be_visible()


def repeat(path, copies):
    """Store the whole audit again and again, each copy a second before the last."""
    times = (
        "at",
        "arrived_at",
        "admitted_at",
        "first_token_at",
        "ended_at",
        "opened_at",
        "closed_at",
    )

    def cell(table, name):
        if name in times:
            return f"datetime(substr({name}, 1, 19), -n || ' seconds') || substr({name}, 20)"
        if name in ("id", "request_id", "beneficiary", "waits_for", "trace_id"):
            return f"{name} || '.' || n"
        return "sequence + 10 * n" if (table, name) == ("segments", "sequence") else name

    numbers = f"WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c WHERE n < {copies})"
    with closing(sqlite3.connect(path)) as connection, connection:
        for table in ("requests", "events", "segments"):
            names = [row[1] for row in connection.execute(f"PRAGMA table_info({table})")]
            cells = ", ".join(cell(table, name) for name in names)
            connection.execute(f"{numbers} INSERT INTO {table} SELECT {cells} FROM c, {table}")
        copied = "ended_at IS NULL AND id LIKE '%>.%'"  # or each would last until the very end
        connection.execute(f"UPDATE requests SET ended_at = arrived_at WHERE {copied}")


def test_the_page_draws_a_bounded_part_of_100_000_requests(open_page, processes, record_evening):
    """`pytest -s` prints how long each step takes."""
    record_evening(processes.db)
    repeat(processes.folder / "audit.db", 19_999)
    page = open_page()

    def took(what, since_s):
        settled(page)
        print(f"{what}: {time.monotonic() - since_s:.2f} s")

    took("Opening", page.opened_s)
    expect(page.locator("#outline")).to_contain_text("100,000 requests")
    began_s = time.monotonic()
    page.click("#all")
    expect(page.locator("#count")).to_contain_text(f"The {MOST_LANES:,} longest waits of 100,000")
    took("All at once", began_s)
    assert page.locator(".lane").count() < 40, "only the rows in sight"
    began_s = time.monotonic()
    search(page, "victim.12345")
    expect(page.locator(".answer")).to_contain_text("urgent.12345")
    took("Finding and explaining one", began_s)
    expect(page.locator(".lane.selected")).to_be_in_viewport()
