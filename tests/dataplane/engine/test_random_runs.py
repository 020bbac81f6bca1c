"""Random traffic on tiny pools. `World` checks every plan, and the blocks after every step."""

import os
import random

import pytest

from kvplane.contract.settings import TenantWeight
from support.world import CLASSES, MS, VOCABULARY, World

RUNS = int(os.environ.get("KVPLANE_RANDOM_RUNS", "200"))


def random_run(seed, **overrides):
    rng = random.Random(seed)
    settings = {
        "block_size": rng.choice([1, 2, 4]),
        "kv_blocks": rng.randint(2, 14),
        "max_num_seqs": rng.randint(1, 6),
        "max_num_batched_tokens": rng.choice([1, 2, 3, 5, 8, 64]),
        "waiting_window": rng.choice([None, 1, 2]),
        "prefix_caching": rng.random() < 0.7,
        "scheduling_policy": rng.choice(["priority", "priority", "fcfs", "slo", "slo"]),
        "classes": CLASSES,
        "swap_blocks": rng.choice([0, 3, 20]),
        "aging_ns": rng.choice([0, 0, 7 * MS]),
        "fair_shares": rng.random() < 0.3,
        "tenant_weights": (TenantWeight("a", 3),),
        "long_prefill_token_threshold": rng.choice([0, 0, 1, 3]),
        "prefill_schedule_interval": rng.choice([1, 1, 2, 3]),
        "scheduler_reserve_full_isl": rng.random() < 0.5,
    }
    world = World(**settings | overrides)
    longest = world.engine.max_model_len
    stems = [[rng.randrange(VOCABULARY) for _ in range(longest)] for _ in range(2)]
    for _ in range(30):
        for _ in range(rng.choice([0, 0, 1, 1, 3])):
            length = rng.randint(1, rng.choice([longest, max(1, longest // 3)]))
            prompt = rng.choice(stems)[: rng.randint(0, length)]
            prompt += [rng.randrange(VOCABULARY) for _ in range(length - len(prompt))]
            max_tokens = rng.randint(1, min(10, longest - length + 1))
            world.submit(prompt, max_tokens, priority=rng.randrange(3), tenant=rng.choice("aab"))
        if world.requests and rng.random() < 0.1:
            world.engine.abort(rng.choice(world.requests).id)
        world.step()
    world.drain(most_steps=20_000)
    world.check_outputs()
    return world


@pytest.mark.parametrize("first_seed", range(0, RUNS, 100))
def test_every_plan_is_sound_and_every_request_ends_with_the_right_tokens(first_seed):
    preemptions = hits = 0
    for seed in range(first_seed, first_seed + 100):
        print("seed", seed)
        requests = random_run(seed).requests
        preemptions += sum(request.preemptions for request in requests)
        hits += sum(request.cached_tokens for request in requests)
    assert preemptions > 50
    assert hits > 50


def test_a_leased_run_equals_deciding_every_step():
    def story(world):
        return [
            (
                [(c.request.id, c.verdict, c.reason, c.tokens) for c in turn.changes],
                [request.id for request in turn.yielded],
            )
            for turn in world.turns
        ]

    leased_steps = 0
    for seed in range(40):
        leased = random_run(seed)
        assert story(leased) == story(random_run(seed, max_lease_steps=1)), f"seed {seed}"
        leased_steps += sum(bool(turn.step and not turn.decision) for turn in leased.turns)
    assert leased_steps > 200
