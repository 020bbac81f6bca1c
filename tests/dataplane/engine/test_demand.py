"""What requests are expected to take of a node's time."""

import numpy as np
import pytest

from kvplane.contract.cost import StepCost
from kvplane.contract.footprint import Footprint
from kvplane.contract.settings import Limits
from kvplane.dataplane.engine.cost_meter import CostMeter
from kvplane.dataplane.engine.requests.demand import Estimator


@pytest.mark.parametrize(("permille", "step_ms"), [(0, 16), (500, 15), (1000, 16)])
def test_steps_of_four_tokens_pay_only_for_the_experts_that_they_read(permille, step_ms):
    meter = CostMeter()
    meter.cost = StepCost(floor_ps=16 * 10**9, expert_permille=permille)
    limits = Limits(kv_blocks=100, max_num_seqs=4, max_num_batched_tokens=4, waiting_window=4)
    prompt = np.array([40])
    demand = Estimator(meter, limits, Footprint(16)).demand(
        classes=np.array([0]),
        known=prompt,
        owed=prompt,
        most_output=np.array([1]),
        tpot_ns=np.array([10**9]),
    )
    assert demand.prefill_ns == pytest.approx([10 * step_ms * 10**6])
