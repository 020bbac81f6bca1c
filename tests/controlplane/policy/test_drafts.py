"""The choice of draft lengths, on snapshots small enough to work by hand."""

import random
from dataclasses import replace
from itertools import product

import pytest

from kvplane.contract.cost import StepCost, Work
from kvplane.contract.plan import Verdict
from kvplane.contract.settings import PolicySettings
from kvplane.controlplane.checker.plans import faults
from kvplane.controlplane.policy import decide
from support.snapshots import Row, snapshot, waiting

MS = 1_000_000
NOW = 100_000 * MS
# A step takes 20 ms for up to 4 tokens, and 5 ms for each further one.
COST = StepCost(floor_ps=20_000 * MS, token_ps=5000 * MS)
SLOPED = StepCost(base_ps=15_000 * MS, token_ps=5000 * MS)
DRAFT_MODEL = replace(COST, draft_pass_ps=2000 * MS, draft_token_ps=500 * MS)


def stream(acceptance=800, *, known=41, due_ms=1000, room=4000, **fields):
    """It has had one token. Under `slo`, the next is due 50 ms after that came."""
    began_ns = NOW + (due_ms - 50) * MS
    times = {"arrived_ns": began_ns, "first_token_ns": began_ns}
    return Row(
        known, known - 1, known - 1, draft_room=room, acceptance=acceptance, **times, **fields
    )


def planned(*rows, policy="priority", cost=COST, kv_blocks=10_000, slots=64, **node):
    node |= {"cost": cost, "kv_blocks": kv_blocks, "slots": slots, "now_ns": NOW}
    state = snapshot(*rows, num_speculative_tokens=8, **node)
    plan = decide(state, PolicySettings(policy))
    assert faults(state, plan) == []
    return plan


def lengths(*rows, **node):
    return planned(*rows, **node).rows.draft.tolist()


@pytest.mark.parametrize(("acceptance", "length"), [(0, 0), (300, 1), (700, 2), (900, 6), (990, 8)])
def test_a_likelier_draft_is_longer(acceptance, length):
    assert lengths(stream(acceptance), cost=SLOPED) == [length]


def test_drafts_shrink_as_the_node_fills():
    assert [lengths(*[stream(600)] * count) for count in (1, 2, 4)] == [[3], [1, 1], [0] * 4]


def test_the_likeliest_positions_of_all_drafts_are_taken():
    assert lengths(stream(200), stream(500)) == [0, 2]


def test_a_draft_keeps_within_its_room_and_the_budget_that_prefill_leaves():
    free = StepCost(base_ps=1000 * MS)
    assert lengths(stream(room=2), stream(room=0), cost=free) == [2, 0]
    assert lengths(stream(), waiting(13), cost=free, budget=16) == [2, 0]
    assert lengths(stream(), waiting(30), cost=free, budget=16) == [0, 0]


def test_all_drafts_together_keep_within_the_room_for_their_logits():
    free = StepCost(base_ps=1000 * MS)
    for cost in free, StepCost():
        assert sum(lengths(*[stream(990)] * 300, cost=cost, slots=300, budget=2048)) == 512


def test_a_long_prefill_does_not_make_drafts_look_cheap():
    assert lengths(stream(), waiting(60), budget=128) == [0, 0]


def test_a_draft_takes_no_block_that_another_needs():
    # The stream holds 11 blocks, with room for 3 more tokens.
    assert lengths(stream(990), cost=SLOPED, kv_blocks=14) == [8]
    assert lengths(stream(990), cost=SLOPED, kv_blocks=13) == [3]
    assert lengths(stream(990), waiting(100), cost=SLOPED, kv_blocks=30) == [3, 0]


def test_nobody_is_evicted_for_a_draft():
    plan = planned(stream(990, known=44), stream(990, known=44, priority=9), kv_blocks=22)
    assert plan.rows.verdict.tolist() == [Verdict.GRANTED] * 2
    assert plan.rows.draft.tolist() == [0, 0]


def test_a_draft_model_reads_a_prompt_only_if_the_output_may_pay_for_it():
    assert lengths(stream(known=1001, draft_lag=1000), cost=DRAFT_MODEL) == [3]
    assert lengths(stream(known=1001, draft_lag=1000, room=20), cost=DRAFT_MODEL) == [0]
    huge = stream(known=10_001, draft_lag=10_000)
    assert lengths(huge, cost=DRAFT_MODEL) == [0]
    assert lengths(huge._replace(prompt=8000), cost=DRAFT_MODEL) == [3]


def test_a_drafter_that_seldom_proposes_is_asked_only_if_asking_is_cheap():
    seldom = stream(400, draft_misses=900)
    assert lengths(seldom) == [3]
    assert lengths(seldom, cost=replace(COST, drafting_ps=2000 * MS)) == [0]


def test_a_node_that_has_measured_nothing_starts_with_short_drafts():
    assert lengths(stream(), stream(), stream(), cost=StepCost(), budget=6) == [2, 1, 0]


@pytest.mark.parametrize("cost", [StepCost(), COST])
def test_a_draft_model_that_is_not_measured_reads_only_the_shortest_prompt(cost):
    streams = [stream(draft_lag=lag) for lag in (40, 20, 30, 1)]
    drafts = lengths(*streams, cost=replace(cost, floor_ps=10 * cost.floor_ps))
    assert [length > 0 for length in drafts] == [False, True, False, True]


def test_a_draft_model_is_measured_at_once_though_one_draft_of_many_cannot_pay():
    streams = [stream(draft_lag=40 - index) for index in range(30)]
    assert lengths(*streams) == [0] * 29 + [1]


def test_drafts_that_seem_not_to_pay_are_tried_again():
    dear = replace(COST, drafting_ps=1_000_000 * MS)
    before = planned(stream(300), stream(), cost=dear, step=248)
    assert (before.rows.draft.tolist(), before.lease) == ([0, 0], 8)
    trial = planned(stream(300), stream(), cost=dear, step=256)
    assert (trial.rows.draft.tolist(), trial.lease) == ([0, 1], 1)


def test_the_more_a_trial_must_read_the_rarer_it_is():
    def trials(lag):
        row = stream(known=lag + 1, draft_lag=lag, room=20)
        return sum(lengths(row, cost=DRAFT_MODEL, step=256 * n)[0] for n in range(1, 17))

    assert [trials(lag) for lag in (2000, 4000, 30_000)] == [16, 8, 1]


def test_a_lease_has_blocks_for_drafts_that_are_all_accepted():
    assert planned(stream(990), cost=DRAFT_MODEL).lease == 8
    assert planned(stream(990), cost=SLOPED).lease == 4, "the drafter is not measured"
    assert planned(stream(990), cost=SLOPED, kv_blocks=17).lease == 3


def test_no_lease_keeps_a_new_stream_from_drafting():
    assert planned(waiting(4)).lease == 1


def test_under_slo_a_draft_does_not_make_another_stream_late():
    # The step must end 6 ms before the other's token is due.
    for due_ms, length in [(1000, 8), (46, 3), (10, 0)]:
        other = stream(room=0, due_ms=due_ms)
        assert lengths(stream(990), other, cost=SLOPED, policy="slo") == [length, 0]


def test_under_slo_a_draft_does_not_make_a_first_token_late():
    cost = replace(COST, base_ps=50_000 * MS)
    assert lengths(stream(), waiting(8, arrived_ns=NOW), policy="slo", cost=cost)[0] > 2
    pressed = waiting(8, arrived_ns=NOW - 881 * MS)  # 105 ms may pass, and 95 must
    assert lengths(stream(), pressed, policy="slo", cost=cost) == [1, 0]


def test_under_slo_a_stream_that_is_behind_drafts_to_catch_up_and_goes_first():
    behind = stream(due_ms=-200)
    assert lengths(behind, policy="slo", cost=DRAFT_MODEL) == lengths(behind, cost=DRAFT_MODEL)
    assert lengths(behind, policy="slo", cost=DRAFT_MODEL) != [0]
    assert lengths(stream(), behind, policy="slo", budget=3) == [0, 1]


def test_under_slo_a_lease_with_drafts_ends_before_the_slack_does():
    assert planned(stream(990, due_ms=200), cost=SLOPED, policy="slo").lease == 2


def tokens_per_ns(cost, acceptances, drafts):
    tokens = len(drafts) + sum(drafts)
    work = Work(tokens, tokens, 41 * len(drafts), 0, max(drafts), sum(drafts))
    chances = zip(acceptances, drafts, strict=True)
    expected = sum((each / 1000) ** n for each, length in chances for n in range(length + 1))
    return expected / cost.step_ns(work)


def test_no_other_lengths_are_much_better():
    rng = random.Random(0)
    for _ in range(40):
        cost = StepCost(
            floor_ps=20_000 * MS,
            token_ps=rng.choice([500, 2000, 5000]) * MS,
            sample_ps=rng.choice([0, 300]) * MS,
            context_ps=20 * MS,
            expert_permille=rng.choice([0, 0, 250]),
            drafting_ps=rng.choice([0, 1000]) * MS,
            draft_pass_ps=rng.choice([0, 2000, 6000]) * MS,
            draft_token_ps=rng.choice([0, 200]) * MS,
        )
        acceptances = [rng.randrange(1000) for _ in range(3)]
        chosen = lengths(*(stream(each, room=4) for each in acceptances), cost=cost)
        best = max(tokens_per_ns(cost, acceptances, each) for each in product(range(5), repeat=3))
        assert tokens_per_ns(cost, acceptances, chosen) >= 0.97 * best
