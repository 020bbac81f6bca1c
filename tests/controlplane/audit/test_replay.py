import json
import random
from collections import Counter

import pytest

from kvplane.contract.settings import POLICIES
from kvplane.dataplane.protocol.submission import Outcome, Submission
from support import recording
from support.recording import RecordedWorld

on_sqlite = pytest.mark.parametrize("db_url", ["sqlite"], indirect=True)


@on_sqlite
@pytest.mark.parametrize(
    ("policy", "asks_ahead", "bridge"),
    [
        ("priority", False, 0),
        ("priority", True, 2),
        ("priority", True, 8),  # longer than the requests, so some are cut short
        *(pytest.param(policy, True, 0, marks=pytest.mark.system) for policy in POLICIES),
    ],
)
def test_random_runs_verify_add_up_and_replay_exactly(
    spool, db_url, command, sql, policy, asks_ahead, bridge
):
    totals = Counter()
    for seed in range(3):
        totals += recording.busy(spool, seed, policy, asks_ahead, bridge).ship(db_url).totals()
    command("audit", "verify")
    for spent, latency_ns in sql("SELECT spent_ns, latency_ns FROM requests"):
        parts = json.loads(spent or "{}").values()
        assert sum(parts) == latency_ns
        assert min(parts, default=1) > 0
    [replayed] = command("replay", "--json")
    assert [epoch["differs_at_step"] for epoch in replayed["epochs"]] == [None] * 3
    assert replayed["after"] == replayed["before"]
    for count in ("preemptions", "cached_tokens"):
        assert replayed["after"][count] == totals[count] > 0


@on_sqlite
def test_a_hybrid_verifies_and_replays_exactly(spool, db_url, command):
    totals = Counter()
    for seed, (policy, asks_ahead, bridge) in enumerate([("slo", False, 0), ("priority", True, 2)]):
        world = recording.busy(spool, seed, policy, asks_ahead, bridge, state=2)
        totals += world.ship(db_url).totals()
    command("audit", "verify")
    [replayed] = command("replay", "--json")
    assert [epoch["differs_at_step"] for epoch in replayed["epochs"]] == [None] * 2
    assert replayed["after"]["cached_tokens"] == totals["cached_tokens"] > 0


@on_sqlite
def test_asking_ahead_counts_even_where_it_left_no_plan(spool, db_url, command):
    recording.busy(spool, 56, "slo", asks_ahead=True).ship(db_url)
    assert "Every step ran as recorded" in command("replay")


@on_sqlite
def test_unfinished_requests_may_have_shared_their_output(spool, db_url, command):
    world = RecordedWorld(spool, kv_blocks=9, max_num_seqs=2)
    for _ in range(2):
        world.submit([0] * 3, 13)
    for _ in range(11):  # apart, they would not fit
        world.step()
    world.ship(db_url, seal=False)
    assert "Every step ran as recorded" in command("replay")


def test_a_larger_pool_spares_the_victim(eviction, command):
    [replayed] = command("replay", "--kv-blocks", 20, "--request", "background", "--json")
    [epoch], before, after = replayed["epochs"], replayed["before"], replayed["after"]
    assert (epoch["changes"], epoch["differs_at_step"]) == ({"kv_blocks": [6, 20]}, 3)
    assert [side["classes"]["batch"]["preemptions"] for side in (before, after)] == [1, 0]
    # With room for both it needs 7 steps of 19 tokens in all, and no recomputation.
    assert 0.01175 <= after["request"]["latency_s"] < before["request"]["latency_s"] == 0.01425
    assert replayed["control"]["preemptions"] == 1
    told = command("replay", "--scheduling-policy", "fcfs")
    assert "Judge a change against it" in told
    assert "scheduling_policy from priority to fcfs" in told
    assert "Every step ran as recorded" in command("replay", "--max-num-seqs", 3)


@on_sqlite
def test_only_the_given_flags_change_what_was_recorded(spool, db_url, command):
    recording.eviction(spool, scheduling_policy="fcfs", fair_shares=True).ship(db_url)
    [replayed] = command("replay", "--no-fair-shares", "--aging-seconds", 2, "--json")
    changes = {"fair_shares": [True, False], "aging_ns": [0, 2 * 10**9]}
    assert replayed["epochs"][0]["changes"] == changes
    assert "raise --kv-blocks to 50" in command("replay", "--max-model-len", 100, status=2)


@on_sqlite
def test_a_higher_rate_queues_and_prefixes_stay_shared(spool, db_url, command):
    world = RecordedWorld(spool, max_num_seqs=1, kv_blocks=20)
    for number in range(6):
        world.submit([0] * 6 + [1], 4, tenant="ab"[number % 2])
        world.drain()
        world.now += 10**7
    world.ship(db_url)

    def after(*flags):
        return command("replay", "--json", *flags)[0]["after"]

    recorded, slower, faster = after(), after("--rate-multiple", 0.5), after("--rate-multiple", 50)
    assert recorded["cached_tokens"] == slower["cached_tokens"] == faster["cached_tokens"] == 24
    assert slower["ttft_s"] == pytest.approx(recorded["ttft_s"], rel=0.02)
    assert faster["ttft_s"]["p99"] > 5 * recorded["ttft_s"]["p99"]
    assert after("--no-enable-prefix-caching")["cached_tokens"] == 0
    assert after("--rate-multiple", 50, "--max-num-queued-reqs", 1)["shed"] > 0
    assert after("--kv-blocks", 3)["refused"] == 6


@on_sqlite
def test_the_result_is_broken_down_by_tenant(spool, db_url, command):
    world = RecordedWorld(spool, max_num_seqs=1, waiting_window=8)
    for tenant in ["hog"] * 5 + ["acme"]:
        world.submit([0], 4, tenant=tenant)
        world.now += 1000
    world.drain()
    world.ship(db_url)
    [replayed] = command("replay", "--fair-shares", "--json")
    before, after = (replayed[side]["tenants"] for side in ("before", "after"))
    assert {name: each["requests"] for name, each in after.items()} == {"hog": 5, "acme": 1}
    assert after["acme"]["ttft_s"]["p99"] < before["acme"]["ttft_s"]["p99"] / 3
    assert after["hog"]["latency_s"]["p99"] > before["hog"]["latency_s"]["p99"]
    assert "\nacme    before" in command("replay", "--fair-shares")


@on_sqlite
def test_one_that_ended_before_the_queue_keeps_its_outcome(spool, db_url, command):
    world = RecordedWorld(spool)
    for prompt, part in ((b"", "tokenizing_queue"), (bytes(4), "grammar_queue")):
        submission = Submission(part, prompt, 1, world.now - 5, prepared_ns={part: 5})
        world.live.turn_away([submission], Outcome.EXPIRED, "")
    world.submit([0], 2)
    world.drain()
    world.ship(db_url)
    [replayed] = command("replay", "--rate-multiple", 2, "--json")
    assert [replayed["after"][count] for count in ("expired", "completed", "refused")] == [2, 1, 0]


def test_an_empty_audit_has_nothing_to_replay(database, command):
    assert "no segments of any request" in command("replay", status=2)


@on_sqlite
def test_fair_shares_replay_exactly_whatever_came_first_within_a_turn(spool, db_url, command):
    for seed in range(4):
        rng = random.Random(seed)
        world = RecordedWorld(spool, kv_blocks=40, max_num_seqs=2, fair_shares=True)
        for _ in range(60):
            for _ in range(rng.randrange(4)):
                if len(world.live) > 5:
                    world.live.abort(rng.choice(list(world.live.unended)))
                name = f"{seed}/{len(world.requests)}"
                world.submit([0], rng.randint(1, 5), id=name, tenant=rng.choice("abcde"))
            world.step()
        world.drain()
        world.ship(db_url)
    [replayed] = command("replay", "--json")
    assert [epoch["differs_at_step"] for epoch in replayed["epochs"]] == [None] * 4


@on_sqlite
def test_the_epochs_of_two_nodes_replay_together_on_a_fleet(tmp_path, db_url, command):
    for name in "ab":
        world = RecordedWorld(tmp_path / name, node=name, max_num_seqs=1, waiting_window=8)
        for number in range(4):
            submission = Submission(f"{name}{number}", bytes(4), 4, arrived_ns=world.now)
            world.live.submit(submission)
        world.drain()
        world.ship(db_url)

    [replayed] = command("replay", "--nodes", 8, "--json")
    assert replayed["nodes"] == 8
    assert [epoch["changes"] for epoch in replayed["epochs"]] == [{"nodes": [2, 8]}] * 2
    assert [replayed[side]["completed"] for side in ("before", "control", "after")] == [8] * 3
    assert replayed["after"]["ttft_s"]["max"] < replayed["before"]["ttft_s"]["max"]
    assert "One node sustains" in command("replay", "--find-nodes")
