"""What a request's drafts are worth, going by its own earlier ones.

An estimate follows from the request's lengths and its recorded counts alone, in integers. So a
replay has the same, and no request learns from another's.

A *trial* is a drafted token whose predecessors were accepted, and a *miss* is an ask at which the
drafter proposes nothing. Both fade while the drafter is not asked, so that a request whose drafts
did not pay is tried again: its text may have become predictable.
"""

from typing import NamedTuple

import numpy as np

from kvplane.contract.cost import PERMILLE
from kvplane.contract.footprint import Column
from kvplane.dataplane.engine.requests.table import Columns

_PRIOR = 750  # permille. It is hopeful, since only drafting can correct it.
_PRIOR_TRIALS = 3
_MEMORY = 16  # drafts, or asks
_HALVED_AFTER = 128  # tokens without an ask
_DRIFT = 200  # permille


class Estimates(NamedTuple):
    """decision.proto says what these are."""

    acceptance: Column
    misses: Column

    def differ_much_from(self, planned: "Estimates") -> bool:
        """A fall counts sooner than a rise, since each further step would lose time."""
        fallen = self.acceptance * PERMILLE < planned.acceptance * (PERMILLE - _DRIFT)
        risen = self.acceptance > planned.acceptance + _DRIFT
        return bool((fallen | risen | (abs(self.misses - planned.misses) > _DRIFT)).any())


def estimates(table: Columns, indexes: Column | slice) -> Estimates:
    successes = table.draft_successes[indexes]
    trials = table.draft_trials[indexes]
    idle = table.known[indexes] - table.asked_until[indexes]
    hopes = (_faded(successes, idle) + _PRIOR_TRIALS * _PRIOR) * PERMILLE
    return Estimates(
        acceptance=hopes // (_faded(trials, idle) + _PRIOR_TRIALS * PERMILLE),
        misses=_faded(table.draft_misses[indexes], idle),
    )


def learn(table: Columns, indexes: Column, drafted: Column, accepted: Column) -> None:
    """From one ask of each of these requests. `known` counts the tokens that it has given."""
    idle = table.known[indexes] - 1 - accepted - table.asked_until[indexes]
    missed = drafted == 0
    kept = _MEMORY - 1 + missed  # a miss says nothing of acceptance
    successes = _faded(table.draft_successes[indexes], idle) * kept // _MEMORY
    trials = _faded(table.draft_trials[indexes], idle) * kept // _MEMORY
    misses = _faded(table.draft_misses[indexes], idle)
    table.draft_successes[indexes] = successes + PERMILLE * accepted
    table.draft_trials[indexes] = trials + PERMILLE * np.minimum(accepted + 1, drafted)
    table.draft_misses[indexes] = misses + (PERMILLE * missed - misses) // _MEMORY
    table.asked_until[indexes] = table.known[indexes]


def _faded(evidence: Column, idle: Column) -> Column:
    return evidence * _HALVED_AFTER // (_HALVED_AFTER + idle)
