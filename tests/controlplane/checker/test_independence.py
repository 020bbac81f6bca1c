"""A slip in the policy's arithmetic must show, which it cannot if the checker makes it too.

Each slip is planted in the policy alone, and only the checker is asked.
"""

import pkgutil
import random
from dataclasses import replace
from functools import cache
from importlib import import_module

import numpy as np
import pytest

from kvplane.contract.cost import StepCost
from kvplane.contract.footprint import Footprint
from kvplane.contract.settings import PolicySettings, ServiceClass
from kvplane.controlplane.checker.plans import faults
from kvplane.controlplane.policy import decide
from kvplane.controlplane.policy.slo import deadlines
from support.crowded import any_case
from support.snapshots import Row, snapshot

MS = 1_000_000
NOW = 1_000_000 * MS
COST = StepCost(floor_ps=8000 * MS, token_ps=1000 * MS, pair_ps=MS, swap_ps=400 * MS)
CLASSES = (
    ServiceClass("quick", 0, ttft_ns=100 * MS, tpot_ns=25 * MS),
    ServiceClass("steady", 1, ttft_ns=400 * MS, tpot_ns=100 * MS),
    ServiceClass("patient", 2, ttft_ns=1500 * MS, tpot_ns=1000 * MS),
)


def prompt(tokens, age_ms):
    return Row(tokens, waits=True, arrived_ns=NOW - age_ms * MS)


def node_with(*rows, kv_blocks):
    return snapshot(*rows, kv_blocks=kv_blocks, budget=200, now_ns=NOW, cost=COST)


PRESSED_STREAM = Row(15, 14, 14, 2, arrived_ns=NOW - 700 * MS, first_token_ns=NOW - 700 * MS)
RARE = [  # among the random cases
    node_with(prompt(80, age_ms=310), prompt(30, age_ms=0), kv_blocks=100),
    node_with(PRESSED_STREAM, prompt(8, age_ms=85), kv_blocks=4),
    node_with(prompt(9, 2), prompt(9, 1), prompt(9, 0)._replace(tenant=1, served=99), kv_blocks=9),
]


def any_row(rng):
    own = rng.choice(CLASSES)
    known = rng.randint(8, 90)
    who = {"priority": own.priority, "tenant": rng.randrange(3)}
    who["served"] = who["tenant"] << 24
    waited_ns = int(own.ttft_ns * rng.choice([0.1, 1, 1, 4, 21]) * rng.random())
    if rng.random() < 0.4:
        outputs = rng.randrange(1, known)
        began_ns = NOW - int(own.tpot_ns * outputs * rng.choice([1, 1, 3]) * rng.random())
        times = {"arrived_ns": began_ns - waited_ns, "first_token_ns": began_ns}
        return Row(known, computed=known - 1, prompt=known - outputs, **who, **times)
    computed = rng.choice([0, 0, rng.randrange(known)])
    return Row(known, computed, waits=not computed, arrived_ns=NOW - waited_ns, **who)


@cache
def cases():
    rng = random.Random(0)
    found = [(each, PolicySettings("slo", classes=CLASSES, fair_shares=True)) for each in RARE]
    for _ in range(250):
        rows = [any_row(rng) for _ in range(rng.randint(2, 7))]
        windows = rng.choice([(0,), (0, 0, 8)])
        held = sum(Footprint(4, windows).held(row.computed) for row in rows)
        kv_blocks = held + rng.choice([2, 12, 30, 500]) * len(windows)
        node = {"swap": rng.choice([0, 200]), "windows": windows, "budget": 200, "cost": COST}
        state = snapshot(*rows, kv_blocks=max(kv_blocks, 23 * len(windows)), now_ns=NOW, **node)
        found.append(
            (state, PolicySettings("slo", classes=CLASSES, fair_shares=rng.random() < 0.2))
        )
    sparse = replace(COST, floor_ps=60_000 * MS, expert_permille=70)
    return found + [(replace(state, cost=sparse), settings) for state, settings in found[:60]]


def complaints():
    return (
        fault for state, settings in cases() for fault in faults(state, decide(state, settings))
    )


def test_without_a_slip_there_is_no_complaint():
    assert list(complaints()) == []


def swap_priced_for_one_group(state):
    recomputing, swapping = RESTORING_NS(state)
    return recomputing, swapping * len(state.footprint.windows)


RESTORING_NS = import_module("kvplane.controlplane.policy.swap").restoring_ns
SLIPS = [
    ("slo.deadlines.LADDER", np.array([1, 5, 17, 20])),
    ("slo.deadlines.LADDER", np.array([1, 4, 19, 20])),
    ("slo.deadlines.BEYOND_LADDER", 400),
    ("slo.deadlines.BEHIND_TOKENS", 8),
    ("slo.deadlines.SLOW_PACE", 4),
    ("slo.deadlines.MARGIN_PERCENT", 0),
    ("slo.deadlines.MARGIN_PERCENT", 20),
    ("slo.set_aside.CLASS_WEIGHT", np.array([1, 1, 1])),
    ("slo.set_aside.CLASS_STRETCH", np.array([1, 1, 1])),
    ("slo.set_aside.RUNG_WEIGHT", (1, 1)),
    ("slo.URGENT_PERCENT", 100),
    ("slo.URGENT_PERCENT", -100),
    ("slo.AMPLE_PERCENT", 0),
    ("slo.EVICTION_WEIGHT", 0),
    ("slo.MOSTLY_DONE", 100),
    ("slo.step_size.pairs", lambda start, chunk: -2000),
    ("slo.step_size.decoding_ps", lambda state: 10_000 * MS),
    ("slo.step_size.SCARCE_PERCENT", 100),
    ("slo.step_size.OVERDUE", 9),
    ("swap.restoring_ns", swap_priced_for_one_group),
    ("rank.SHARE_SCALE", 1),
]


def test_a_policy_that_takes_every_step_to_read_all_experts_is_caught(monkeypatch):
    monkeypatch.setattr("kvplane.contract.cost.read_ppm", lambda permille, tokens: 10**6)
    assert next(complaints(), None)


@pytest.mark.parametrize(("name", "slip"), SLIPS, ids=[name for name, _ in SLIPS])
def test_a_slip_in_the_policy_is_caught(monkeypatch, name, slip):
    module, _, attribute = name.rpartition(".")
    monkeypatch.setattr(import_module(f"kvplane.controlplane.policy.{module}"), attribute, slip)
    monkeypatch.setattr(deadlines, "_targets", deadlines._targets.__wrapped__)
    assert next(complaints(), None)


def crowded_cases():
    policies = ("priority", "slo")
    return (any_case(random.Random(seed), policy) for seed in range(1000) for policy in policies)


CROWDED_SLIPS = [
    ("drafts.FIRST_LENGTH", 3),
    ("drafts.TRIAL_INTERVAL", 2),
    ("drafts.room._spare_blocks", lambda state, verdicts: state.free_blocks // 2),
    ("drafts.positions.LEAST_GAIN_PERCENT", -20),
    ("drafts.positions.LAG_TOKENS", 10**6),
    ("drafts.positions._plain_step_ns", lambda state, verdicts: 0),
    ("encoder._budget", lambda state, settings: state.limits.encoder_budget),
    ("encoder._budget", lambda state, settings: 0),
    ("encoder.Encoder.encodes", lambda *_: 0),
    ("encoder.Encoder.room_for", lambda *_: 0),
    ("grant._Walk._bars_admission", lambda self, row, waits: waits),
]


@pytest.mark.parametrize(("name", "slip"), CROWDED_SLIPS, ids=[name for name, _ in CROWDED_SLIPS])
def test_a_slip_about_drafts_or_images_is_caught(monkeypatch, name, slip):
    owner, _, attribute = name.rpartition(".")
    monkeypatch.setattr(
        pkgutil.resolve_name(f"kvplane.controlplane.policy.{owner}"), attribute, slip
    )
    assert any(faults(state, decide(state, settings)) for state, settings in crowded_cases())
