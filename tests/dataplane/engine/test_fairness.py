"""Nobody starves: fair shares between tenants, and aging."""

import random
from collections import Counter
from itertools import combinations, count

import pytest

from kvplane.contract.settings import ServiceClass, TenantWeight
from kvplane.dataplane.engine.requests.request import Phase
from support.world import CLASSES, MS, World

WINDOW = 4
LAX = (ServiceClass("all", 0, ttft_ns=10**6 * MS, tpot_ns=10**6 * MS),)


def share_of_the_modest_tenant(quiet_steps=0, **settings):
    """One tenant keeps ten windows of long requests queued, the other two of short ones."""
    world = World(kv_blocks=200, max_num_seqs=WINDOW, max_num_batched_tokens=32, **settings)
    served = Counter()
    for step in range(-quiet_steps, 200):
        live = Counter(request.submission.tenant for request in world.live)
        modest = ("modest", 2 * WINDOW, 2) if step >= 0 else ("modest", 1, quiet_steps + 5)
        for tenant, wanted, size in (modest, ("flood", 11 * WINDOW, 5)):
            for _ in range(wanted - live[tenant]):
                world.submit([0], size, tenant=tenant)
        served.update(r.submission.tenant for r in world.step().yielded if step >= 20)
    return served["modest"] / served.total()


@pytest.mark.parametrize(
    "settings",
    [
        {"scheduling_policy": "priority"},
        {"scheduling_policy": "fcfs"},
        {"scheduling_policy": "slo", "classes": LAX},
        {"scheduling_policy": "slo", "classes": CLASSES},
        {"aging_ns": 20 * MS},
        {"quiet_steps": 150},
    ],
    ids=["priority", "fcfs", "slo", "slo with most late", "aging", "after a quiet time"],
)
def test_a_flood_leaves_another_tenant_its_share(settings):
    share = share_of_the_modest_tenant(fair_shares=True, **settings)
    print(f"share {share:.3f}")
    assert share == pytest.approx(0.5, rel=0.1)


def test_a_tenants_late_requests_get_its_share_beside_anothers_fresh_ones():
    world = World(max_num_seqs=2, scheduling_policy="slo", classes=CLASSES, fair_shares=True)
    burst = [world.submit([0], 2, tenant="b", priority=1) for _ in range(30)]
    for _ in range(80):
        world.submit([0], 2, tenant="a", priority=1)
        world.step()
    assert all(request.outcome for request in burst)


def test_shares_follow_weights_and_are_off_by_default():
    weighted = share_of_the_modest_tenant(
        fair_shares=True, tenant_weights=(TenantWeight("modest", 3),)
    )
    unshared = share_of_the_modest_tenant()
    print(f"shares {weighted:.3f} {unshared:.3f}")
    assert weighted == pytest.approx(0.75, rel=0.1)
    assert unshared < 0.2


@pytest.mark.parametrize("policy", ["priority", "slo"])
@pytest.mark.parametrize(("aging_ms", "outcome"), [(0, None), (40, "length")])
def test_under_lasting_overload_the_worst_class_finishes_only_with_aging(policy, aging_ms, outcome):
    classes = (ServiceClass("a", 0, 20 * MS, 5 * MS), ServiceClass("b", 7, 10**4 * MS, 50 * MS))
    world = World(max_num_seqs=2, scheduling_policy=policy, classes=classes, aging_ns=aging_ms * MS)
    for step in range(80):
        world.submit([0], 3)  # half as much again as two slots carry
        if step == 10:
            background = world.submit([1], 6, priority=7)
        world.step()
    assert background.outcome == outcome


@pytest.mark.parametrize("policy", ["priority", "slo"])
@pytest.mark.parametrize("renamed", [False, True], ids=["eight tenants", "always new tenants"])
def test_one_that_keeps_three_in_flight_gets_as_much_as_each_that_sends_one(policy, renamed):
    world = World(kv_blocks=60, scheduling_policy=policy, classes=LAX, fair_shares=True)
    names = count()
    clients = ["busy"] * 3 + [f"single {number}" for number in range(8)]
    latest = [None] * len(clients)
    sent = Counter()
    for _ in range(250):
        for at, client in enumerate(clients):
            if latest[at] is None or latest[at].outcome:
                tenant = f"new {next(names)}" if renamed and client != "busy" else client
                latest[at] = world.submit([0], 7 + at % 3, tenant=tenant)
                sent[client] += 1
        world.step()
    busy = sent.pop("busy")
    least = 0.6 if renamed else 0.9  # a name that is used once never pays for its request
    assert least * min(sent.values()) <= busy <= 1.5 * max(sent.values())
    remembered = world.live.shares._classes[0].idle
    assert len(remembered) < 30


@pytest.mark.parametrize("seed", range(6))
def test_tenants_that_both_queue_are_served_within_the_bound(seed):
    """Twice the tokens that the slots can hold, as docs/scheduling.md says."""
    rng = random.Random(seed)
    slots, longest = rng.randint(1, 4), 10
    weights = {tenant: rng.choice([1, 1, 2, 5]) for tenant in "abcde"}
    world = World(
        kv_blocks=60,
        max_num_seqs=slots,
        prefix_caching=False,
        scheduling_policy=["priority", "fcfs", "slo"][seed % 3],
        classes=LAX,
        fair_shares=True,
        tenant_weights=tuple(TenantWeight(*pair) for pair in weights.items()),
    )
    in_flight = {}
    spans = {}  # for each pair that queues: the differences of their service since they began to
    served = Counter()
    longest_span = 0
    for step in range(600):
        if step % 150 == 0:
            in_flight = {tenant: rng.choice([0, 1, 1, 3, 9, 9]) for tenant in weights}
        live = Counter(request.submission.tenant for request in world.live)
        for tenant, wanted in in_flight.items():
            for _ in range(wanted - live[tenant] if rng.random() < 0.9 else 0):
                prompt = [0] * rng.randint(1, longest // 2)
                world.submit(prompt, rng.randint(1, longest // 2), tenant=tenant)
        before = {request: request.account.computed for request in world.live}
        world.step()
        for request, computed in before.items():
            now = len(request.tokens) - 1 if request.outcome else request.account.computed
            served[request.submission.tenant] += (now - computed) / weights[
                request.submission.tenant
            ]
        queueing = {r.submission.tenant for r in world.live if r.phase is Phase.WAITING}
        spans = {pair: spans.get(pair, []) for pair in combinations(sorted(queueing), 2)}
        for (one, other), differences in spans.items():
            differences.append(served[one] - served[other])
            assert max(differences) - min(differences) <= 2 * slots * longest
            longest_span = max(longest_span, len(differences))
    assert longest_span > 50
