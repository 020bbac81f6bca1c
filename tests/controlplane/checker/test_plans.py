"""The checker must name what is wrong with each of these plans."""

import numpy as np
import pytest

from kvplane.contract.plan import Plan, Reason, Verdict, Verdicts
from kvplane.contract.settings import PolicySettings
from kvplane.controlplane.checker.plans import faults
from support.snapshots import Row, decoding, snapshot, waiting


def grant(tokens):
    return Verdict.GRANTED, tokens, 0, 0, 0, 0


def defer(reason, needed=0, available=0, other=0):
    return Verdict.DEFERRED, 0, reason, other, needed, available


def evict(beneficiary):
    return Verdict.PREEMPTED, 0, 0, beneficiary, 0, 0


def case(fault, state, *rows, lease=1, **settings):
    table = Verdicts(*np.array([(*row, *[0] * 5)[:11] for row in rows], np.int64).T)
    plan = Plan(1, lease, PolicySettings(**settings), 1, table)
    return pytest.param(state, plan, fault, id=fault)


ROOMY = snapshot(decoding(3), decoding(3), kv_blocks=8)
FULL = snapshot(decoding(5), decoding(3), decoding(3), kv_blocks=3)
QUEUE = snapshot(decoding(7), waiting(8), waiting(1), kv_blocks=3)
ONE = grant(1)

CASES = [
    case("one verdict for each", ROOMY, ONE),
    case("no sound verdict", ROOMY, ONE, (0,) * 6),
    case("no sound verdict", ROOMY, ONE, grant(2)),
    case("nothing runs", ROOMY, defer(Reason.NO_BUDGET), defer(Reason.NO_BUDGET)),
    case("the budget is 3", snapshot(waiting(4), kv_blocks=8, budget=3), grant(4)),
    case("1 blocks more", FULL, ONE, ONE, ONE),
    case("1 slots more", snapshot(decoding(3), waiting(1), kv_blocks=8, slots=1), ONE, ONE),
    case("blocks more", ROOMY, ONE, ONE, lease=30),
    case("only decodes can repeat", snapshot(waiting(9), kv_blocks=8), grant(2), lease=2),
    case("for nobody who runs", FULL, defer(Reason.NO_BLOCKS, 1), ONE, evict(1)),
    case("does not outrank", ROOMY, evict(2), ONE),
    case("does not outrank", QUEUE, evict(2), grant(8), defer(Reason.BEHIND, other=1)),
    case("does not need to evict", ROOMY, ONE, evict(1)),
    case("worse ranks would do", FULL, ONE, evict(1), ONE),
    case("admitted past request 2", QUEUE, ONE, defer(Reason.NO_BLOCKS, 2, 1), ONE),
    case("known tokens do not fit", QUEUE, ONE, grant(4), defer(Reason.NO_BLOCKS, 1)),
    case("NO_BLOCKS, which is not", FULL, defer(Reason.NO_BLOCKS, 1), ONE, ONE),
    case("NO_BLOCKS, which is not", QUEUE, ONE, defer(1, 9, 1), defer(Reason.BEHIND, other=2)),
    case("NO_BUDGET, which is not", ROOMY, ONE, defer(Reason.NO_BUDGET)),
    case("NO_SLOT, which is not", QUEUE, ONE, defer(Reason.NO_SLOT), defer(4, other=2)),
    case("BEHIND, which is not", QUEUE, ONE, defer(1, 2, 1), defer(Reason.BEHIND, other=1)),
    case("PREFILL_INTERVAL, which is not", ROOMY, ONE, defer(Reason.PREFILL_INTERVAL)),
    case("go unused", snapshot(waiting(20), kv_blocks=8), grant(16)),
    case(
        "before a decode of its band",
        snapshot(Row(9, computed=1), decoding(3), kv_blocks=8, budget=2),
        grant(2),
        defer(Reason.NO_BUDGET),
    ),
    case(
        "NO_BUDGET, which is not",
        snapshot(waiting(20), waiting(2), kv_blocks=8, budget=8),
        grant(8),
        defer(Reason.NO_BUDGET),
        long_prefill_token_threshold=4,
    ),
    case(
        "off the prefill interval",
        snapshot(decoding(3), waiting(2), kv_blocks=8),
        ONE,
        grant(2),
        prefill_schedule_interval=2,
    ),
]


@pytest.mark.parametrize(("state", "plan", "fault"), CASES)
def test_a_bad_plan_is_caught(state, plan, fault):
    assert fault in "; ".join(faults(state, plan))
