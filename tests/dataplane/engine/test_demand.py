"""What requests are expected to take of a node's time."""

import numpy as np
import pytest

from kvplane.contract.cost import StepCost
from kvplane.contract.footprint import Footprint
from kvplane.contract.settings import Limits
from kvplane.dataplane.engine.cost_meter import CostMeter
from kvplane.dataplane.engine.requests.demand import Estimator


def demand_of(cost, owed, to_encode=0):
    """Of a prompt of 40 tokens, on a node whose steps take four."""
    meter = CostMeter()
    meter.cost = cost
    limits = Limits(kv_blocks=100, max_num_seqs=4, max_num_batched_tokens=4, waiting_window=4)
    return Estimator(meter, limits, Footprint(16)).demand(
        classes=np.array([0]),
        known=np.array([40]),
        owed=np.array([owed]),
        to_encode=np.array([to_encode]),
        most_output=np.array([1]),
        tpot_ns=np.array([10**9]),
    )


@pytest.mark.parametrize(("permille", "step_ms"), [(0, 16), (500, 15), (1000, 16)])
def test_steps_of_four_tokens_pay_only_for_the_experts_that_they_read(permille, step_ms):
    demand = demand_of(StepCost(floor_ps=16 * 10**9, expert_permille=permille), owed=40)
    assert demand.prefill_ns == pytest.approx([10 * step_ms * 10**6])


def test_a_choice_whose_twin_computes_the_prompt_takes_no_prefill():
    demand = demand_of(StepCost(floor_ps=16 * 10**9, expert_permille=250), owed=0)
    assert demand.prefill_ns == 0
    assert demand.decode_ns > 0


def test_encoding_counts_towards_a_prompts_time():
    cost = StepCost(token_ps=10**9, encode_ps=5 * 10**9)
    assert demand_of(cost, 40, to_encode=30).prefill_ns == pytest.approx([190 * 10**6])
