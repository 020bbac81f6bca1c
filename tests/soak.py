"""`make soak`: every small case, and then state machines until a million steps are checked."""

import argparse
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import count, islice

from hypothesis import HealthCheck, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from kvplane.contract.settings import POLICIES
from support import small_cases
from support.machine import HYBRIDS, LAYER_GROUPS, machine_for

SLICES = 16
MODELS = [(windows, 0) for windows in LAYER_GROUPS] + HYBRIDS


def small_slice(first):
    totals = Counter()
    for case in islice(small_cases.cases(), first, None, SLICES):
        try:
            totals.update(small_cases.run_case(*case), cases=1)
        except AssertionError as error:
            error.add_note(f"in the case {case}")
            raise
    return totals


def machine_round(number):
    windows, state_blocks = MODELS[number % len(MODELS)]
    features = number // len(MODELS)
    machine = machine_for(
        POLICIES[number % len(POLICIES)],
        windows,
        state_blocks,
        drafts=features % 2 == 0 and not state_blocks,
        images=features % 4 < 2,
    )
    lasting = settings(
        max_examples=100,
        stateful_step_count=60,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
    print(f"seed {number}", flush=True)
    run_state_machine_as_test(seed(number)(machine), settings=lasting)
    return machine.totals


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000, help="for the state machines")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    with ProcessPoolExecutor(args.jobs) as pool:
        print(
            "small cases:", dict(sum(pool.map(small_slice, range(SLICES)), Counter())), flush=True
        )
        totals, seeds = Counter(), count(args.first_seed)
        while totals["steps"] < args.steps:
            totals = sum(pool.map(machine_round, islice(seeds, 3 * args.jobs)), totals)
            print("state machines:", dict(totals), flush=True)


if __name__ == "__main__":
    main()
