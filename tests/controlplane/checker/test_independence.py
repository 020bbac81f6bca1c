"""A slip in the policy's arithmetic must show, which it cannot if the checker makes it too."""

import pytest

from kvplane.contract.cost import StepCost
from kvplane.contract.settings import PolicySettings, ServiceClass
from kvplane.controlplane.checker.plans import faults
from kvplane.controlplane.policy import decide
from support.snapshots import Row, snapshot, waiting

MS = 1_000_000
NOW = 100_000 * MS
COST = StepCost(floor_ps=8000 * MS, token_ps=1000 * MS, pair_ps=MS)
SETTINGS = PolicySettings(
    "slo",
    classes=(
        ServiceClass("quick", 0, ttft_ns=100 * MS, tpot_ns=25 * MS),
        ServiceClass("patient", 1, ttft_ns=10_000 * MS, tpot_ns=1000 * MS),
    ),
)


def stream(priority, age_ms=0):
    when = NOW - age_ms * MS
    return Row(15, computed=14, prompt=14, priority=priority, arrived_ns=when, first_token_ns=when)


def prompt(tokens, priority, age_ms=0):
    return waiting(tokens, priority=priority, arrived_ns=NOW - age_ms * MS)


def state(*rows, kv_blocks=1000):
    return snapshot(*rows, kv_blocks=kv_blocks, budget=200, now_ns=NOW, cost=COST)


MIXED = state(stream(0), prompt(150, 1), prompt(5, 1))
CALM = state(stream(1), prompt(8, 0, age_ms=10), kv_blocks=4)
PRESSED = state(stream(1, age_ms=700), prompt(8, 0, age_ms=85), kv_blocks=4)


@pytest.mark.parametrize(
    ("name", "slip", "case", "complaint"),
    [
        ("deadlines.MARGIN_PERCENT", 0, MIXED, "past the deadline of a decode"),
        ("deadlines.MARGIN_PERCENT", 20, MIXED, "NO_SLACK, which is not true"),
        ("deadlines.EARLY_PERCENT", 100, MIXED, "marked early"),
        ("deadlines.HOPELESS_TOKENS", 0, state(stream(0, age_ms=100)), "marked late"),
        ("deadlines.URGENT_PERCENT", 100, CALM, "does not outrank"),
        ("deadlines.AMPLE_PERCENT", 0, PRESSED, "does not outrank"),
        ("step_size.pairs", lambda start, chunk: -2000, MIXED, "past the deadline of a decode"),
    ],
)
def test_a_slip_in_the_policy_is_caught(monkeypatch, name, slip, case, complaint):
    assert faults(case, decide(case, SETTINGS)) == []
    monkeypatch.setattr(f"kvplane.controlplane.policy.slo.{name}", slip)
    assert complaint in "; ".join(faults(case, decide(case, SETTINGS)))
