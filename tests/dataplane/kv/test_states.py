"""Recurrent state in the one pool, and its checkpoints in the prefix cache."""

import random
from collections import Counter

import pytest

from kvplane.common.errors import SettingsError
from kvplane.contract.settings import POLICIES
from kvplane.dataplane.protocol.cache_events import Stored
from support.world import CLASSES, VOCABULARY, World

STATE = 10


def hybrid(**node):
    sizes = {"kv_blocks": 400, "max_num_batched_tokens": 512, "max_num_seqs": 8}
    return World(block_size=16, state_blocks=STATE, longest=1000, **sizes | node)


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def serve(world, prompt, max_tokens=1, **fields):
    request = world.submit(prompt, max_tokens, **fields)
    world.drain()
    world.check_outputs()
    return request


@pytest.mark.parametrize("bridge", [None, 0, 3], ids=["in turn", "overlapped", "bridged"])
def test_the_next_turn_hits_wherever_the_answer_has_stopped(bridge):
    for length in range(20, 36):
        world = hybrid()
        first = world.submit(text(40), 60)
        while first.output_tokens < length:
            world.step(None if bridge is None else lambda: None, bridge)
        world.live.abort(first.id)
        world.drain()
        second = serve(world, [*first.tokens, *text(9)], 3)
        # Like KV, the checkpoints of a bridge are shared only once it has ended.
        assert len(first.tokens) - 17 - (bridge or 0) <= second.cached_tokens <= len(first.tokens)


def test_a_checkpoint_stays_with_its_request_when_another_leaves_the_bridge():
    world = hybrid(max_lease_steps=5)
    stopping = world.submit(text(5), 30, stop_token_ids=frozenset(range(VOCABULARY)))
    staying = world.submit(text(30, seed=1), 12)
    world.submit(text(5, seed=2), 9)
    assert world.step(lambda: None, bridge=4).step.bridge > 2
    assert stopping.outcome == "stop"
    world.drain()
    assert serve(world, staying.tokens).cached_tokens == 32


@pytest.mark.parametrize("dropped", [2, 4])
def test_the_next_turn_hits_though_the_template_drops_the_end_of_the_prompt(dropped):
    for length in range(96, 112):
        world = hybrid()
        serve(world, text(length), 20)
        second = serve(world, text(length)[:-dropped] + [VOCABULARY] * 30)
        assert length - 24 < second.cached_tokens <= length - dropped


def test_a_second_prompt_marks_the_fork_and_a_third_hits_it():
    world = hybrid()
    requests = [serve(world, text(100) + text(60, seed)) for seed in range(1, 5)]
    assert [request.cached_tokens for request in requests] == [0, 0, 96, 96]


def test_prompts_that_arrive_together_compute_their_system_prompt_once():
    world = hybrid(max_num_batched_tokens=160)
    requests = [world.submit(text(100) + text(60, seed), 4) for seed in range(1, 7)]
    world.drain()
    world.check_outputs()
    assert [request.cached_tokens for request in requests] == [0] + [96] * 5


def test_the_choices_of_a_response_compute_their_prompt_once():
    world = hybrid(max_num_batched_tokens=110)
    choices = world.submit_choices(4, text(110), 4)
    world.drain()
    world.check_outputs()
    assert [choice.cached_tokens for choice in choices] == [0, 96, 96, 96]


@pytest.mark.parametrize("apart", [{"tenant": "other"}, {"cache_scope": "salt"}])
def test_tenants_and_salts_share_no_state(apart):
    world = hybrid()
    serve(world, text(110))
    assert serve(world, text(110), **apart).cached_tokens == 0
    assert serve(world, text(110)).cached_tokens == 96


def test_a_state_that_gave_no_numbers_is_not_hit_though_its_kv_is_held():
    world = hybrid(max_num_batched_tokens=110)
    failing = world.submit(text(110), 30)
    world.submit(text(110), 30)
    world.step()
    world.step()
    world.model.fail_next = True
    world.step()
    assert failing.outcome == "error"
    assert serve(world, text(110)).cached_tokens == 0


def test_a_hit_takes_the_checkpoint_where_there_is_no_room_for_a_copy():
    world = hybrid(kv_blocks=2 * STATE + 7)
    serve(world, text(110))
    second = serve(world, text(110) + text(50, seed=1))
    assert (second.cached_tokens, world.model.duplicated) == (96, 0)


def test_a_long_answer_keeps_one_checkpoint_and_pushes_nothing_out():
    world = hybrid(kv_blocks=40 + 6 * STATE)
    serve(world, text(110))
    serve(world, text(20, seed=1), 400)
    assert serve(world, text(110)).cached_tokens == 96


def test_the_checkpoints_of_a_crowd_leave_an_earlier_chat_its_own():
    world = hybrid(kv_blocks=8 * (STATE + 5) + 7 + 6 * STATE)
    serve(world, text(110))
    for seed in range(1, 9):
        world.submit(text(40, seed), 40)
    world.drain()
    assert serve(world, text(110)).cached_tokens == 96


def test_a_pool_without_room_for_one_state_stops_start_up():
    with pytest.raises(SettingsError, match="11 KV blocks, 10 of them for its recurrent state"):
        hybrid(kv_blocks=STATE)


def test_checkpoints_change_no_verdict():
    def verdicts(prefix_caching):
        world = hybrid(kv_blocks=4 * STATE + 9, prefix_caching=prefix_caching)
        for seed in range(6):
            world.submit(text(30, seed), 18)
        world.drain()
        assert bool(world.model.checkpoints) == prefix_caching
        return [(c.request.id, c.step, c.verdict) for turn in world.turns for c in turn.changes]

    assert verdicts(prefix_caching=True) == verdicts(prefix_caching=False)


def test_gateways_hear_of_the_kv():
    world = hybrid()
    world.ledger.announce_cache()
    serve(world, text(110))
    stored = [event for event in world.ledger.take_cache_events() if isinstance(event, Stored)]
    assert sum(len(event.hashes) for event in stored) == 6


def busy_world(seed):
    """Chats, forks, stops, aborts and failures, on a pool with room for a few checkpoints."""
    rng = random.Random(seed)
    windows = rng.choice([(0,), (0,), (0, 5), (4,)])
    state_blocks = rng.choice([1, 4])
    world = World(
        block_size=rng.choice([1, 2, 4]),
        windows=windows,
        state_blocks=state_blocks,
        kv_blocks=rng.randint(10, 40) * len(windows) + rng.randint(1, 10) * state_blocks,
        longest=40,
        swap_blocks=rng.choice([0, 100]),
        max_num_batched_tokens=rng.choice([3, 16, 64]),
        scheduler_reserve_full_isl=rng.random() < 0.5,
        scheduling_policy=rng.choice(POLICIES),
        classes=CLASSES,
    )

    def traffic():
        while rng.random() < 0.25:
            earlier = rng.choice(world.requests).tokens.tolist() if world.requests else []
            start = earlier[: rng.choice([rng.randrange(30), 30])]
            world.submit(
                start + text(rng.randint(1, 8), rng.random()),
                rng.randint(1, 10),
                priority=rng.randrange(3),
                stop_token_ids=frozenset({0} if rng.random() < 0.4 else ()),
            )
        if world.live.unended and rng.random() < 0.05:
            world.live.abort(rng.choice(list(world.live.unended)))
        world.model.fail_next = rng.random() < 0.01

    bridge = rng.choice([None, 0, 3])
    for _ in range(100):
        if world.takes_commands:
            traffic()
        world.step(None if bridge is None else traffic, bridge)
    world.drain()
    world.check_outputs()
    return world


def test_no_request_sees_a_state_but_its_own():
    totals = Counter()
    for seed in range(15):
        print(f"seed {seed}")
        world = busy_world(seed)
        totals.update(world.totals(), duplicated=world.model.duplicated)
    wanted = "cached_tokens", "duplicated", "preemptions", "swaps", "bridges", "overlapped"
    assert all(totals[name] for name in wanted), totals
