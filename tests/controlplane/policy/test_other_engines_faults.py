"""Three ways in which other engines have failed, each run on the real engine and policy."""

import pytest

from kvplane.contract.plan import Verdict
from kvplane.dataplane.protocol.submission import Outcome
from support.world import World


def test_no_request_is_skipped_when_the_victim_had_been_passed_over():
    """vLLM #49206: erasing the victim from the list under the cursor skipped the next one."""
    world = World(block_size=4, kv_blocks=6, max_num_batched_tokens=10, prefill_schedule_interval=2)
    victim = world.submit([0] * 16, 1, priority=5)
    world.step()
    first, second = world.submit([1] * 4, 5, priority=0), world.submit([2] * 4, 5, priority=1)
    world.step()
    assert victim.account.table, "the victim is a resident, and step 3 is off the interval"
    turn = world.step()
    assert victim.preemptions == 1
    assert turn.yielded == [first, second]
    world.drain()
    world.check_outputs()


@pytest.mark.parametrize("reserve_full_isl", [True, False])
def test_an_impossible_request_is_refused_and_blocks_nobody(reserve_full_isl):
    """vLLM #39734: a request larger than the pool stayed at the head of the queue."""
    world = World(block_size=4, kv_blocks=3, scheduler_reserve_full_isl=reserve_full_isl)
    impossible, short = world.submit([0] * 12, 1), world.submit([1] * 3, 2)
    assert impossible.outcome is Outcome.REFUSED
    assert "12 tokens, but the request needs 13" in impossible.detail
    assert world.step().yielded == [short]
    largest = world.submit([2] * 11, 1)
    world.drain()
    assert largest.outcome is Outcome.LENGTH


def test_fcfs_evicts_the_newest_and_has_no_hidden_cap():
    """mistral.rs #2033: the oldest was evicted, batches split by length, long prompts capped."""
    world = World(
        block_size=16,
        kv_blocks=1024 + 20,
        max_num_seqs=32,
        max_num_batched_tokens=20_000,
        scheduling_policy="fcfs",
        prefix_caching=False,
    )
    requests = [world.submit([0] * 16_384, 3)] + [
        world.submit([1] * n, 2) for n in [*range(1, 11)] * 2
    ]
    assert world.step().yielded == requests, "all start in one step"
    turn = world.step()
    [eviction] = [change for change in turn.changes if change.verdict == Verdict.PREEMPTED]
    assert (eviction.request, eviction.other) == (requests[-1], requests[0])
    assert turn.yielded == requests[:-1], "all lengths decode together"
    world.drain()
    world.check_outputs()
