"""A quick share of `make soak`. `World` checks every plan, and the blocks after every step."""

from collections import Counter
from functools import partial
from itertools import islice

import pytest
from hypothesis import seed, settings
from hypothesis.stateful import run_state_machine_as_test

from kvplane.contract.settings import POLICIES
from support import small_cases
from support.machine import HYBRIDS, LAYER_GROUPS, machine_for


def run_until_all_has_happened(*machines, also=()):
    """Hypothesis draws on the constants of every imported module, so no one seed is sure to."""
    quick = settings(max_examples=20, stateful_step_count=30, deadline=None, database=None)
    for number in range(1, 30):
        for machine in machines:
            run_state_machine_as_test(seed(number)(machine), settings=quick)
        totals = sum((machine.totals for machine in machines), Counter())
        if totals.keys() >= {"preemptions", "swaps", "cached_tokens", "overlapped", *also}:
            return
    pytest.fail(f"the runs cover too little: {totals}")


@pytest.mark.parametrize("policy", POLICIES)
def test_random_traffic_on_tiny_pools(policy):
    run_until_all_has_happened(machine_for(policy), also=["bridges"])


def test_random_traffic_with_sliding_windows():
    run_until_all_has_happened(*map(machine_for, POLICIES, LAYER_GROUPS[1:]))


def test_random_traffic_with_recurrent_state():
    run_until_all_has_happened(machine_for("priority", *HYBRIDS[0]), also=["checkpoints"])


def test_random_traffic_with_drafts_and_images():
    machines = map(partial(machine_for, drafts=True, images=True), POLICIES, LAYER_GROUPS)
    run_until_all_has_happened(*machines, also=["accepted_tokens", "rejected", "forgotten"])


def test_one_in_sixty_one_of_all_small_cases():
    totals = Counter()
    for case in islice(small_cases.cases(), 0, None, 61):
        print(case)
        totals.update(small_cases.run_case(*case))
    assert totals["preemptions"] > totals["swaps"] > 0
    assert totals["checkpoints"] > 0
