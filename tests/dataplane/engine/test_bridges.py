"""Leased steps that run while a plan is on its way. The world refuses any misuse of KV."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from kvplane.contract.cost import StepCost
from kvplane.contract.settings import POLICIES
from kvplane.dataplane.engine.loop import Pace
from kvplane.dataplane.protocol.sampling import SamplingParams
from support.world import (
    CLASSES,
    MS,
    VOCABULARY,
    HashModel,
    World,
    answer_after,
    output_of,
    undisturbed,
)


class Strict(HashModel):
    """It also notices a row that is given another's steering."""

    def forward(self, batch):
        steered = {row for row, how in enumerate(batch.sampling) if how and not how.plain}
        assert steered == {row for row in batch.states if batch.sampling[row]}
        assert all(batch.sampling[row] in (s.sampling, None) for row, s in batch.states.items())
        assert batch.work.tokens == len(batch.token_ids) == sum(batch.lengths)
        super().forward(batch)


def random_run(seed, policy):
    rng = random.Random(seed)
    world = World(
        model=Strict(2),
        kv_blocks=rng.randint(9, 30),
        longest=18,
        swap_blocks=rng.choice([0, 30]),
        max_num_seqs=rng.randint(1, 5),
        max_num_batched_tokens=rng.choice([4, 16]),
        max_lease_steps=rng.choice([2, 32]),
        scheduling_policy=policy,
        classes=CLASSES,
    )

    def traffic():
        while rng.random() < 0.35:
            earlier = rng.choice(world.requests).account.tokens[:6] if world.requests else []
            world.submit(
                [*earlier[: rng.randrange(7)], *rng.choices(range(VOCABULARY), k=2)],
                rng.randint(1, 10),
                priority=rng.randrange(3),
                stop_token_ids=frozenset({0} if rng.random() < 0.3 else ()),
                sampling=SamplingParams(seed=len(world.requests), min_tokens=rng.randrange(2)),
            )
        if world.live.unended and rng.random() < 0.05:
            world.live.abort(rng.choice(list(world.live.unended)))

    for _ in range(60):
        if not world.live.unended or rng.random() < 0.05:
            traffic()
        world.step(traffic, bridge=rng.randrange(4), overlap=rng.random() < 0.7)
    world.drain()
    return world


@pytest.mark.parametrize("policy", POLICIES)
def test_each_step_is_under_a_lease_and_each_plan_fits_the_state_that_it_meets(policy):
    seen = Counter()
    for seed in range(30):
        world = random_run(seed, policy)
        world.check_outputs()
        turns = [turn for turn in world.turns if turn.step]
        assert [turn.step.number for turn in turns] == list(range(1, len(turns) + 1)), seed
        given = Counter()
        for turn, following in zip(turns, [*turns[1:], None], strict=True):
            if decision := turn.decision:
                snapshot, plan, requests = (
                    decision.snapshot,
                    decision.plan,
                    decision.snapshot.requests,
                )
                assert snapshot.step == turn.step.number
                outputs = dict(zip(requests.number, requests.known - requests.prompt, strict=True))
                assert all(outputs[r.number] == given[r.number] for r in turn.yielded), seed
                granted = set(requests.number[plan.rows.tokens > 0])
            assert turn.step.number < plan.step + plan.lease
            assert {request.number for request in turn.yielded} <= granted
            given.update(request.number for request in turn.yielded)
            if turn.step.bridge:
                seen["abandoned" if not following or following.decision else turn.step.bridge] += 1
    assert min(seen[1], seen[2], seen[3], seen["abandoned"]) > 0


class Distant(World):
    """Steps take a millisecond, and each plan takes `round_trip_ns`."""

    round_trip_ns = 0

    def __init__(self):
        limits = {"kv_blocks": 400, "max_num_seqs": 16, "max_num_batched_tokens": 64}
        super().__init__(cost=StepCost(base_ps=1000 * MS), **limits)
        self.model.sample, self.model.collect = self.sample, self.collect

    def sample(self, batch):
        self.lands_ns = self.now + MS
        HashModel.sample(self.model, batch)

    def collect(self):
        self.now = max(self.now, self.lands_ns)
        return self.model.output

    def ask(self, snapshot):
        return answer_after(self, snapshot, self.round_trip_ns)

    def lost_share(self, steps, arrivals=True):
        """Of the time, with an arrival in each step that takes any."""
        began = self.now
        for _ in range(steps):
            self.step(lambda: arrivals and self.submit([1, 2], 6), bridge=None)
            self.now -= MS  # `collect` has counted it
        return 1 - steps * MS / (self.now - began)


@pytest.mark.parametrize("round_trip_ms", [1.5, 4.5])
def test_the_engine_bridges_for_as_long_as_plans_come_late(round_trip_ms):
    world = Distant()
    world.submit([0], 500)
    world.round_trip_ns = int(round_trip_ms * MS)
    assert world.lost_share(10) > 0.1
    assert world.lost_share(40) == 0
    assert max(turn.step.bridge for turn in world.turns) == int(round_trip_ms)
    assert world.lost_share(80, arrivals=False) == 0, "it asks before a lease runs out"
    world.round_trip_ns = MS // 2
    world.lost_share(330)
    assert not any(turn.step.bridge for turn in world.turns[-5:])


def test_two_late_plans_make_no_bridge_and_no_bridge_is_endless():
    pace = Pace(async_scheduling=True)
    running = SimpleNamespace(expected_ns=MS, landed_ns=MS, grants=SimpleNamespace(allowance=None))
    decision = SimpleNamespace(asked_ahead=True, asked_ns=0, latency_ns=5000 * MS)
    for expected in (0, 0, 0, 8):
        assert pace.bridge(running, leased_steps=0) == expected
        pace.note_start(SimpleNamespace(turn=SimpleNamespace(decision=decision), launch_ns=0))


def test_an_arrival_that_just_misses_a_snapshot_waits_for_two_bridges():
    world = World(kv_blocks=60)
    world.submit([0], 50)
    world.step(lambda: world.submit([1], 50), bridge=3)
    for _ in range(3 + 1 + 3 + 1):
        turn = world.step(lambda: world.submit([2], 1, id=f"at {len(world.turns)}"), bridge=3)
    assert (turn.step.number, [request.id for request in turn.admissions]) == (9, ["at 4"])


def test_a_model_with_a_window_is_never_bridged():
    world = World(windows=(0, 3), kv_blocks=30)
    request = world.submit([0, 1], 12)
    while not request.outcome:
        assert not world.step(lambda: world.submit([2], 1), bridge=2).step.bridge


def test_bad_logits_on_a_bridge_fail_their_request_alone():
    world = World(kv_blocks=30)
    bad, good = world.submit([0], 9), world.submit([1], 9)
    assert world.step(lambda: world.submit([2], 3), bridge=3).step.bridge == 3
    world.model.fail_next = True
    world.step()
    world.drain()
    assert (bad.outcome, output_of(good)) == ("error", undisturbed([1], 9))
    world.check_outputs()
