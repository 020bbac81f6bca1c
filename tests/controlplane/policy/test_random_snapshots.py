"""Crowded nodes with drafters and encoders, at random. The checker must agree with every plan."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from kvplane.contract.plan import Reason
from kvplane.controlplane.checker.plans import faults
from kvplane.controlplane.policy import decide
from support.crowded import any_case

CASES = 200


@pytest.mark.parametrize("policy", ["priority", "slo"])
def test_every_plan_keeps_the_rules_and_drafts_change_no_verdict(policy):
    seen = Counter()
    for seed in range(CASES):
        state, settings = any_case(random.Random(seed), policy)
        plan = decide(state, settings)
        assert faults(state, plan) == [], seed
        plain = replace(state, limits=replace(state.limits, num_speculative_tokens=0))
        without_drafts = plan.rows._replace(draft=plan.rows.draft * 0)
        assert np.array_equal(decide(plain, settings).rows, without_drafts), seed
        seen["drafts"] += plan.rows.draft.any()
        seen["leased drafts"] += plan.rows.draft.any() and plan.lease > 1
        seen["encodes"] += plan.rows.encodes.any()
        seen["passed over"] += Reason.NO_ENCODER_BUDGET in plan.rows.reason
    assert min(seen.values()) >= 3, seen
