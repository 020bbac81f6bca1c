"""What a request's drafts are worth, going by its own earlier ones and its tenant's.

A request starts from what the earlier drafts of its tenant and class show, since finding out for
itself costs a draft model its whole prompt. No tenant learns from another.

A *trial* is a drafted token whose predecessors were accepted, and a *miss* is an ask at which the
drafter proposes nothing. Both fade while the drafter is not asked, so that a request whose drafts
did not pay is tried again: its text may have become predictable.
"""

import numpy as np

from kvplane.contract.cost import PERMILLE
from kvplane.contract.footprint import Column
from kvplane.dataplane.engine.requests.fair_shares import Shares
from kvplane.dataplane.engine.requests.table import Columns

_PRIOR = 750  # permille. It is hopeful, since only drafting can correct it.
_PRIOR_TRIALS = 3
_OTHERS_TRIALS = 8  # the most that its tenant's other trials count for, at one for each four
_MEMORY = 16  # drafts, or asks
_TENANT_MEMORY = 128  # steps with drafts
_HALVED_AFTER = 128  # tokens without an ask
_DRIFT = 200  # permille


def acceptance(table: Columns, shares: Shares, indexes: Column | slice) -> Column:
    """In thousandths, the chance that a trial succeeds."""
    idle = table.known[indexes] - table.asked_until[indexes]
    successes = table.draft_successes[indexes]
    trials = table.draft_trials[indexes]
    share = table.share[indexes]
    others_trials = np.maximum(shares.draft_trials[share] - trials, 0)
    others_successes = np.maximum(shares.draft_successes[share] - successes, 0)
    prior = _rate(np.minimum(others_successes, others_trials), others_trials, _PRIOR, _PRIOR_TRIALS)
    weight = _PRIOR_TRIALS + np.minimum(others_trials // PERMILLE // 4, _OTHERS_TRIALS)
    return _rate(_faded(successes, idle), _faded(trials, idle), prior, weight)


def misses(table: Columns) -> Column:
    """In thousandths, the chance that an ask misses."""
    return _faded(table.draft_misses, table.known - table.asked_until)


def has_drifted(now: Column, planned: Column) -> bool:
    """On average, since every stream waits for a new plan and one of many would not repay that.

    A fall counts sooner than a rise, since each further step would lose time.
    """
    has_fallen = now.sum() * PERMILLE < planned.sum() * (PERMILLE - _DRIFT)
    return bool(has_fallen or now.sum() > planned.sum() + _DRIFT * len(planned))


def learn(
    table: Columns, shares: Shares, indexes: Column, drafted: Column, accepted: Column
) -> None:
    """From one ask of each of these requests. `known` counts the tokens that it has given."""
    known = table.known[indexes]
    idle = known - 1 - accepted - table.asked_until[indexes]
    table.asked_until[indexes] = known
    if np.count_nonzero(idle):
        for evidence in table.draft_successes, table.draft_trials, table.draft_misses:
            evidence[indexes] = _faded(evidence[indexes], idle)
    missed = drafted == 0
    table.draft_misses[indexes] += (PERMILLE * missed - table.draft_misses[indexes]) // _MEMORY
    if np.count_nonzero(drafted):
        kept = _MEMORY - 1 + missed  # a miss says nothing of acceptance
        trials = np.minimum(accepted + 1, drafted)
        for evidence, more in (table.draft_successes, accepted), (table.draft_trials, trials):
            evidence[indexes] = evidence[indexes] * kept // _MEMORY + PERMILLE * more
        share = table.share[indexes]
        tried = share[~missed]
        untried_for = np.minimum(idle, known - 1 - accepted - table.prompt[indexes])[~missed]
        for evidence, more in (shares.draft_successes, accepted), (shares.draft_trials, trials):
            remembered = evidence[tried] * (_TENANT_MEMORY - 1) // _TENANT_MEMORY
            evidence[tried] = _faded(remembered, untried_for)
            np.add.at(evidence, share, PERMILLE * more)


def _rate(successes: Column, trials: Column, prior: Column | int, weight: Column | int) -> Column:
    """The prior counts as `weight` trials."""
    rate: Column = (successes + weight * prior) * PERMILLE // (trials + weight * PERMILLE)
    return rate


def _faded(evidence: Column, idle: Column) -> Column:
    return evidence * _HALVED_AFTER // (_HALVED_AFTER + idle)
