"""What the page is told, on each database."""

from contextlib import closing

import httpx
import pytest
from anyio.from_thread import start_blocking_portal

from kvplane.app.cli import main
from kvplane.common.http import start_http
from kvplane.common.listening import bind
from kvplane.contract.record.segment import Segment
from kvplane.controlplane.audit.store.database import Database
from kvplane.tools.timeline import lanes, load
from kvplane.tools.timeline.server import create_app
from support.recording import RecordedWorld, payloads


@pytest.fixture
def http(record_evening, db_url):
    listener = bind("127.0.0.1", 0, "--port")
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    with (
        closing(Database(record_evening(db_url), create=False)) as database,
        start_blocking_portal() as loop,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as client,
    ):
        app = create_app(database, password=None, local_only=True)
        server = loop.call(start_http, app, listener, None, 1)
        client.start = client.get("/api/extent").json()["start"]
        yield client
        loop.call(server.cleanup)


def window(http, first_ms=0, last_ms=20, route="window", **query):
    bounds = {"from": http.start + first_ms, "to": http.start + last_ms}
    return http.get(f"/api/{route}", params=bounds | query).raise_for_status().json()


def ids(found):
    return [lane["id"] for lane in found]


def test_lanes_tell_each_state_and_the_load_follows_each_step(http, record_evening, monkeypatch):
    seen = window(http)
    told = {
        lane["id"]: [
            (round(at - http.start), *filter(None, rest)) for at, *rest in lane["stretches"]
        ]
        for lane in seen["lanes"]
    }
    assert told == {
        "victim": [
            (0, "waiting"),
            (0, "prefill"),
            (1, "decode"),
            (4, "evicted", "urgent"),
            (8, "decode"),
        ],
        "urgent": [(4, "waiting"), (4, "decode")],
        "patient": [
            (4, "waiting"),
            (4, "waiting", "behind", "victim"),
            (8, "waiting", "no_slot"),
            (12, "decode"),
        ],
        "shed": [(4, "waiting")],
        record_evening.markup: [(16, "waiting"), (16, "turns")],
    }
    assert seen["lanes"][0]["waited"] == pytest.approx(4, abs=0.01)
    assert seen["lanes"][-1]["end"] >= http.start + 17.9, (
        "an unfinished one lasts as long as its node"
    )

    def at(series, ms):
        return seen["load"][series][int(ms * load.BUCKETS / 20)]

    assert [at("waiting", ms) for ms in (2.5, 5.5, 14.5)] == [0, 2, 0]
    assert [at("kv", ms) for ms in (1.5, 4.5, 14.5)] == [5 / 8, 2 / 8, 0]

    monkeypatch.setattr(load, "_MOST_DECODED", 0)
    peaks = window(http, -1000, 60_000)["load"]
    assert (max(peaks["waiting"]), max(peaks["kv"]), peaks["kv"][-1]) == (2, 7 / 8, 0)
    outline = window(http, -0.5, 29.5, route="outline")
    assert (sum(outline["arrivals"]), sum(outline["troubled"])) == (5, 2)
    assert sum(outline["arrivals"][35:56]) == 3


@pytest.mark.parametrize("max_tokens", [1, 3])
def test_a_request_counts_as_running_from_the_start_of_its_prefill(tmp_path, max_tokens):
    world = RecordedWorld(tmp_path)
    world.submit([0] * 8, max_tokens)
    world.write("append", world.engine.take_turn())
    world.step()
    world.write("close_segment")
    segment = Segment.from_payload(payloads(tmp_path)[-1])
    *_, arrived, began, ended = load._steps(segment)
    assert [(level.running, level.waiting) for level in (arrived, began)] == [(0, 1), (1, 0)]
    assert began.start_ms - arrived.start_ms < 0.1 < ended.start_ms - began.start_ms
    assert ended.running == (max_tokens > 1)


def test_windows_filters_and_search_choose_the_right_requests(http, record_evening, monkeypatch):
    def search(text):
        return ids(http.get("/api/search", params={"q": text}).json())

    assert ids(window(http, 9, 10)["lanes"]) == ["victim", "patient"]
    assert ids(window(http, q="%")["lanes"]) == ["patient", "shed"]
    assert ids(window(http, q="VICT")["lanes"]) == ["victim", "urgent"], "with its beneficiary"
    assert window(http, node="another")["lanes"] == window(http, 10**6, 10**7)["lanes"] == []
    assert search("AB" * 16) == search("chat") == ["urgent"]
    assert search(record_evening.markup) == [record_evening.markup], "an id goes before an alias"
    assert search("onerror") == ["victim", record_evening.markup]
    assert search("_") == []

    monkeypatch.setattr(lanes, "MOST_LANES", 4)
    crowded = window(http)
    assert (crowded["shown"], crowded["total"]) == (4, 5)
    assert {"victim", "urgent", "patient", record_evening.markup} <= set(ids(crowded["lanes"]))


def test_the_server_only_reads_and_names_each_mistake(http):
    for query in ("", "from=2&to=1", "from=nan&to=1", "from=0&to=inf", "from=0&to=1&q=%00"):
        assert http.get(f"/api/window?{query}").status_code == 400
    assert "no request 'nobody'" in http.get("/api/request?id=nobody").json()["error"]
    assert http.get("/static/%2e%2e/server.py").status_code == 404
    assert http.post("/api/window").status_code == 501
    assert http.get("/api/extent", headers={"host": "rebound.example"}).status_code == 403
    page = http.get("/", headers={"host": "localhost:8080"})
    assert "default-src 'self'" in page.headers["content-security-policy"]


def test_a_missing_database_is_a_mistake_and_is_not_created(tmp_path, capsys):
    assert main.run(["ui", "--db", f"sqlite:///{tmp_path}/none.db"]) == 2
    assert "There is no audit database" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
