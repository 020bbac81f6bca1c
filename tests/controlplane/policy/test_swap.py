"""What an eviction costs, in blocks of 4 tokens. A token takes 10 µs to compute and 7 to copy."""

import pytest

from kvplane.contract.cost import StepCost
from kvplane.contract.plan import Verdict
from kvplane.contract.settings import PolicySettings
from kvplane.controlplane.checker import plans
from kvplane.controlplane.policy import decide
from kvplane.controlplane.policy.swap import restoring_ns
from kvplane.tools.simulator.simulated_model import TimedModel
from support.snapshots import decoding, snapshot, waiting
from support.world import HashModel, World

US = 1000
COST = StepCost(token_ps=10_000 * US, swap_ps=7000 * US)
GEMMA = (0, *[9] * 6)  # after 4,017 tokens, a window of 9 spans 3 blocks


@pytest.mark.parametrize(
    ("windows", "shared_blocks", "recomputed", "copied"),
    [
        ((0,), 0, 4017, 4020 + 4020),
        ((0,), 1000, 17, 4020 + 20),
        ((0, 0), 2000, 17, 4020 + 20),
        (GEMMA, 0, 4017, 585 + 585),  # 1,005 + 6 * 3 blocks are 1,023 * 4 / 7 tokens' worth
        (GEMMA, 1000, 17, 585 + 14),  # 5 + 6 * 3 blocks come back
        ((9,), 0, 4017, 12 + 12),
    ],
)
def test_a_victim_pays_for_its_unshared_tokens_or_for_the_blocks_that_move(
    windows, shared_blocks, recomputed, copied
):
    runs = [(-1, shared_blocks)] if shared_blocks else []
    victim = decoding(4018, leaf=len(runs) - 1)
    state = snapshot(victim, kv_blocks=3000, runs=runs, windows=windows, cost=COST)
    recomputing, swapping = restoring_ns(state)
    assert recomputing.tolist() == [recomputed * 10 * US]
    assert swapping.tolist() == [copied * 7 * US]


def test_a_shared_prefix_spares_a_recurrent_victim_no_computing():
    victim = decoding(4018, leaf=0)
    state = snapshot(victim, kv_blocks=3000, runs=[(-1, 1000)], state_blocks=100, cost=COST)
    recomputing, swapping = restoring_ns(state)
    assert recomputing[0] == COST.prefill_ns(0, 4017)
    assert swapping[0] == COST.swap_ns(4 * (1105 + 105))


@pytest.mark.parametrize(("shared_blocks", "swapped"), [(0, True), (1000, False)])
def test_windows_make_a_swap_cheap_and_a_shared_prefix_makes_recomputing_cheaper(
    shared_blocks, swapped
):
    runs = [(-1, shared_blocks)] if shared_blocks else []
    rows = decoding(4018, priority=1, leaf=len(runs) - 1), waiting(4)
    node = {"kv_blocks": 3000, "slots": 1, "swap": 2000}
    state = snapshot(*rows, runs=runs, windows=GEMMA, cost=COST, **node)
    plan = decide(state, PolicySettings("priority"))
    assert plan.rows.verdict[0] == Verdict.PREEMPTED
    assert plan.rows.swap[0] == swapped
    assert plans.faults(state, plan) == []


def test_a_node_measures_a_token_in_all_its_groups_and_foresees_a_swap_in():
    """A block of one group takes 80 µs to copy, so a token in seven groups takes 280."""

    class Slow(HashModel):
        def swap(self, outgoing, incoming):
            super().swap(outgoing, incoming)
            world.now += (len(outgoing) + len(incoming)) * 80 * US

    node = {"kv_blocks": 100, "swap_blocks": 100, "max_num_seqs": 1, "prefix_caching": False}
    world = World(model=Slow(2, GEMMA), windows=GEMMA, max_num_batched_tokens=32, **node)
    world.submit([0] * 22, 2, priority=1)  # it holds 11 + 6 * 4 blocks, 10 tokens' worth
    world.step()
    world.submit([1], 1)
    world.drain()
    *_, swap_in = (turn for turn in world.turns if turn.step and turn.step.swap_ns)
    assert swap_in.step.swap_ns == 2800 * US
    assert swap_in.decision.snapshot.requests.swapped.tolist() == [10]
    assert world.engine.meter.cost.swap_ns(1) == 280 * US


def test_the_simulator_charges_a_block_its_share_of_a_token():
    model = TimedModel(COST, block_size=4, windows=GEMMA)
    model.swap([(block, block) for block in range(7)], [])
    assert model.clock() == 4 * 7 * US
