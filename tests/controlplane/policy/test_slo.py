"""The rules of `slo`, with a step that costs 1 ms a token and at least 8 ms."""

import pytest

from kvplane.contract.cost import StepCost
from kvplane.contract.plan import Outlook, Reason, Verdict
from kvplane.contract.settings import LONGEST_NS, PolicySettings, ServiceClass
from kvplane.contract.snapshot import NO_RUN
from kvplane.controlplane.checker import plans
from kvplane.controlplane.policy import decide
from support.snapshots import Row, snapshot, waiting
from support.world import MS

NOW = 100_000 * MS
COST = StepCost(floor_ps=8000 * MS, token_ps=1000 * MS, swap_ps=100 * MS)
QUICK, PATIENT = 0, 1
CLASSES = (
    ServiceClass("quick", QUICK, ttft_ns=100 * MS, tpot_ns=25 * MS),
    ServiceClass("patient", PATIENT, ttft_ns=10_000 * MS, tpot_ns=1000 * MS),
)


def prompt(tokens, age_ms=0, priority=QUICK):
    return waiting(tokens, priority=priority, arrived_ns=NOW - age_ms * MS)


def stream(known, first_token_ms_ago=0, priority=QUICK):
    """A decode with one token of output."""
    when = NOW - first_token_ms_ago * MS
    return Row(known, known - 1, known - 1, priority, arrived_ns=when, first_token_ns=when)


def plan_for(*rows, kv_blocks=1000, budget=200, cost=COST, aging_ns=0, **node):
    state = snapshot(*rows, kv_blocks=kv_blocks, budget=budget, now_ns=NOW, cost=cost, **node)
    plan = decide(state, PolicySettings("slo", classes=CLASSES, aging_ns=aging_ns))
    assert plans.faults(state, plan) == []
    return plan.rows


def test_streams_that_come_with_their_kv_do_not_wait_for_a_late_one_to_catch_up():
    late = stream(9, first_token_ms_ago=100)
    moved = late._replace(waits=True)
    assert plan_for(late, moved, moved, prompt(5)).tokens.tolist() == [1, 1, 1, 0]


def test_a_step_is_as_long_as_the_tightest_stream_allows_less_its_margin():
    rows = plan_for(stream(9), prompt(150, priority=PATIENT), prompt(5, priority=PATIENT))
    assert rows.tokens.tolist() == [1, 21, 0]
    deferral = rows.reason[2], rows.other[2], rows.needed[2], rows.available[2]
    assert deferral == (Reason.NO_SLACK, 1, 23 * MS, 22 * MS)
    assert plan_for(stream(9, priority=PATIENT), prompt(150, 0, PATIENT)).tokens.tolist() == [
        1,
        150,
    ]


def test_a_step_ends_in_time_for_a_first_token():
    """With 12% of its 50 ms to spare."""
    assert plan_for(prompt(30, age_ms=50), prompt(150, 0, PATIENT)).tokens.tolist() == [30, 14]


def test_the_earlier_deadline_goes_first_whatever_its_priority():
    rows = plan_for(prompt(10, age_ms=9950, priority=PATIENT), prompt(10), budget=10)
    assert rows.tokens.tolist() == [10, 0]


def test_a_lower_class_leaves_the_best_class_half_its_target():
    def goes_first(age_ms):
        rows = plan_for(prompt(10, 9970, PATIENT), prompt(10, age_ms), budget=10)
        return bool(rows.tokens[1])

    assert not goes_first(45)
    assert goes_first(55)


@pytest.mark.parametrize(
    ("age_ms", "left_ms"), [(60, 340), (360, 1340), (1960, 240)], ids=["4", "17", "beyond 20"]
)
def test_a_request_that_misses_works_to_its_next_deadline(age_ms, left_ms):
    def goes_before(others_left_ms):
        rows = plan_for(prompt(1, 10_000 - others_left_ms, PATIENT), prompt(50, age_ms), budget=1)
        assert rows.outlook[1] == Outlook.LATE
        return bool(rows.tokens[1])

    assert goes_before(left_ms + 1)
    assert not goes_before(left_ms - 1)


def test_an_overdue_prompt_goes_first_and_no_stream_holds_it_back():
    rows = plan_for(prompt(150, age_ms=1600), stream(9), prompt(5, age_ms=90), budget=151)
    assert rows.tokens.tolist() == [150, 1, 0]


def test_an_overdue_prompt_evicts_a_stream_that_cannot_wait():
    def evicts(age_ms):
        return plan_for(prompt(8, age_ms), stream(15), kv_blocks=4).verdict[1] == Verdict.PREEMPTED

    assert evicts(1700)
    assert not evicts(1690)


def test_a_prompt_that_is_too_long_for_any_deadline_blocks_nobody():
    rows = plan_for(prompt(3000, age_ms=1800), prompt(10), budget=20)
    assert rows.tokens.tolist() == [10, 10]


def test_a_stream_that_began_late_or_fell_behind_keeps_a_pace():
    began_late = stream(9)._replace(arrived_ns=NOW - 500 * MS)
    assert plan_for(began_late, prompt(150, 0, PATIENT)).tokens.tolist() == [1, 21]
    # Its 21st token is 975 ms behind its target. At three times the target it has 25 ms left.
    behind = stream(40, first_token_ms_ago=1475)._replace(prompt=20)
    rows = plan_for(behind, prompt(150, 0, PATIENT))
    assert (rows.outlook[0], rows.tokens.tolist()) == (Outlook.LATE, [1, 21])


def test_a_prompt_that_is_mostly_cached_goes_before_older_ones_of_its_class():
    def goes_first(cached):
        hit = prompt(60, 0, PATIENT)._replace(computed=cached, leaf=0)
        rows = plan_for(prompt(60, 500, PATIENT), hit, budget=8, runs=[(NO_RUN, cached // 4)])
        return bool(rows.tokens[1])

    assert goes_first(44)
    assert not goes_first(40)


def test_the_loosest_target_does_not_overflow_on_a_long_stream():
    endless = ServiceClass("any", 0, LONGEST_NS, LONGEST_NS)
    state = snapshot(Row(20_000, 19_999, 1), kv_blocks=6000)
    assert decide(state, PolicySettings("slo", classes=(endless,))).rows.outlook == Outlook.ON_TIME


def test_an_aged_request_goes_first_though_it_is_late():
    rows = plan_for(prompt(50, age_ms=600), prompt(10), budget=20, aging_ns=500 * MS)
    assert rows.tokens.tolist() == [20, 0]


def test_one_long_prompt_is_set_aside_to_save_two_short_ones():
    rows = plan_for(prompt(80, age_ms=5), prompt(30), prompt(30), budget=60)
    assert rows.outlook.tolist() == [Outlook.AT_RISK, Outlook.ON_TIME, Outlook.ON_TIME]
    assert rows.tokens.tolist() == [0, 30, 30]


def test_the_budget_is_not_kept_for_a_decode_that_has_no_block():
    started = Row(12, computed=1, arrived_ns=NOW)
    rows = plan_for(stream(21, priority=PATIENT), started, kv_blocks=6, budget=1)
    assert rows.tokens.tolist() == [0, 1]


def test_a_first_miss_is_preferred_to_a_second():
    rows = plan_for(prompt(80, age_ms=310), prompt(30), budget=30)
    assert rows.outlook.tolist() == [Outlook.LATE, Outlook.AT_RISK]
    assert rows.tokens.tolist() == [30, 0]


def test_a_target_that_the_node_is_too_slow_for_does_not_stop_prefill():
    slow = StepCost(floor_ps=80_000 * MS, token_ps=1000 * MS)
    assert plan_for(stream(9), prompt(150, 0, PATIENT), cost=slow).tokens.tolist() == [1, 150]


def test_a_target_that_only_a_few_experts_leave_time_for_is_kept():
    """Of 80 ms, 1 token reads 8, 3 read 21.68 and 4 read 27.5. The step may take 22."""
    sparse = StepCost(floor_ps=80_000 * MS, token_ps=1000 * MS, expert_permille=100)
    assert plan_for(stream(9), prompt(150, 0, PATIENT), cost=sparse).tokens.tolist() == [1, 2]


def test_only_an_urgent_request_evicts_and_only_one_that_can_wait():
    def evicts(resident, arrival):
        return plan_for(resident, arrival, kv_blocks=4).verdict[0] == Verdict.PREEMPTED

    assert evicts(stream(15, priority=PATIENT), prompt(8, age_ms=85))
    assert not evicts(stream(15, priority=PATIENT), prompt(8, age_ms=10))
    assert not evicts(stream(15, 800, priority=PATIENT), prompt(8, age_ms=85))


def test_of_two_that_can_wait_the_victim_is_the_one_that_loses_less():
    small, large = stream(7, 20, priority=PATIENT), stream(39, priority=PATIENT)
    rows = plan_for(small, large, prompt(8, age_ms=85), kv_blocks=12)
    assert rows.verdict.tolist() == [Verdict.PREEMPTED, Verdict.GRANTED, Verdict.GRANTED]


def test_a_victim_is_swapped_only_if_that_is_cheaper_and_there_is_space():
    def swapped(**node):
        rows = plan_for(stream(15, priority=PATIENT), prompt(8, age_ms=85), kv_blocks=4, **node)
        assert rows.verdict[0] == Verdict.PREEMPTED
        return bool(rows.swap[0])

    assert swapped(swap=4)
    assert not swapped(swap=3)
    assert not swapped(swap=4, cost=StepCost(token_ps=1000 * MS, swap_ps=600 * MS))


def test_prefill_is_spread_only_while_blocks_are_scarce():
    rows = [stream(801, priority=PATIENT), prompt(120, 0, PATIENT), prompt(4, 0, PATIENT)]
    assert plan_for(*rows).tokens.tolist() == [1, 120, 4]
    scarce = plan_for(*rows, kv_blocks=240)
    assert (scarce.tokens.tolist(), scarce.reason[2]) == ([1, 7, 0], Reason.PACED)
