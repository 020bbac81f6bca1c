import pytest

from kvplane.common.errors import SettingsError
from kvplane.contract.footprint import Footprint
from kvplane.contract.plan import Reason, Verdict
from kvplane.contract.settings import Limits
from kvplane.dataplane.engine.records.journal import CHANGES_IN_FULL
from kvplane.dataplane.engine.requests.classify import fit_max_model_len
from kvplane.dataplane.protocol.submission import Outcome
from support.world import World, output_of, undisturbed


def test_max_model_len_is_fitted_to_the_pool_or_refused_with_the_numbers():
    def fit(asked):
        return fit_max_model_len(Footprint(16), Limits(10, 8, 2048, 8), 8192, asked)

    assert (fit(None), fit(100), fit(160)) == (160, 100, 160)
    with pytest.raises(SettingsError, match=r"161 tokens needs 11 .* has 10\. .* to 160 .* to 11"):
        fit(161)
    with pytest.raises(SettingsError, match="context is 8192"):
        fit(8193)


def test_a_deadline_ends_a_request_whether_it_runs_or_waits():
    world = World(max_num_seqs=1)
    requests = [world.submit([0], 12, deadline_ns=2_500_000) for _ in range(2)]
    world.drain()
    assert [(r.outcome, r.output_tokens) for r in requests] == [("expired", 3), ("expired", 0)]


def test_logits_that_are_not_numbers_end_only_their_request_and_cache_nothing():
    world = World()
    world.model.fail_next = True
    broken, neighbour = world.submit([0] * 5, 3), world.submit([1], 3)
    world.drain()
    assert (broken.outcome, output_of(neighbour)) == (Outcome.ERROR, undisturbed([1], 3))
    again = world.submit([0] * 5, 3)
    world.drain()
    assert again.cached_tokens == 0


def test_a_resumed_victim_counts_recomputation_and_no_cache_hit():
    world = World(kv_blocks=5)
    victim = world.submit([0] * 4, 6, priority=1)
    for _ in range(3):
        world.step()
    world.submit([1] * 7, 1)  # takes two of the victim's three blocks
    world.drain()
    assert (victim.preemptions, victim.cached_tokens, victim.recomputed_tokens) == (1, 0, 4)


def test_a_request_beyond_the_window_is_told_so():
    world = World(max_num_seqs=1)
    last = [world.submit([0], 2) for _ in range(3)][-1]
    world.drain()
    told = [(change.step, change.verdict, change.reason) for change in world.changes(last)]
    assert told == [
        (1, Verdict.DEFERRED, Reason.BEYOND_WINDOW),
        (4, Verdict.DEFERRED, Reason.NO_SLOT),
        (5, Verdict.GRANTED, 0),
    ]


def test_flapping_verdicts_are_coalesced_and_counted():
    world = World(kv_blocks=600, max_num_batched_tokens=2, prefill_schedule_interval=2)
    world.submit([0], 700)
    flapping = world.submit([1] * 300, 1)
    world.drain()
    changes = world.changes(flapping)
    assert flapping.changes > 5 * CHANGES_IN_FULL
    assert len(changes) < CHANGES_IN_FULL + 10
    assert len(changes) + sum(change.coalesced for change in changes) == flapping.changes
    assert changes[-1].verdict == Verdict.GRANTED


def test_a_swapped_victim_computes_nothing_twice_and_a_full_swap_space_falls_back():
    world = World(kv_blocks=6, swap_blocks=3, prefix_caching=False)
    kept, dropped = (world.submit([n] * 4, 4, priority=n) for n in (1, 2))
    world.step()
    world.step()
    world.submit([0] * 11, 1)
    world.drain()
    world.check_outputs()
    counts = [(r.preemptions - r.swaps, r.recomputed_tokens) for r in (kept, dropped)]
    assert counts == [(0, 0), (1, 5)]
    assert kept.swaps == 1


def test_victims_do_not_hide_newer_requests_from_the_scheduler():
    world = World(max_num_seqs=1)
    victim = world.submit([0], 9, priority=1)
    world.step()
    world.submit([1], 9)
    world.step()
    newer = world.submit([2], 9, priority=1)
    world.step()
    assert victim.preemptions == 1
    assert [change.reason for change in world.changes(newer)] == [Reason.BEHIND]


@pytest.mark.parametrize("swap_blocks", [0, 8])
def test_an_abort_in_any_state_leaves_nothing_held(swap_blocks):
    states = set()
    for steps in range(9):
        world = World(max_num_seqs=1, max_num_batched_tokens=2, swap_blocks=swap_blocks)
        request = world.submit([0] * 3, 9, priority=1)
        for step in range(steps):
            if step == 3:
                world.submit([1], 2)
            world.step()
        states.add((bool(request.account.table), request.preemptions))
        world.live.abort(request.id)
        world.drain()
        assert world.ledger.free_swap_blocks == swap_blocks
    assert states == {(False, 0), (True, 0), (False, 1), (True, 1)}
