"""An operator looks into the audit of two nodes on one host, in headless Chromium."""

import re

import pytest
from playwright.sync_api import expect

from support import two_nodes
from support.processes import Processes
from support.timeline_page import box, lanes, search, settled, start_ui, view
from support.two_nodes import ACME, BUSY, MARATHON, PATIENT, QUIET, RUNNING, TOTAL, WAITING

pytestmark = pytest.mark.system

# Lanes that are asked for before the request is known come just after it is.
LANES_COME_LAST = """
const plainFetch = fetch, asked = Promise.withResolvers(), found = Promise.withResolvers();
window.fetch = async (url, options) => {
    const answer = await plainFetch(url, options);
    if (url.includes("search")) await asked.promise;
    if (url.includes("window")) await (asked.resolve(), found.promise);
    else if (/search|request/.test(url)) found.resolve();
    return answer;
};
"""


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("fleet")) as processes:
        two_nodes.record(processes.folder, processes.db)
        yield start_ui(processes)


@pytest.fixture
def page(visit, ui):
    page = visit(ui)
    page.click("#all")
    expect(page.locator("#count")).to_have_text(f"{TOTAL} requests in view")
    return page


def listed(page):
    return page.locator("#panel li button")


def is_open(page, request_id):
    expect(page.locator("#panel h2 code")).to_have_text(request_id)
    expect(page.locator(".lane.selected")).to_have_attribute("data-id", request_id)
    expect(page.locator(".lane.selected")).to_be_in_viewport()


def test_typing_a_name_shows_only_those_that_have_it(page):
    page.fill("#search", "acme")
    assert set(lanes(page)) == set(ACME)
    page.fill("#search", "chat")
    assert list(lanes(page, ".cell-tenant").values()) == ["chat"] * 3


def test_the_menus_filter_together_and_outlast_a_reload(page):
    page.select_option("#tenant", "acme-eu")
    assert set(lanes(page)) == {MARATHON, PATIENT, two_nodes.REFUSED}
    page.select_option("#class", "patient")
    page.select_option("#node", BUSY)
    page.reload()
    assert set(lanes(page)) == {MARATHON, PATIENT}
    expect(page.locator("#tenant")).to_have_value("acme-eu")
    expect(page.locator("#outline")).to_contain_text("2 requests")
    page.select_option("#outcome", "refused")
    expect(page.locator("#notice")).to_contain_text("No request in this range matches")
    page.click("#clear")
    expect(page.locator("#count")).to_have_text(f"{TOTAL} requests in view")


def test_a_long_request_that_never_waited_leads_by_latency(page):
    expect(listed(page).first).to_have_attribute("data-id", PATIENT)
    page.get_by_role("button", name="Longest latencies").click()
    page.reload()
    expect(listed(page).first).to_have_attribute("data-id", MARATHON)
    expect(listed(page).first).to_contain_text("took 35.0 s")


def test_a_range_is_the_last_minutes_or_between_two_times(page):
    page.select_option("#range", "1h")
    page.reload()
    assert set(lanes(page)) == {RUNNING, WAITING}
    page.select_option("#range", "other")
    page.fill("[name=minutes]", "200")
    page.click("#minutes button")
    expect(page.locator("#count")).to_have_text(f"{TOTAL} requests in view")
    assert view(page) == {"last": "200m"}
    page.select_option("#range", "other")
    page.fill("[name=from]", "2001-09-09T01:46:40")
    page.fill("[name=to]", "2001-09-09T01:46:50")
    page.click("#between button")
    assert view(page) == {"from": "1000000000000", "to": "1000000010000"}


def test_the_nodes_stand_side_by_side(page):
    nodes = lanes(page, ".cell-node")
    assert (nodes[MARATHON], nodes[ACME[0]]) == (BUSY, QUIET)
    search(page, MARATHON)
    is_open(page, MARATHON)
    busy, quiet = (page.locator(f".strip[data-of='{node}']") for node in (BUSY, QUIET))
    expect(busy).to_contain_text("1 waiting")
    expect(quiet).to_contain_text(re.compile(r"\d\d waiting"))
    plot, lane = box(page, "#load"), box(page, ".lane.selected .stretch.decode")
    for share in (0.1, 0.3, 0.5, 0.7):
        page.mouse.move(lane["left"] + share * lane["width"], plot["top"] + 10)
        expect(page.locator("#tip")).to_contain_text(re.compile(rf"{BUSY}: KV \d+%, 1 running"))
    quiet.locator(".node").click()
    expect(page.locator(".strip")).to_have_count(1)
    assert view(page)["node"] == QUIET


def test_opening_a_request_keeps_the_view_and_back_retraces_each_step(page):
    views = [view(page)]
    for act in (
        lambda: page.select_option("#node", QUIET),
        lambda: page.locator("#search").press_sequentially("acme", delay=200),
        lambda: listed(page).nth(40).click(),
    ):
        act()
        views.append(view(page))
    opened = views[-1]["id"]
    is_open(page, opened)
    assert views[-1] == views[0] | {"node": QUIET, "q": "acme", "id": opened}
    expect(page.locator("#search")).to_have_value("acme")
    for earlier in reversed(views[:-1]):
        page.go_back()
        expect(page.locator("#node")).to_have_value(earlier.get("node", ""))
        expect(page.locator("#search")).to_have_value(earlier.get("q", ""))
        expect(page.locator("#rank")).to_be_visible()
        assert view(page) == earlier
    for _ in views[1:]:
        page.go_forward()
    is_open(page, opened)


def test_a_link_scrolls_to_its_lane(page, visit, ui):
    whole = "&".join(f"{name}={value}" for name, value in view(page).items())
    for address in (f"{whole}&id={ACME[120]}", f"id={ACME[120]}", f"id={ACME[120][4:15]}"):
        is_open(visit(ui, f"#{address}"), ACME[120])
    page.goto(f"{ui.home}#{whole}&id={ACME[60]}")  # pasted over a page that is open
    is_open(page, ACME[60])


def test_a_link_scrolls_to_its_lane_in_whichever_order_the_answers_come(page, visit, ui):
    page.add_init_script(LANES_COME_LAST)
    lowest = max(two_nodes.FIRST_BURST)
    is_open(visit(ui, f"#id={lowest}"), lowest)


def test_search_counts_all_that_it_finds_and_takes_what_explain_takes(page):
    search(page, "acme")
    expect(page.locator("#panel h2")).to_contain_text("Found 150 requests")
    expect(listed(page)).to_have_count(50)
    page.get_by_role("button", name="Show more").click()
    expect(listed(page)).to_have_count(150)
    before = view(page)
    listed_last = listed(page).last.get_attribute("data-id")
    listed(page).last.click()
    is_open(page, listed_last)
    assert view(page).items() > before.items()
    page.keyboard.press("Escape")
    expect(listed(page).last).to_be_in_viewport()

    search(page, f"00-{two_nodes.TRACE}-b7ad6b7169203331-01")
    is_open(page, MARATHON)
    shown = lanes(page)
    for request_id in (ACME[7], f"{two_nodes.CHOICES}-11"):
        search(page, shown[request_id])
        is_open(page, request_id)
    search(page, two_nodes.CHOICES)
    expect(page.locator("#panel h2")).to_contain_text("Found 4 requests")


def test_a_story_names_and_tints_those_who_held_what_it_waited_for(page):
    search(page, PATIENT)
    is_open(page, PATIENT)
    expect(page.locator(".lane.related")).to_have_attribute("data-id", MARATHON)
    expect(page.locator("#panel .command")).to_contain_text(f"kvplane replay --request {PATIENT}")
    page.get_by_role("link", name=MARATHON[:11]).first.click()
    is_open(page, MARATHON)


def test_long_names_are_told_apart(page):
    assert len(set(lanes(page).values())) == TOTAL
    cut = [label for label in lanes(page, ".cell-tenant").values() if label.startswith("cust")]
    assert sorted(re.findall("a[bc]", label) for label in cut) == [["ab"], ["ac"]]


def test_only_failures_are_coloured_as_failures(page):
    failed = {key: words for key, words in lanes(page, ".failed").items() if words}
    assert failed == {two_nodes.LOST: "lost", two_nodes.REFUSED: "refused"}
    remarks = lanes(page, ".remark")
    assert remarks[RUNNING] == remarks[WAITING] == "its node is silent"
    assert not [words for words in remarks.values() if "behind cmpl" in (words or "")]


def test_a_mistake_in_the_address_is_named_and_the_page_goes_on(visit, ui):
    for address, named in (("#last=soon", "last=soon"), ("#rank=size", "waited or latency")):
        expect(visit(ui, address).locator("#warning")).to_contain_text(named)
    page = visit(ui, "#from=2&to=1&id=nobody")
    expect(page.locator("#panel")).to_contain_text("No request matches “nobody”")
    settled(page)
    expect(page.locator(".lane").first).to_be_visible()
