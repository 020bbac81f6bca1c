"""Nobody starves: fair shares between tenants, and aging."""

from collections import Counter

import pytest

from kvplane.contract.settings import ServiceClass, TenantWeight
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
