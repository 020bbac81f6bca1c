"""Drafts: how many tokens each granted decode may guess ahead. docs/speculation.md has the rule.

This stage follows `grant` and changes nothing that it gave, so a draft takes only what is left
over. `room` says how long each draft could be, and `positions` what each of its tokens would gain
and cost. The best positions are taken for as long as that shortens the expected time per token.
"""

import numpy as np

from kvplane.contract.cost import Work
from kvplane.contract.footprint import Column
from kvplane.contract.plan import Verdicts
from kvplane.controlplane.policy.base import Policy, Ranking
from kvplane.controlplane.policy.drafts.positions import Choice, Positions
from kvplane.controlplane.policy.drafts.room import room_for_drafts

FIRST_LENGTH = 2
"""Of a draft on a node that has measured nothing yet."""

DRAFT_LEASE = 8
"""The most steps for which a plan with drafts holds. By then the acceptances have moved."""

FIRST_LEASE = 4
"""That, until the drafter's own cost is measured."""

TRIAL_INTERVAL = 256
"""In every so many steps one token is drafted, whatever it costs, so that the cost is measured."""

TRIAL_READING = 8
"""Tokens that a trial may have the drafter read, for each step between such trials."""

_ONE_DRAFT_TOKEN = Work(0, 0, 0, 0, draft_passes=1, draft_tokens=1)


def choose_drafts(policy: Policy, ranking: Ranking, verdicts: Verdicts) -> int:
    """Fill in `draft`. Return the most steps for which the choice holds."""
    snapshot = policy.snapshot
    granted = verdicts.tokens > 0
    rows = ranking.rows[(granted & snapshot.decodes)[ranking.rows]]
    room = room_for_drafts(snapshot, verdicts, rows)
    is_measured = snapshot.cost.drafter_ps(_ONE_DRAFT_TOKEN) > 0
    unread = rows[:0] if is_measured else _later_readers(snapshot.requests.draft_lag[rows], room)
    room[unread] = 0
    budget = snapshot.limits.draft_budget(int(verdicts.tokens.sum()))
    steps = -snapshot.step % TRIAL_INTERVAL or 1
    if budget and np.count_nonzero(room):
        # One draft among many streams never pays, and yet the others wait for its measure.
        choice = _choose(policy, verdicts, rows, room, budget, must_try=len(unread) > 0)
        verdicts.draft[rows] = choice.lengths
        if np.count_nonzero(choice.lengths):
            steps = min(steps, choice.steps, DRAFT_LEASE if is_measured else FIRST_LEASE)
    # A prefill that ends here may have a draft in the next step.
    return steps if len(rows) == np.count_nonzero(granted) else 1


def _later_readers(lag: Column, room: Column) -> Column:
    """Reading looks free until it is measured, and the shortest read is enough to measure it."""
    readers = ((lag > 1) & (room > 0)).nonzero()[0]  # an accepted draft leaves a lag of 1
    return readers[lag[readers].argsort(kind="stable")[1:]]


def _choose(
    policy: Policy, verdicts: Verdicts, rows: Column, room: Column, budget: int, must_try: bool
) -> Choice:
    snapshot = policy.snapshot
    if not snapshot.cost.base_ps + snapshot.cost.products_ps(1):
        wanted = np.minimum(room, FIRST_LENGTH)
        return Choice(np.clip(budget - (wanted.cumsum() - wanted), 0, wanted), steps=FIRST_LEASE)
    positions = Positions(snapshot, verdicts, rows, room, policy.step_limits(verdicts))
    choice = positions.best(budget)
    if np.count_nonzero(choice.lengths) or (snapshot.step % TRIAL_INTERVAL and not must_try):
        return choice
    trial = positions.trial()
    reading = snapshot.requests.draft_lag[rows] @ trial.lengths
    return trial if must_try or reading <= _trial_reading(snapshot.step) else choice


def _trial_reading(step: int) -> int:
    """Every second trial may read twice as much, every fourth four times, and so on."""
    return TRIAL_READING * (step & -step)
