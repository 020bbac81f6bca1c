"""Without Follow too, the page keeps up with segments that are stored after it was opened."""

import pytest
from playwright.sync_api import expect

from support.processes import Processes
from support.recording import RecordedWorld
from support.timeline_page import search, start_ui, view
from support.two_nodes import named

pytestmark = pytest.mark.system

# By the page's clock its first story takes a minute, which earns that route a long rest.
SLOW_STORY = """
const plainFetch = fetch, plainNow = performance.now.bind(performance);
let aheadMs = 0;
performance.now = () => plainNow() + aheadMs;
window.fetch = (url, options) => {
    if (url.includes("api/request")) aheadMs = 60e3;
    return plainFetch(url, options);
};
"""


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("late")) as processes:
        world = RecordedWorld(processes.folder / "earlier", age_s=600)
        world.submit([0], 1, id=named("earlier"))
        world.drain()
        world.ship(processes.db)
        ui = start_ui(processes)
        ui.db = processes.db
        yield ui


@pytest.fixture
def world(tmp_path):
    return RecordedWorld(tmp_path, age_s=10, node=tmp_path.name)


def test_a_link_that_comes_before_its_request_opens_it_later(ui, visit, world):
    awaited = named("awaited")
    page = visit(ui, f"#id={awaited}")
    expect(page.locator("#panel")).to_contain_text("No request matches")
    world.submit([0], 2, id=awaited)
    world.drain()
    world.ship(ui.db)
    expect(page.locator("#panel h2 code")).to_have_text(awaited)
    expect(page.locator(".lane.selected .stretch.decode")).to_be_in_viewport()
    assert view(page)["id"] == awaited


def test_a_list_of_found_requests_sees_them_end(ui, visit, world):
    for name in ("first", "second"):
        world.submit([0], 5, id=named(name), alias="pair")
    world.step()
    world.ship(ui.db, seal=False)
    page = visit(ui, "#from=0&to=1000&found=pair")
    expect(page.locator("#panel li")).to_contain_text(["still running"] * 2)
    world.drain()
    world.ship(ui.db)
    expect(page.locator("#panel")).not_to_contain_text("still running")
    expect(page.locator("#panel li")).to_have_count(2)


def test_a_story_ends_with_its_lane_even_if_it_was_slow_to_tell(ui, visit, world):
    slow = named("slow")
    world.submit([0], 5, id=slow)
    world.step()
    world.ship(ui.db, seal=False)
    page = visit(ui)
    page.add_init_script(SLOW_STORY)
    expect(visit(ui, f"#id={slow}").locator(".answer")).to_contain_text("Has not ended")
    world.drain()
    world.ship(ui.db)
    expect(page.locator(".answer")).not_to_contain_text("Has not ended")


def test_escape_closes_the_request_that_a_search_opened(ui, visit):
    page = visit(ui)
    search(page, named("earlier"))
    expect(page.locator(".answer")).to_be_visible()
    page.keyboard.press("Escape")
    assert "id" not in view(page)
