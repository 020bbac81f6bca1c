"""Shedding early under `slo`, on a simulated node whose steps take 10 ms and 1 ms a token."""

import random
from dataclasses import replace

import pytest

from kvplane.contract.cost import StepCost
from kvplane.contract.settings import Limits, PolicySettings, ServiceClass
from kvplane.dataplane.engine.requests import overload
from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.dataplane.protocol.submission import Outcome, Rejection
from kvplane.tools.simulator.simulator import SimulatedNode, Simulation
from kvplane.tools.traces.trace import Row

MS = 10**6
S = 10**9
QUICK = ServiceClass("quick", 0, ttft_ns=S, tpot_ns=S)
PATIENT = ServiceClass("patient", 1, ttft_ns=10 * S, tpot_ns=S)
NODE = SimulatedNode(
    policy=PolicySettings("slo", classes=(QUICK, PATIENT)),
    limits=Limits(kv_blocks=4000, max_num_seqs=32, max_num_batched_tokens=512, waiting_window=32),
    block_size=16,
    max_model_len=40_000,
    bounds=QueueBounds(shed_early=True),
    cost=StepCost(base_ps=10_000 * MS, token_ps=1000 * MS),
)


@pytest.fixture(autouse=True)
def short_memory(monkeypatch):
    """So that a few hundred requests are lasting traffic."""
    monkeypatch.setattr(overload, "RECENT_REQUESTS", 200)


def row(at_s, prompt=200, output=2, service_class=QUICK, tenant="a", system=0):
    """`system` is the length of a prefix that all such rows share."""
    priority = service_class.priority
    return Row(0, int(at_s * S), prompt, output, (), system, priority=priority, tenant=tenant)


def poisson(rate, seconds, start=0, **shape):
    rng = random.Random(f"{rate} {shape}")
    at_s = start
    while (at_s := at_s + rng.expovariate(rate)) < start + seconds:
        yield row(at_s, **shape)


def play(rows, node=NODE):
    """The ended requests. A few go first, from which the node learns its cost."""
    warm_up = [row(-99 + 2 * n, 20 << n, rows[0].output_tokens) for n in range(6)]
    rows = sorted([*warm_up, *rows], key=lambda each: each.arrival_ns)
    coming = [
        each._replace(
            number=n,
            pieces=(9999, n) if each.piece_tokens else (n,),
            arrival_ns=each.arrival_ns + 100 * S,
        )
        for n, each in enumerate(rows)
    ][::-1]
    simulation = Simulation(coming, node)
    ended = []
    while coming or simulation.live:
        if coming and not simulation.site:
            simulation.site.idle_until(coming[-1].arrival_ns)
        while coming and coming[-1].arrival_ns <= simulation.site.now_ns:
            simulation.submit(coming.pop())
        ended += simulation.step()
    return [request for _, request in sorted(ended)[len(warm_up) :]]


def shed(requests):
    return [request for request in requests if request.outcome is Outcome.SHED]


def waits_s(requests):
    served = [request for request in requests if request.first_token_ns]
    return [(request.first_token_ns - request.submission.arrived_ns) / S for request in served]


def test_a_burst_is_served_late_up_to_ten_targets_and_the_rest_is_told_why():
    requests = play([row(0)] * 80)
    assert 45 <= len(waits_s(requests)) <= 50
    assert max(waits_s(requests)) < 20
    assert shed(requests) == requests[len(waits_s(requests)) :]
    last = requests[-1]
    assert (last.rejection, last.number) == (Rejection.OVERLOADED, 0)
    assert "class 'quick' now accepts 10 s" in last.detail


@pytest.mark.parametrize(
    "node",
    [
        replace(NODE, bounds=QueueBounds()),
        replace(NODE, policy=replace(NODE.policy, scheduling_policy="priority")),
    ],
    ids=["switched off", "another policy"],
)
def test_nobody_is_shed_early_unless_slo_may(node):
    assert not shed(play([row(0)] * 80, node))


def test_an_idle_node_accepts_a_prompt_that_takes_longer_than_any_deadline():
    assert waits_s(play([row(0, prompt=30_000)]))[0] > 30


def test_a_worse_class_backlog_does_not_shed_a_better_class():
    requests = play([row(0, prompt=2000, service_class=PATIENT)] * 60 + [row(0.1)])
    assert shed(requests[:-1])
    assert waits_s(requests[-1:])[0] < 1


TWO_SLOTS = replace(
    NODE, limits=replace(NODE.limits, max_num_seqs=2), cost=replace(NODE.cost, base_ps=100_000 * MS)
)
PACED = replace(
    NODE,
    policy=PolicySettings("slo", classes=(replace(QUICK, tpot_ns=200 * MS),)),
    cost=replace(NODE.cost, base_ps=120_000 * MS),
)


@pytest.mark.parametrize(
    ("node", "shape", "most_rate"),
    [
        (NODE, {}, 4.7),
        (TWO_SLOTS, {"prompt": 10, "output": 4}, 4.7),
        (PACED, {"prompt": 100, "output": 4}, 3),
    ],
    ids=["short of time", "short of slots", "steps cut short by the pace"],
)
def test_in_lasting_overload_the_accepted_are_on_time_and_the_node_stays_busy(
    node, shape, most_rate
):
    requests = play(list(poisson(1.5 * most_rate, 120, **shape)), node)
    assert max(waits_s(requests)) < 20
    assert all(request.number == 0 for request in shed(requests))
    settled = [request for request in requests if request.submission.arrived_ns > 190 * S]
    assert sum(wait < 1 for wait in waits_s(settled)) / 30 > 0.9 * most_rate
    assert "lasting overload" in shed(requests)[-1].detail


def test_the_worse_class_is_shed_first():
    quick = list(poisson(2.5, 150))
    requests = play([*quick, *poisson(4.5, 150, service_class=PATIENT)])
    assert {request.submission.priority for request in shed(requests)} == {PATIENT.priority}


def test_bursts_are_accepted_again_once_the_overload_is_over():
    requests = play([*poisson(7, 100), *[row(150)] * 20])
    assert "lasting overload" in shed(requests)[-1].detail
    assert not shed(requests[-20:])


def test_under_fair_shares_a_flood_sheds_only_its_own_tenant():
    node = replace(NODE, policy=replace(NODE.policy, fair_shares=True))
    requests = play([row(0)] * 80 + [row(0, tenant="b")], node)
    assert shed(requests[:-1])
    assert waits_s(requests[-1:])[0] < 1.5


def test_a_burst_with_one_system_prompt_counts_it_once():
    assert not shed(play([row(0, prompt=1030, system=1024)] * 40))


def test_earlier_cache_hits_do_not_make_unshared_prompts_look_cheap():
    cached = [row(n / 2, prompt=1030, system=1024) for n in range(100)]
    assert max(waits_s(play(cached + [row(60, prompt=1000)] * 40))) < 20


def test_one_prompt_that_is_too_long_for_the_bound_gets_nobody_shed():
    assert not shed(play([row(0, prompt=33_000), *[row(n, prompt=20) for n in range(1, 10)]]))


def test_aging_does_not_let_a_backlog_push_the_best_class_past_its_bound():
    node = replace(NODE, policy=replace(NODE.policy, aging_ns=5 * S))
    backlog = [row(0, prompt=2000, service_class=PATIENT)] * 40
    requests = play(backlog + [row(n, prompt=20) for n in range(1, 20)], node)
    assert not shed(requests[40:])
    assert max(waits_s(requests[40:])) < 20


def test_a_fair_share_does_not_carry_another_tenant_past_the_bound():
    node = replace(NODE, policy=replace(NODE.policy, fair_shares=True))
    rates = {"a": 4, "b": 1.5, "c": 1.5}
    rows = [each for tenant, rate in rates.items() for each in poisson(rate, 120, tenant=tenant)]
    assert max(waits_s(play(rows, node))) < 20
