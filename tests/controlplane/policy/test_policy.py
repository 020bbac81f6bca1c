"""The rules of docs/scheduling.md, on snapshots small enough to work by hand."""

from kvplane.contract.settings import PolicySettings
from kvplane.controlplane.policy import decide
from support.plans import verdicts
from support.snapshots import Row, decoding, snapshot, waiting


def test_a_victim_that_proves_unneeded_is_spared():
    small, large = decoding(3, priority=2), decoding(11, priority=1)
    state = snapshot(large, small, waiting(12), kv_blocks=4)
    assert verdicts(state) == ["evicted for 3", 1, 12]


def test_nobody_is_evicted_if_all_candidates_are_too_little_and_the_chunk_shrinks():
    state = snapshot(decoding(11), Row(20, computed=4), decoding(3), kv_blocks=6)
    assert verdicts(state) == [1, 4, 1]


def test_the_worst_resident_keeps_its_kv_when_it_has_nobody_to_evict():
    assert verdicts(snapshot(decoding(3), decoding(5), kv_blocks=2)) == [1, "no_blocks 1/0"]


def test_a_waiting_request_never_evicts_its_own_class():
    state = snapshot(waiting(8), decoding(7), waiting(1), kv_blocks=3)
    assert verdicts(state) == ["no_blocks 2/1", 1, "behind 1"]


def test_nobody_is_admitted_past_a_victim():
    state = snapshot(decoding(5), decoding(11), waiting(1), kv_blocks=4)
    assert verdicts(state) == [1, "evicted for 1", "behind 2"]


def test_a_prefill_runs_when_the_decode_that_the_budget_was_kept_for_cannot():
    state = snapshot(Row(4, computed=1), decoding(5), kv_blocks=2, budget=1)
    assert verdicts(state) == [1, "no_blocks 1/0"]
    state = snapshot(Row(8, computed=4), decoding(5), kv_blocks=2, budget=1)
    assert verdicts(state) == [1, "evicted for 1"]


def test_a_prefill_gets_the_token_of_the_decode_that_it_evicts():
    state = snapshot(Row(12, computed=4), decoding(3), kv_blocks=2 + 1, budget=8)
    assert verdicts(state) == [8, "evicted for 1"]


def test_prefill_runs_off_the_interval_when_nothing_decodes():
    assert verdicts(snapshot(waiting(4), kv_blocks=2), prefill_schedule_interval=3) == [4]


def test_evicting_one_holder_of_a_shared_prefix_frees_only_its_private_blocks():
    sharer = decoding(11, priority=1, leaf=0)
    state = snapshot(sharer, sharer, waiting(8), kv_blocks=4, runs=[(-1, 2)])
    assert verdicts(state) == ["evicted for 3", "evicted for 3", 8]


def test_two_arrivals_pay_once_for_the_cached_prefix_that_both_revive():
    arrival = waiting(12, computed=8, leaf=0)
    assert verdicts(snapshot(arrival, arrival, kv_blocks=4, runs=[(-1, 2)])) == [4, 4]


def test_a_victims_blocks_that_its_beneficiary_hits_are_not_counted_as_freed():
    victim, arrival = decoding(11, priority=1, leaf=0), waiting(20, computed=8, leaf=0)
    state = snapshot(decoding(3), victim, arrival, kv_blocks=5, runs=[(-1, 2)])
    assert verdicts(state) == [1, 1, "no_blocks 3/2"]


def test_a_sliding_window_lets_in_a_prompt_longer_than_the_pool():
    state = snapshot(waiting(400), kv_blocks=6, budget=8, windows=(8,))
    assert verdicts(state) == [8]


def test_a_class_takes_its_turn_by_who_has_been_served_least():
    rows = [waiting(4, served=9 << 20)] * 2 + [waiting(4, tenant=1)] * 4
    told = verdicts(snapshot(*rows, kv_blocks=9, slots=4), fair_shares=True)
    assert told == [4, "behind 6", 4, 4, 4, "no_slot 5/4"]


def test_a_lease_ends_before_the_blocks_do():
    state = snapshot(decoding(3), decoding(4), waiting(4), kv_blocks=4, slots=2)
    assert decide(state, PolicySettings()).lease == 5
    assert decide(state, PolicySettings(max_lease_steps=3)).lease == 3


def test_a_lease_may_begin_with_a_prefill_but_only_with_a_whole_one():
    assert decide(snapshot(waiting(4), kv_blocks=4), PolicySettings()).lease == 13
    chunked = PolicySettings(long_prefill_token_threshold=1, prefill_schedule_interval=2)
    assert decide(snapshot(waiting(40), kv_blocks=40, budget=8), chunked).lease == 1


def test_the_aged_join_the_best_band_by_submission_though_they_arrived_in_another_order():
    slow_to_tokenise = waiting(4, priority=1, arrived_ns=0)
    state = snapshot(waiting(4, arrived_ns=9), slow_to_tokenise, kv_blocks=8, slots=1, now_ns=10)
    assert verdicts(state, aging_ns=5) == [4, "no_slot 2/1"]
