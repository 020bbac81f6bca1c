from dataclasses import replace

import numpy as np
import pytest

from kvplane.common.errors import MalformedError
from kvplane.contract import wire
from kvplane.contract.cost import StepCost, Work
from kvplane.contract.plan import Plan, Reason, Verdict, Verdicts
from kvplane.contract.record.deltas import Deltas
from kvplane.contract.safety import safety_fault
from kvplane.contract.settings import PolicySettings
from kvplane.v1 import record_pb2
from support.snapshots import decoding, snapshot, waiting

STATE = snapshot(
    decoding(4, draft_room=5, acceptance=800, draft_misses=100, draft_lag=3),
    waiting(20, spans=[(2, 6, 1, 0), (8, 4, 2, 1), (14, 6, 3, 0)]),
    waiting(8, spans=[(0, 6, 1, 0)]),
    kv_blocks=10,
    budget=30,
    num_speculative_tokens=5,
    encoder_budget=8,
    encoder_cache=10,
    cost=StepCost(drafting_ps=1, draft_pass_ps=2, draft_token_ps=3, encode_ps=4),
)


def plan(tokens, draft=(0, 0, 0), encodes=(0, 0, 0), lease=1):
    rows = Verdicts.blank(3)
    rows.tokens[:] = tokens
    rows.verdict[:] = np.where(rows.tokens, Verdict.GRANTED, Verdict.DEFERRED)
    rows.reason[rows.tokens == 0] = Reason.NO_ENCODER_BUDGET
    rows.draft[:] = draft
    rows.encodes[:] = encodes
    return Plan(step=1, lease=lease, policy=PolicySettings(), policy_version=0, rows=rows)


def limited(**limits):
    return replace(STATE, limits=replace(STATE.limits, **limits))


def test_they_survive_the_wire_and_the_record():
    given = plan((1, 14, 8), draft=(2, 0, 0), encodes=(0, 1, 1))
    decision = record_pb2.Decision()
    Deltas().encode(STATE, given, decision)
    sent = (
        wire.decode_snapshot(wire.encode_snapshot(STATE)),
        wire.decode_plan(wire.encode_plan(given)),
    )
    for state, answer in (sent, Deltas().decode(decision)):
        assert (state.limits, state.cost) == (STATE.limits, STATE.cost)
        assert np.array_equal(state.requests, STATE.requests)
        assert np.array_equal(state.images, STATE.images)
        assert np.array_equal(answer.rows, given.rows)


def test_a_node_that_has_neither_sends_no_byte_for_them():
    message = wire.encode_snapshot(snapshot(decoding(4), kv_blocks=2))
    assert not message.requests.added
    assert not message.HasField("images")
    assert not wire.encode_plan(plan((1, 2, 0))).added


@pytest.mark.parametrize(
    ("table", "column", "cells", "complaint"),
    [
        ("requests", "draft_room", (-1, 0, 0), "out of range"),
        ("requests", "acceptance", (1001, 0, 0), "out of range"),
        ("requests", "draft_lag", (-1, 0, 0), "out of range"),
        ("images", "number", (2, 2, 2, 4), "not there"),
        ("images", "number", (2, 2, 2), "one whole length"),
        ("images", "start", (2, 7, 14, 0), "overlap"),
        ("images", "start", (2, 8, 14, -1), "out of range"),
        ("images", "length", (6, 0, 6, 6), "empty"),
        ("images", "length", (6, 4, 7, 6), "does not end among"),
    ],
)
def test_unsound_columns_are_refused(table, column, cells, complaint):
    message = wire.encode_snapshot(STATE)
    getattr(message, table).added[column] = np.array(cells, "<i8").tobytes()
    with pytest.raises(MalformedError, match=complaint):
        wire.decode_snapshot(message)


@pytest.mark.parametrize(
    ("state", "given", "complaint"),
    [
        (STATE, plan((1, 14, 8), draft=(5, 0, 0), encodes=(0, 1, 1)), None),
        (STATE, plan((1, 0, 0), draft=(5, 0, 0), lease=6), None),
        (STATE, plan((1, 0, 0), draft=(5, 0, 0), lease=7), "2 blocks more"),
        (STATE, plan((1, 0, 0), draft=(6, 0, 0)), "request 1 has no room"),
        (STATE, plan((1, 0, 0), draft=(-1, 0, 0)), "request 1 has no room"),
        (STATE, plan((0, 2, 0), draft=(1, 0, 0)), "request 1 has no room"),
        (limited(max_num_batched_tokens=5), plan((1, 0, 0), draft=(5, 0, 0)), "budget is 5"),
        # This is what a scheduler answers that knows nothing of images.
        (STATE, plan((1, 20, 8)), "reaches 2 spans that are not encoded"),
        (STATE, plan((1, 2, 0), encodes=(0, 1, 0)), "reaches 0 spans"),
        (STATE, plan((1, 15, 0), encodes=(0, 2, 0)), "12 tokens are encoded"),
        (limited(encoder_cache=9), plan((1, 9, 0), encodes=(0, 1, 0)), "reads 10 tokens"),
        (limited(whole_spans=True), plan((1, 9, 0), encodes=(0, 1, 0)), "inside an image"),
        (limited(whole_spans=True), plan((1, 8, 0), encodes=(0, 1, 0)), None),
    ],
)
def test_a_plan_is_safe_only_within_the_limits(state, given, complaint):
    fault = safety_fault(state, given)
    assert complaint in fault if complaint else fault is None


def test_only_a_step_that_drafts_or_encodes_pays_for_it():
    cost = StepCost(drafting_ps=1000, draft_pass_ps=20_000, draft_token_ps=300_000, encode_ps=7000)
    assert cost.step_ns(Work(1, 1, 0, 0)) == 0
    assert cost.step_ns(Work(1, 1, 0, 0, draft_passes=2, draft_tokens=3)) == 941
    assert cost.step_ns(Work(1, 1, 0, 0, encoded=3)) == 21
