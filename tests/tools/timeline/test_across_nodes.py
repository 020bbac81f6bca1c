"""A request that changed its node, in headless Chromium."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from kvplane.controlplane.audit.store.commit import store
from kvplane.controlplane.audit.store.database import Database
from support import travels
from support.processes import Processes
from support.timeline_page import lanes, start_ui

pytestmark = pytest.mark.system


def test_it_has_one_lane_with_a_mark_at_each_change(visit, tmp_path):
    with Processes(tmp_path) as processes:
        with closing(Database(processes.db, create=True)) as database:
            database.upgrade()
            for payload in travels.of_nodes(tmp_path) + travels.of_router(tmp_path / "router"):
                store(database, payload)
        page = visit(start_ui(processes), "#node=a")
        assert lanes(page, ".cell-node") == {"far": "b"}
        expect(page.locator(".lane .hop-name").last).to_have_text("moved to b")
        expect(page.locator(".lane .hop")).to_have_count(2)
        expect(page.locator(".lane .stretch.between")).to_have_count(2)
        page.locator(".lane .stretch.decode").last.click()
        expect(page.locator("#panel")).to_contain_text("a → b → b")
        expect(page.locator("#panel")).to_contain_text("placed on a: 3,072 of 3,300 tokens cached")
        expect(page.locator(".lane.selected:not(.aside)")).to_have_count(1)
