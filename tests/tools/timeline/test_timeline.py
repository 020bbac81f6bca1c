"""What the page is told, on each database."""

from contextlib import closing, contextmanager

import httpx
import pytest
from anyio.from_thread import start_blocking_portal

from kvplane.app.cli import main
from kvplane.common.http import start_http
from kvplane.common.listening import bind
from kvplane.contract.record.segment import Segment
from kvplane.controlplane.audit.store.database import Database
from kvplane.dataplane.protocol.submission import Submission
from kvplane.tools.timeline import filters, listing, load
from kvplane.tools.timeline.server import create_app
from support import two_nodes
from support.recording import RecordedWorld, payloads
from support.world import MS


@contextmanager
def served(db_url):
    listener = bind("127.0.0.1", 0, "--port")
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    with (
        closing(Database(db_url, create=False)) as database,
        start_blocking_portal() as loop,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as client,
    ):
        app = create_app(database, password=None, local_only=True)
        server = loop.call(start_http, app, listener, None, 1)
        client.start = client.get("/api/extent").json()["start"]
        yield client
        loop.call(server.cleanup)


@pytest.fixture
def http(record_evening, db_url):
    with served(record_evening(db_url)) as client:
        yield client


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.system) for name in ("sqlite", "postgres")],
)
def fleet(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    url = f"sqlite:///{folder}/audit.db"
    if request.param == "postgres":
        url = request.getfixturevalue("postgres_server").new_database()
    with served(two_nodes.record(folder, url)) as client:
        yield client


def window(http, first_ms=0, last_ms=20, route="window", **query):
    bounds = {"from": http.start + first_ms, "to": http.start + last_ms}
    return http.get(f"/api/{route}", params=bounds | query).raise_for_status().json()


def everything(http, **query):
    return window(http, -1, 4 * 3600e3, **query)


def search(http, words, **query):
    return http.get("/api/search", params={"q": words} | query).raise_for_status().json()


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
        return seen["load"]["charts"][0][series][int(ms * load.BUCKETS / 20)]

    assert [at("waiting", ms) for ms in (2.5, 5.5, 14.5)] == [0, 2, 0]
    assert [at("kv", ms) for ms in (1.5, 4.5, 14.5)] == [5 / 8, 2 / 8, 0]

    monkeypatch.setattr(load, "_MOST_DECODED", 0)
    [peaks] = window(http, -1000, 60_000)["load"]["charts"]
    assert [set(peaks[series]) - {None} for series in ("waiting", "kv")] == [{2}, {7 / 8}]
    assert peaks["kv"][-1] is None, "nothing is known of the time after its last record"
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


def test_the_time_before_the_queue_is_in_the_lane_and_not_in_the_load(tmp_path, db_url):
    world = RecordedWorld(tmp_path)
    prepared_ns = {"grammar": 2 * MS, "tokenizing": 1 * MS, "grammar_queue": 7 * MS}
    world.now += 10 * MS
    world.live.submit(Submission("late", bytes(4), 2, world.now - 10 * MS, prepared_ns=prepared_ns))
    world.write("append", world.engine.take_turn())
    while world.live.unended:
        world.step()
    world.step()
    world.ship(db_url)
    with served(db_url) as http:
        seen = window(http)
    [lane] = seen["lanes"]
    told = [(round(at - http.start), reason) for at, _, reason, _ in lane["stretches"]]
    assert told[:4] == [(0, "tokenizing"), (1, "grammar_queue"), (8, "grammar"), (10, "")]
    assert lane["waited"] == pytest.approx(10, abs=0.01)
    assert not any(seen["load"]["charts"][0]["waiting"][: load.BUCKETS // 2 - 5])


def test_windows_and_search_choose_the_right_requests(http, record_evening):
    def found(words):
        return ids(search(http, words)["lanes"])

    assert ids(window(http, 9, 10)["lanes"]) == ["victim", "patient"]
    assert ids(window(http, q="100%")["lanes"]) == found("%") == ["patient", "shed"]
    assert window(http, node="another")["lanes"] == window(http, 10**6, 10**7)["lanes"] == []
    assert found("AB" * 16) == found("chat") == ["urgent"]
    assert found(record_evening.markup) == [record_evening.markup], "an id goes before an alias"
    assert found("onerror") == ["victim", record_evening.markup]
    assert found("_") == []

    assert ids(window(http, tenant=record_evening.markup)["lanes"]) == ["victim"]
    opened = window(http, tenant="100%", id="victim")
    aside = [lane["id"] for lane in opened["lanes"] if not lane["matches"]]
    assert (opened["total"], aside) == (2, ["victim", "urgent"]), "with its beneficiary"


@pytest.mark.parametrize(
    ("query", "total"),
    [
        ({}, two_nodes.TOTAL),
        ({"tenant": "acme"}, 150),
        ({"tenant": "acm"}, 0),
        ({"q": "acme"}, 150),
        ({"q": "chat"}, 3),
        ({"q": "chatcmpl"}, 0),
        ({"class": "patient"}, 2),
        ({"node": two_nodes.BUSY}, 2),
        ({"q": two_nodes.BUSY}, 2),
        ({"node": "gpu"}, two_nodes.TOTAL),
        ({"node": "gpu:800"}, 0),
        ({"outcome": "lost"}, 1),
        ({"outcome": "unfinished"}, 2),
        ({"tenant": "acme-eu", "node": two_nodes.QUIET, "outcome": "refused"}, 1),
    ],
    ids=str,
)
def test_filters_are_exact_and_counts_are_true(fleet, query, total, monkeypatch):
    monkeypatch.setattr(listing, "MOST_LANES", 10)
    seen = everything(fleet, **query)
    assert (seen["total"], len(seen["lanes"])) == (total, min(total, 10))
    assert sum(everything(fleet, route="outline", **query)["arrivals"]) == total


def test_the_menus_offer_what_the_audit_holds(fleet, monkeypatch):
    choices = window(fleet, route="choices")
    assert choices["node"] == [two_nodes.BUSY, two_nodes.QUIET]
    assert choices["outcome"] == ["length", "lost", "refused", "unfinished"]
    assert choices["class"] == ["patient", "quick", "steady"]
    monkeypatch.setattr(filters, "MOST_CHOICES", 1)
    assert everything(fleet, route="choices")["tenant"] == ["acme"], "the commonest"


def test_a_ranking_is_of_all_that_match_however_few_get_a_lane(fleet, monkeypatch):
    all_lanes = everything(fleet)["lanes"]
    for lane in all_lanes:
        starts = [start for start, *_ in lane["stretches"]]
        spans = zip(lane["stretches"], [*starts[1:], lane["end"]], strict=True)
        drawn = sum(end - start for (start, state, *_), end in spans if state == "waiting")
        assert lane["waited"] == pytest.approx(drawn, abs=0.01)
    monkeypatch.setattr(listing, "MOST_LANES", 5)
    for rank, first in (("waited", two_nodes.PATIENT), ("latency", two_nodes.MARATHON)):
        seen = everything(fleet, rank=rank)
        assert seen["ranked"][0] == first
        figures = sorted(lane[rank] for lane in seen["lanes"])
        assert figures == sorted(lane[rank] for lane in all_lanes)[-5:]
    followed = everything(fleet, follow=1, listed=1)
    assert set(ids(followed["lanes"])) == {*ids(all_lanes[-5:]), two_nodes.PATIENT}


def test_search_takes_what_explain_takes_and_counts_all_matches(fleet, monkeypatch):
    marathon = two_nodes.MARATHON
    traceparent = f"00-{two_nodes.TRACE}-b7ad6b7169203331-01"
    for words in (marathon, marathon[:11], marathon[5:13], "job-7", traceparent):
        assert ids(search(fleet, words)["lanes"]) == [marathon]
    assert search(fleet, two_nodes.CHOICES)["total"] == 4
    assert search(fleet, "chat")["total"] == 3
    assert search(fleet, "chatcmpl-")["total"] == 0
    alike = sum(each.startswith("chatcmpl-a") for each in two_nodes.ACME)
    assert search(fleet, "chatcmpl-a")["total"] >= alike > 5
    for listed in (50, 200):
        found = search(fleet, "acme", listed=listed)
        assert (found["total"], len(found["lanes"])) == (150, min(listed, 150))
    monkeypatch.setattr(filters, "_MOST_IDS", 0)  # as for a caller's id that thousands have
    assert search(fleet, "job-7")["total"] == search(fleet, traceparent)["total"] == 1


@pytest.mark.parametrize("most_decoded", [0, 1000], ids=["by segment", "by step"])
@pytest.mark.parametrize("span_ms", [(3000, 30_000), (11_200, 11_700)], ids=str)
def test_each_node_has_its_own_load_with_no_false_drop(fleet, span_ms, most_decoded, monkeypatch):
    monkeypatch.setattr(load, "_MOST_DECODED", most_decoded)
    busy, quiet = window(fleet, *span_ms)["load"]["charts"]
    assert (busy["node"], quiet["node"]) == (two_nodes.BUSY, two_nodes.QUIET)
    assert set(busy["running"]) == {1}, "also between its segments, which lie 2.5 s apart"
    assert quiet["running"].count(0) > 0.8 * load.BUCKETS, "it is idle between its bursts"


def test_of_many_nodes_those_with_the_longest_queues_are_charted(fleet, monkeypatch):
    monkeypatch.setattr(load, "MOST_NODES", 1)
    for node, nodes, charted in (("", 2, two_nodes.QUIET), (two_nodes.BUSY, 1, two_nodes.BUSY)):
        seen = everything(fleet, node=node)["load"]
        assert (seen["nodes"], [chart["node"] for chart in seen["charts"]]) == (nodes, [charted])


def test_the_server_only_reads_and_names_each_mistake(http):
    for query in ("", "from=2&to=1", "from=nan&to=1", "from=0&to=inf", "from=0&to=1&q=%00"):
        assert http.get(f"/api/window?{query}").status_code == 400
    for name in ("rank", "listed"):
        assert name in http.get(f"/api/window?from=0&to=1&{name}=x").json()["error"]
    assert http.get("/api/request?id=nobody").json() == {"story": None}
    assert http.get("/static/%2e%2e/server.py").status_code == 404
    assert http.post("/api/window").status_code == 501
    assert http.get("/api/extent", headers={"host": "rebound.example"}).status_code == 403
    page = http.get("/", headers={"host": "localhost:8080"})
    assert "default-src 'self'" in page.headers["content-security-policy"]


def test_a_missing_database_is_a_mistake_and_is_not_created(tmp_path, capsys):
    assert main.run(["ui", "--db", f"sqlite:///{tmp_path}/none.db"]) == 2
    assert "There is no audit database" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
