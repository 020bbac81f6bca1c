"""A plan that is made during the step before. The world's ledger and model refuse a misfit."""

import random
from collections import Counter

import pytest

from kvplane.contract.plan import Verdict
from kvplane.contract.settings import POLICIES
from kvplane.dataplane.runner.threaded import Threaded
from support.machine import LAYER_GROUPS
from support.world import CLASSES, VOCABULARY, HashModel, World, output_of


def random_world(rng, policy, windows=None):
    windows = windows or rng.choice(LAYER_GROUPS)
    return World(
        windows=windows,
        model=Threaded(HashModel(2, windows)) if rng.random() < 0.1 else None,
        kv_blocks=rng.randint(7, 14) * len(windows),
        longest=14,
        swap_blocks=rng.choice([0, 30]),
        max_num_seqs=rng.randint(1, 5),
        waiting_window=rng.choice([None, 2]),
        max_num_batched_tokens=rng.choice([3, 16]),
        scheduler_reserve_full_isl=rng.random() < 0.5,
        scheduling_policy=policy,
        classes=CLASSES,
    )


def traffic(world, rng, surprises):
    while rng.random() < 0.35:
        prompt = [0] * rng.randrange(4) + rng.choices(range(VOCABULARY), k=rng.randint(1, 4))
        stops = frozenset({0} if surprises and rng.random() < 0.5 else ())
        world.submit(prompt, rng.randint(1, 7), priority=rng.randrange(3), stop_token_ids=stops)
    if surprises and world.live.unended and rng.random() < 0.1:
        world.live.abort(rng.choice(list(world.live.unended)))


def run_ahead(seed, policy, surprises):
    rng, arrivals = random.Random(seed), random.Random(seed)
    world = random_world(rng, policy)
    for _ in range(60):
        if not world.live or (surprises and rng.random() < 0.05):
            traffic(world, arrivals, surprises)
        world.step(lambda: traffic(world, arrivals, surprises))
    world.drain()
    world.check_outputs()
    return world


@pytest.mark.parametrize("policy", POLICIES)
def test_a_plan_made_ahead_is_applied_only_where_it_fits(policy):
    seen = Counter()
    for seed in range(40):
        world = run_ahead(seed, policy, surprises=True)
        live = set()
        for turn in world.turns:
            live |= {request.number for request in turn.arrivals}
            if decision := turn.decision:
                rows, numbers = decision.plan.rows, decision.snapshot.requests.number
                gone = set(numbers.tolist()) - live
                evicts = Verdict.PREEMPTED in rows.verdict
                assert not gone or (decision.asked_ahead and not evicts), f"seed {seed}"
                granted = set(numbers[rows.tokens > 0].tolist()) - gone
                assert {request.number for request in turn.yielded} <= granted
                seen.update(skipped=bool(gone), evicting=evicts and decision.asked_ahead)
            live -= {request.number for request in turn.ends}
        seen.update(dropped=world.decisions - sum(bool(turn.decision) for turn in world.turns))
    assert min(seen["skipped"], seen["evicting"], seen["dropped"]) > 0


@pytest.mark.parametrize("policy", ["priority", "fcfs"])
def test_without_surprises_asking_ahead_changes_no_verdict(policy):
    def story(world):
        changes = [
            (c.request.id, c.step, c.verdict, c.reason) for t in world.turns for c in t.changes
        ]
        return changes, [output_of(request) for request in world.requests]

    for seed in range(20):
        ahead = run_ahead(seed, policy, surprises=False)
        plain = random_world(random.Random(seed), policy)
        for turn in ahead.turns:
            for request in turn.arrivals:
                asked, prompt = request.submission, request.account.tokens[: request.prompt_tokens]
                plain.submit(prompt, asked.max_tokens, priority=asked.priority)
            plain.step()
        assert story(plain) == story(ahead), f"seed {seed}"
        assert any(turn.decision and turn.decision.asked_ahead for turn in ahead.turns)
