"""The engine's work must not grow with the queue. It is counted in lines of Python, not timed."""

import gc
import random
import sys
from array import array

import pytest

from kvplane.contract.plan import Reason
from kvplane.contract.settings import POLICIES
from kvplane.dataplane.engine.requests import shortlist
from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.dataplane.protocol.submission import Submission
from support.world import CLASSES, MS, World

DAY = 86_400_000 * MS


def lines_run_by(work):
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return trace

    gc.disable()  # or other tests' finalisers would count
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
        gc.enable()
    return lines


def arrive(world, name, tenant, priority):
    prompt = array("i", [0]).tobytes()
    fields = {"tenant": tenant, "priority": priority, "deadline_ns": DAY}
    return world.live.submit(Submission(name, prompt, 5, world.now, **fields))


def full_queue(length, bound, tenants, **settings):
    world = World(bounds=QueueBounds(**{bound: length}, queue_timeout_ns=DAY), **settings)
    for number in range(length):
        arrive(world, f"q{number}", f"t{number % tenants}", 2)
    return world


@pytest.mark.parametrize("bound", ["max_num_queued_reqs", "max_num_queued_tokens"])
@pytest.mark.parametrize("tenants", [1, 10**6])
@pytest.mark.parametrize("settings", [{}, {"fair_shares": True}, {"aging_ns": MS}], ids=str)
def test_shedding_and_expiring_cost_the_same_for_any_queue(bound, tenants, settings):
    def cost(length):
        world = full_queue(length, bound, tenants, **settings)
        world.now += 2 * MS
        arrive(world, "ages the others", "new", 2)

        def work():
            assert arrive(world, "shed", "t0", 2).outcome == "shed"
            assert arrive(world, "urgent", "new", 0).outcome is None or "aging_ns" in settings
            world.live.expire()
            world.live.abort("q0")

        return lines_run_by(work)

    assert cost(1500) < 1.2 * cost(50)


def test_choices_hash_their_prompt_once():
    world = World(kv_blocks=600, max_num_batched_tokens=1000)
    choices = world.submit_choices(8, [1, 2, 0] * 300, 1)
    assert len({id(digest) for choice in choices for digest in choice.account.hashes}) == 450
    world.drain()
    world.check_outputs()
    assert choices[-1].cached_tokens == 898


def crowded(monkeypatch, most, **settings):
    """Return who got a token in each step, and the world."""
    monkeypatch.setattr(shortlist, "SHORTEST", most)
    rng = random.Random(1)
    world = World(max_num_seqs=3, kv_blocks=30, classes=CLASSES, **settings)
    for step in range(60):
        for _ in range(rng.randrange(5) if step < 30 else 0):
            tenant = f"t{rng.randrange(25)}"
            world.submit([0], rng.randint(1, 3), tenant=tenant, priority=rng.randrange(1, 6))
        world.step()
    world.drain()
    world.check_outputs()
    return [[request.id for request in turn.yielded] for turn in world.turns], world


@pytest.mark.parametrize(
    "settings",
    [{"scheduling_policy": "priority"}, {"scheduling_policy": "fcfs"}, {"aging_ns": 9 * MS}],
    ids=str,
)
def test_a_shortlist_changes_no_step(monkeypatch, settings):
    assert crowded(monkeypatch, 3, **settings)[0] == crowded(monkeypatch, 999, **settings)[0]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("fair_shares", [False, True])
def test_a_snapshot_is_short_for_any_number_of_tenants_and_nobody_goes_unmentioned(
    monkeypatch, policy, fair_shares
):
    _, world = crowded(monkeypatch, 3, scheduling_policy=policy, fair_shares=fair_shares)
    verdicts = {}
    hidden = 0
    for turn in world.turns:
        verdicts |= {change.request: change.reason for change in turn.changes}
        if turn.decision:
            snapshot = turn.decision.snapshot
            groups = 4 if policy == "slo" else 2  # two classes, and under slo their late
            assert len(snapshot) <= 3 + groups * 2 * 3 + sum(r.preemptions for r in verdicts)
            beyond = sum(reason == Reason.BEYOND_WINDOW for reason in verdicts.values())
            assert beyond == snapshot.backlog.hidden.sum()
            hidden = max(hidden, beyond)
    assert hidden > 5


def test_a_tenant_that_has_had_less_is_shown_although_it_came_last(monkeypatch):
    monkeypatch.setattr(shortlist, "SHORTEST", 4)
    world = World(max_num_seqs=2, kv_blocks=30, fair_shares=True)
    for number in range(40):
        world.submit([0], 3, tenant="ab"[number % 2])
    late = [world.submit([0], 3, tenant=tenant) for tenant in "cde"]
    for _ in range(9):
        world.step()
    assert [request.outcome for request in late] == ["length"] * 3
