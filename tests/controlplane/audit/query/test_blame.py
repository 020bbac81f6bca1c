"""Who is blamed for a wait, and what is advised. A step takes 1 ms and a quarter for each token."""

import re

import pytest

from kvplane.controlplane.audit.query import portions
from support.recording import RecordedWorld
from support.world import MS

on_sqlite = pytest.mark.parametrize("db_url", ["sqlite"], indirect=True)


@pytest.fixture
def world(spool, premigrated):
    def make(**options):
        usual = {"kv_blocks": 400, "max_num_batched_tokens": 64, "turns_per_segment": 50}
        return RecordedWorld(spool, **usual | options)

    return make


def crowd(world, *, backlog, **options):
    """With 8 slots, `hog` holds 7 and `small` 1. Then `acme` comes, after hog's backlog."""
    node = world(max_num_seqs=8, waiting_window=64, **options)
    node.submit([1] * 40, 8, id="small", tenant="small")
    for _ in range(7):
        node.submit([0], 12, tenant="hog")
    node.step()
    for _ in range(backlog):
        node.submit([0], 12, tenant="hog")
    node.now += 1000  # a replay tells requests apart by their arrivals
    node.submit([2], 1, id="acme", tenant="acme")
    return node


def finish(node, db_url):
    node.drain()
    node.ship(db_url)


def advised(command, name):
    return re.findall(rf"kvplane replay --request {name} (.*)", command("explain", name))


def shares(command, name, resource):
    [story] = command("explain", name, "--json")
    [wait] = (each for each in story["waits"] if each["resource"] == resource)
    return {each["tenant"]: each["seconds"] / wait["seconds"] for each in wait["tenants"]}


def test_a_long_wait_is_behind_the_queue_and_not_behind_its_first_head(world, db_url, command):
    node = world(max_num_seqs=2)
    for number in range(43):
        node.submit([0], 2, tenant="other" if number % 10 == 9 else "T")
    node.submit([0], 1, id="last", tenant="T")
    finish(node, db_url)
    [story] = command("explain", "last", "--json")
    assert story["answer"] == "waited 63 ms behind about 43 requests, mostly of tenant T"
    assert story["ahead"] == [{"tenant": "T", "requests": 39}, {"tenant": "other", "requests": 4}]
    assert advised(command, "last") == ["--max-num-seqs N"]


@on_sqlite
def test_one_that_was_ahead_throughout_is_named(world, db_url, command):
    node = world(max_num_seqs=1, waiting_window=4)
    node.submit([0], 9)
    node.step()
    for name in ("head", "second"):
        node.submit([0], 1, id=name)
    node.step()
    node.step()
    node.ship(db_url, seal=False)
    assert "waited 2.5 ms behind head, of tenant default" in command("explain", "second")


def test_holders_that_have_not_finished_are_blamed(world, db_url, command):
    node = crowd(world, backlog=0)
    for _ in range(8):
        node.step()
    node.ship(db_url, seal=False)
    assert shares(command, "acme", "slots") == pytest.approx({"hog": 7 / 8, "small": 1 / 8})
    assert "tenant hog held most of the slots (8" in command("explain", "acme").splitlines()[0]
    assert advised(command, "acme") == ["--max-num-seqs N"]
    assert "--fair-shares evicts nobody" in command("explain", "acme")


@on_sqlite
def test_a_short_request_is_blamed_for_its_recurrent_state(world, db_url, command):
    node = world(kv_blocks=260, state_blocks=100)
    node.submit([0] * 50, 9, tenant="long")
    node.submit([1], 9, tenant="short")
    node.step()
    node.submit([2], 1, id="third")
    finish(node, db_url)
    expected = {"long": 127 / 230, "short": 103 / 230}
    assert shares(command, "third", "blocks") == pytest.approx(expected, abs=0.02)


def test_holders_in_another_database_are_not_charged_to_the_rest(world, tmp_path, db_url, command):
    node = world(max_num_seqs=4)
    for _ in range(3):
        node.submit([0], 40, tenant="hog")
    node.step()
    node.ship(f"sqlite:///{tmp_path}/earlier.db", seal=False)
    node.submit([1], 8, tenant="small")
    node.submit([2], 1, id="acme", tenant="acme")
    finish(node, db_url)
    assert shares(command, "acme", "slots") == pytest.approx({"small": 1 / 4})
    told = command("explain", "acme")
    assert "held most of" not in told
    assert "Holders that were admitted in the database that its node used before" in told


@on_sqlite
def test_fair_shares_are_advised_and_do_help(world, db_url, command):
    finish(crowd(world, backlog=24), db_url)
    assert advised(command, "acme") == ["--fair-shares", "--max-num-seqs N"]
    [replayed] = command("replay", "--request", "acme", "--fair-shares", "--json")
    after, control = (replayed[side]["request"]["latency_s"] for side in ("after", "control"))
    assert after < control / 2
    assert advised(command, "r32") == ["--max-num-seqs N"], "they would not help the hog"


@on_sqlite
def test_fair_shares_are_not_mentioned_for_a_wait_on_a_better_class(world, db_url, command):
    node = world(max_num_seqs=1)
    node.submit([0], 9, tenant="vip")
    node.submit([0], 1, id="waiter", priority=2)
    finish(node, db_url)
    told = command("explain", "waiter")
    assert "tenant vip held most of the slots" in told
    assert "--fair-shares" not in told


@on_sqlite
@pytest.mark.parametrize(("waited_ms", "is_blamed"), [(2000, True), (5, False)])
def test_a_wait_for_the_compiler_names_its_causes(world, db_url, command, waited_ms, is_blamed):
    node = world()
    arrived_ns = node.now
    node.now += waited_ms * MS
    waited = {"arrived_ns": arrived_ns, "prepared_ns": {"grammar_queue": waited_ms * MS}}
    node.submit([0], 1, id="waiter", tenant="acme", **waited)
    finish(node, db_url)
    assert ("went to other grammars of tenant acme" in command("explain", "waiter")) == is_blamed


def test_totals_are_the_same_when_an_epoch_is_read_in_portions(world, db_url, command, monkeypatch):
    node = crowd(world, backlog=24, turns_per_segment=2)
    for _ in range(40):
        node.step()
        node.submit([3], 2, tenant="steady")
    node.ship(db_url, seal=False)
    [story] = command("explain", "small", "--json")
    asked = ["requests", "--group-by", "tenant", "--bucket", "20ms", "--limit", "0", "--json"]
    ranges = [[], ["--since", story["ended_at"]], ["--until", story["ended_at"]]]
    whole = [command(*asked, *flags) for flags in ranges]
    monkeypatch.setattr(portions, "_REQUESTS_IN_A_PORTION", 3)
    monkeypatch.setattr(portions, "_SEGMENTS_IN_A_RUN", 2)
    estimates = ("block_s", "delay_caused_s", "delay_to_others_s")

    def exact(rows):
        cells = ({name: row[name] for name in row if name not in estimates} for row in rows)
        return sorted(cells, key=lambda row: (row["bucket"], row["tenant"]))

    for flags, expected in zip(ranges, whole, strict=True):
        found = command(*asked, *flags)
        assert exact(found) == exact(expected)
        for name in estimates:
            total = sum(row[name] for row in expected)
            assert sum(row[name] for row in found) == pytest.approx(total, rel=0.05)


@on_sqlite
def test_what_is_on_is_not_advised(world, db_url, command):
    finish(crowd(world, backlog=24, fair_shares=True), db_url)
    assert "--fair-shares" not in command("explain", "acme")


@on_sqlite
@pytest.mark.parametrize(
    ("options", "others", "own", "flags"),
    [
        ({"scheduling_policy": "fcfs"}, 2, 0, ["--scheduling-policy priority", "--max-num-seqs N"]),
        ({}, 0, 2, ["--aging-seconds S", "--max-num-seqs N"]),
        ({"aging_ns": 10**12}, 0, 2, ["--max-num-seqs N"]),
    ],
)
def test_advice_for_a_wait_on_another_class(world, db_url, command, options, others, own, flags):
    node = world(max_num_seqs=1, waiting_window=8, **options)
    node.submit([0], 4, priority=others)
    node.step()
    node.submit([0], 1, id="waiter", priority=own)
    node.step()
    for _ in range(3):
        node.submit([0], 4, priority=others)
    finish(node, db_url)
    assert advised(command, "waiter") == flags


@on_sqlite
def test_an_eviction_for_a_slot_calls_for_slots(world, db_url, command):
    node = world(max_num_seqs=1)
    node.submit([0], 3, id="victim", priority=2)
    node.step()
    node.submit([1], 4)
    finish(node, db_url)
    assert advised(command, "victim") == ["--max-num-seqs N"]


@on_sqlite
def test_the_budget_goes_to_the_long_prompt_and_not_to_the_streams(world, db_url, command):
    node = world(max_num_seqs=8, max_num_batched_tokens=32)
    for _ in range(4):
        node.submit([0], 20, tenant="streams")
    node.step()
    node.submit([1] * 280, 1, tenant="long")
    node.submit([2], 1, id="waiter", tenant="long")
    finish(node, db_url)
    expected = {"long": 28 / 32, "streams": 4 / 32}
    assert shares(command, "waiter", "budget") == pytest.approx(expected, abs=0.01)
    flags = ["--max-num-batched-tokens N", "--long-prefill-token-threshold N"]
    assert advised(command, "waiter") == flags
    [first, _] = command("requests", "--group-by", "tenant", "--json")
    assert (first["tenant"], first["delay_to_others_s"]) == ("long", pytest.approx(4 * 0.07, 0.01))


@on_sqlite
def test_a_stretch_of_time_is_not_charged_with_the_prefill_of_another(world, db_url, command):
    node = world()
    node.submit([0], 40, tenant="stream")
    for number in range(40):
        node.step()
        node.submit([number + 1] * 8, 1, id=f"prompt-{number}", tenant="prompts")
    finish(node, db_url)
    since, until = (command("explain", f"prompt-{n}", "--json")[0]["arrived_at"] for n in (10, 20))
    rows = command("requests", "--group-by", "tenant", "--since", since, "--until", until, "--json")
    assert rows[0]["delay_to_others_s"] == pytest.approx(10 * 0.002, rel=0.05)


@on_sqlite
def test_a_shared_prefix_counts_once(world, db_url, command):
    node = world(max_num_seqs=8, kv_blocks=90, max_num_batched_tokens=200)
    node.submit([0] * 41, 1, tenant="sharing")
    node.drain()
    for last in range(4):
        node.submit([0] * 40 + [last], 4, tenant="sharing")
    large = node.submit([1] * 101, 4, tenant="large")
    node.step()
    node.submit([2] * 60, 1, id="waiter")
    node.step()
    exact = len(large.account.table) / (node.ledger.kv_blocks - node.ledger.free_blocks)
    finish(node, db_url)
    assert shares(command, "waiter", "blocks")["large"] == pytest.approx(exact, abs=0.03)


@on_sqlite
def test_one_whose_end_fell_in_a_gap_is_not_blamed_ever_after(world, db_url, command):
    node = world(max_num_seqs=1)
    node.submit([0], 2, id="swallowed")
    node.step()
    node.spool.write(lambda _: 1 / 0)  # as when the disk is full
    node.write = lambda *_: None
    node.drain()
    del node.write
    node.now += MS
    for name in ("holder", "waiter"):
        node.submit([0], 4, id=name)
    node.drain()
    node.ship(db_url, seal=False)
    [story] = command("explain", "waiter", "--json")
    assert {each["id"] for wait in story["waits"] for each in wait["requests"]} == {"holder"}


def test_the_culprit_leads_the_totals_and_not_the_longest_prompts(world, db_url, command):
    node = crowd(world, backlog=24)
    node.drain()
    node.submit([1] * 700, 1, tenant="harmless")
    finish(node, db_url)
    rows = {row["tenant"]: row for row in command("requests", "--group-by", "tenant", "--json")}
    assert next(iter(rows)) == "hog"
    assert (rows["harmless"]["share"] > 0.6, rows["harmless"]["delay_caused_s"]) == (True, 0)
    [acme] = command("explain", "acme", "--json")
    assert rows["acme"]["p99_latency_s"] == acme["latency_s"]
    assert rows["acme"]["slot_s"] + rows["acme"]["waited_s"] == pytest.approx(acme["latency_s"])
    # Its prompt of 350 blocks comes in 11 steps, and the blocks are taken before each.
    assert rows["harmless"]["block_s"] / rows["harmless"]["slot_s"] == pytest.approx(190, rel=0.05)
    hog = rows["hog"]
    assert hog["p50_ttft_s"] < hog["p99_ttft_s"] < hog["p99_latency_s"] == hog["max_latency_s"]
    assert 0.8 * rows["acme"]["waited_s"] < hog["delay_to_others_s"] < hog["delay_caused_s"]
    [alone] = command("requests", "--group-by", "tenant", "--tenant", "hog", "--json")
    assert alone == hog | {"share": 1}

    buckets = command("requests", "--group-by", "tenant", "--bucket", "20ms", "--json")
    own = [row for row in buckets if row["tenant"] == "hog"]
    assert len(own) > 5
    for name in ("requests", "slot_s", "waited_s", "delay_caused_s"):
        assert sum(row[name] for row in own) == pytest.approx(hog[name], rel=1e-4)
    assert max(row["slot_s"] for row in own) <= 8 * 0.02
    window = "--since", own[2]["bucket"], "--until", own[3]["bucket"]
    clipped = command("requests", "--group-by", "tenant", *window, "--json")[0]
    for name in ("slot_s", "waited_s"):
        assert clipped[name] == pytest.approx(own[2][name], rel=1e-4)
    assert "from (UTC)" in command("requests", "--bucket", "1h")
    assert "1ms or more" in command("requests", "--bucket", "0", status=2)
