"""The encoder's budget and cache, on snapshots small enough to work by hand."""

from dataclasses import replace

import pytest

from kvplane.contract.cost import StepCost
from kvplane.contract.plan import Outlook, Reason
from kvplane.contract.settings import POLICIES, PolicySettings
from kvplane.controlplane.policy import decide
from support.plans import verdicts
from support.snapshots import Row, decoding, snapshot, waiting

MS = 1_000_000
NOW = 100_000 * MS
COST = StepCost(floor_ps=8000 * MS, token_ps=500 * MS, encode_ps=2500 * MS)


def image(start, image, encoded=False):
    """A span of 8 tokens. By COST, encoding it takes 20 ms."""
    return start, 8, image, encoded


def node(*rows, kv_blocks=100, encoder_budget=8, encoder_cache=64, **limits):
    sizes = {"encoder_budget": encoder_budget, "encoder_cache": encoder_cache}
    return snapshot(*rows, kv_blocks=kv_blocks, **sizes, **limits)


def encodes(state, **settings):
    return decide(state, PolicySettings(**settings)).rows.encodes.tolist()


@pytest.mark.parametrize("policy", POLICIES)
def test_a_chunk_stops_before_a_span_that_cannot_be_encoded(policy):
    state = node(
        waiting(20, spans=[image(2, 1), image(11, 2)]),
        Row(12, computed=4, spans=[image(4, 3)]),
        waiting(5),
        encoder_budget=11,
    )
    assert verdicts(state, scheduling_policy=policy) == [11, "no_encoder_budget 8/3", 5]
    assert encodes(state, scheduling_policy=policy) == [1, 0, 0]


def test_a_request_that_waits_only_for_the_encoder_keeps_nobody_out():
    state = node(waiting(9, spans=[image(0, 1)]), waiting(9, spans=[image(0, 2)]), waiting(5))
    assert verdicts(state) == [9, "no_encoder_budget 8/0", 5]


@pytest.mark.parametrize(("kv_blocks", "last"), [(13, 5), (12, "behind 2")])
def test_nobody_passes_a_request_that_lacks_blocks_as_well_as_the_encoder(kv_blocks, last):
    """Or each image of a better class would let more in, and the pool would never drain."""
    urgent = waiting(9, spans=[image(0, 1)])
    large = waiting(40, priority=1, spans=[image(0, 2)])
    state = node(urgent, large, waiting(5, priority=1), kv_blocks=kv_blocks)
    assert verdicts(state) == [9, "no_encoder_budget 8/0", last]


def test_equal_images_are_paid_for_once_and_cached_ones_not_at_all():
    same = waiting(20, spans=[image(0, 1), image(8, 1)])
    state = node(same, same, waiting(9, spans=[image(0, 2, encoded=True)]))
    assert verdicts(state) == [20, 20, 9]
    assert encodes(state) == [2, 2, 0]


def test_the_images_of_a_step_must_fit_the_cache_together():
    halfway = Row(9, computed=4, spans=[image(0, 2, encoded=True)])
    state = node(waiting(9, spans=[image(0, 1)]), halfway, encoder_cache=12)
    assert verdicts(state) == [9, "no_encoder_budget 8/4"]


def test_a_chunk_may_end_inside_a_span_unless_spans_are_whole():
    row = waiting(20, spans=[image(4, 1)])
    assert verdicts(node(row, budget=10)) == [10]
    assert verdicts(node(row, budget=10, whole_spans=True)) == [4]


def test_a_whole_span_may_be_finished_after_a_cache_hit_inside_it():
    state = node(waiting(30, computed=8, spans=[image(4, 1)]), budget=8, whole_spans=True)
    assert verdicts(state) == [8]


def test_the_cap_gives_way_to_a_whole_span():
    state = node(waiting(20, spans=[image(0, 1)]), waiting(20), budget=10, whole_spans=True)
    assert verdicts(state, long_prefill_token_threshold=2) == [8, 2]


def test_a_chunk_that_shrinks_to_the_free_blocks_keeps_its_spans_whole():
    def told(computed):
        prefill = Row(20, computed, spans=[image(4, 1)])
        return verdicts(node(decoding(3), prefill, kv_blocks=3, whole_spans=True))[1]

    assert told(computed=1) == 3
    assert told(computed=4) == "no_blocks 4/1"


def test_nobody_is_admitted_into_blocks_that_are_too_few_for_a_whole_span():
    stalled = Row(12, computed=4, spans=[image(4, 1)])
    state = node(decoding(3), stalled, waiting(2), kv_blocks=3, whole_spans=True)
    assert verdicts(state, scheduler_reserve_full_isl=False) == [1, "no_blocks 2/1", "behind 2"]


def test_nobody_is_admitted_while_streams_leave_a_whole_span_too_little_budget():
    stalled = Row(20, computed=4, spans=[image(4, 1)])
    state = node(*[decoding(3)] * 3, stalled, waiting(2), budget=10, whole_spans=True)
    assert verdicts(state) == [1, 1, 1, "no_budget 16/7", "behind 4"]


@pytest.mark.parametrize(
    ("streams", "cost", "spans"),
    [
        ([], COST, 5),
        ([decoding(3)], COST, 2),  # its TPOT is 50 ms
        ([decoding(3, priority=1)], COST, 5),
        ([decoding(3)], replace(COST, encode_ps=100_000 * MS), 1),
        ([decoding(3)], replace(COST, encode_ps=0), 1),
    ],
)
def test_beside_streams_a_step_encodes_for_one_tpot_or_one_span(streams, cost, spans):
    burst = [waiting(9, spans=[image(0, each)]) for each in range(5)]
    assert sum(encodes(node(*streams, *burst, encoder_budget=64, cost=cost))) == spans


def beside_a_stream(due_ms, *rows, **limits):
    began_ns = NOW + (due_ms - 50) * MS
    stream = Row(3, 2, 2, arrived_ns=began_ns, first_token_ns=began_ns)
    return node(stream, *rows, cost=COST, now_ns=NOW, **limits)


def test_under_slo_a_span_waits_until_the_streams_can_bear_it():
    at_span = Row(13, computed=4, spans=[image(4, 1)], arrived_ns=NOW)
    later = waiting(2, arrived_ns=NOW)
    pressed = verdicts(beside_a_stream(30, at_span, later), scheduling_policy="slo")
    assert pressed == [1, f"no_slack {28 * MS}/{24 * MS}", "behind 2"]
    assert verdicts(beside_a_stream(40, at_span, later), scheduling_policy="slo") == [1, 9, 2]


def test_under_slo_the_throttle_keeps_spans_whole():
    row = waiting(40, spans=[image(14, 1, encoded=True)], arrived_ns=NOW)
    assert verdicts(beside_a_stream(16, row), scheduling_policy="slo") == [1, 19]
    whole = beside_a_stream(16, row, whole_spans=True)
    assert verdicts(whole, scheduling_policy="slo") == [1, 14]


def test_under_slo_an_overdue_prompt_has_its_span_encoded_at_once():
    overdue = waiting(9, spans=[image(0, 1)], arrived_ns=NOW - 18_000 * MS)
    assert verdicts(beside_a_stream(10, overdue), scheduling_policy="slo") == [1, 9]


@pytest.mark.parametrize(("encoded", "outlook"), [(True, Outlook.ON_TIME), (False, Outlook.LATE)])
def test_under_slo_a_prompts_time_counts_its_encoding(encoded, outlook):
    row = waiting(9, spans=[image(0, 1, encoded)], arrived_ns=NOW - 990 * MS)
    plan = decide(node(row, cost=COST, now_ns=NOW), PolicySettings("slo"))
    assert plan.rows.outlook.tolist() == [outlook]


def test_a_wait_for_the_encoder_is_not_leased():
    state = node(waiting(9, spans=[image(0, 1)]), waiting(9, spans=[image(0, 2)]))
    plan = decide(state, PolicySettings())
    assert (plan.rows.reason[1], plan.lease) == (Reason.NO_ENCODER_BUDGET, 1)
