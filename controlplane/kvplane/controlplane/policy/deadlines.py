"""What the classes' targets mean for each request of a snapshot, in nanoseconds.

The `slo` policy decides by these, and the checker tests its plans against them.
"""

from functools import lru_cache

import numpy as np

from kvplane.contract.cost import PS_PER_NS, StepCost, pairs
from kvplane.contract.footprint import Column
from kvplane.contract.settings import ServiceClass
from kvplane.contract.snapshot import Mask, Snapshot

HOPELESS_TOKENS = 32
"""A stream that is this many tokens behind its target will not catch up."""

URGENT_PERCENT, AMPLE_PERCENT = 12, 400
"""Slack that is urgent, and that is ample, as shares of the tightest first-token target."""

EARLY_PERCENT = 50
"""A prompt is early while it has this share of the loosest first-token target to spare."""

_FAR_OFF_NS = 2**55  # over a year, and small enough to take percentages of

MARGIN_PERCENT = 12
"""Steps aim to end early by this share of the tightest token target: their cost is an estimate."""


def prefill_ns(cost: StepCost, computed: Column, tokens: Column) -> Column:
    """The time that these tokens add to steps that are past their floor."""
    return tokens * cost.token_ps // PS_PER_NS + pairs(computed, tokens) // PS_PER_NS * cost.pair_ps


def restoring_ns(snapshot: Snapshot) -> tuple[Column, Column]:
    """What evicting each resident costs by recomputation, and by swapping out and in."""
    requests, cost = snapshot.requests, snapshot.cost
    own = np.minimum(requests.private_blocks * snapshot.footprint.block_size, requests.computed)
    swapping = requests.computed * 2 * cost.swap_ps // PS_PER_NS
    return prefill_ns(cost, requests.computed - own, own), swapping


def class_indexes(priority: Column, classes: tuple[ServiceClass, ...]) -> Column:
    """A request is in the worst class whose priority is no worse than its own, or the best."""
    return _table(classes)[0, 1:].searchsorted(priority, side="right")


@lru_cache(maxsize=8)
def _table(classes: tuple[ServiceClass, ...]) -> Column:
    return np.array(sorted((c.priority, c.ttft_ns, c.tpot_ns) for c in classes), np.int64).T.copy()


class Deadlines:
    def __init__(self, snapshot: Snapshot, classes: tuple[ServiceClass, ...]) -> None:
        requests, cost, has_output = snapshot.requests, snapshot.cost, snapshot.has_output
        self.class_index = class_indexes(requests.priority, classes)
        self.ttft, self.tpot = _table(classes)[1:].take(self.class_index, axis=1)
        first_due = requests.arrived_ns + self.ttft
        # The target is a mean, so tokens that came early leave time for later ones.
        outputs = np.minimum(requests.known - requests.prompt, _FAR_OFF_NS // self.tpot)
        next_due = requests.first_token_ns + self.tpot * outputs
        self.time_left: Column = np.where(has_output, next_due, first_due) - snapshot.now_ns
        """Until the next token is due."""

        swapping_in = requests.swapped * cost.swap_ps // PS_PER_NS
        self.work: Column = prefill_ns(cost, requests.computed, snapshot.owed) + swapping_in
        self.slack: Column = self.time_left - self.work

        margin = min(service_class.tpot_ns for service_class in classes) * MARGIN_PERCENT // 100
        self.step_limit: Column = self.time_left - margin
        """The longest that a step may take if it yields the request's token."""

        tightest = min(service_class.ttft_ns for service_class in classes)
        self.urgent_ns = tightest * URGENT_PERCENT // 100
        self.ample_ns = tightest * AMPLE_PERCENT // 100

        alone = (cost.base_ps + cost.floor_ps + cost.context_ps * requests.known) // PS_PER_NS
        fallen_behind = (
            (requests.first_token_ns > first_due)
            | (self.slack < -HOPELESS_TOKENS * self.tpot)
            | (alone > self.tpot)
        )
        self.late: Mask = np.where(has_output, fallen_behind, self.slack < 0)
        loosest = max(service_class.ttft_ns for service_class in classes)
        self.early: Mask = ~has_output & (self.slack > loosest * EARLY_PERCENT // 100)
