"""What the classes' targets mean for each request of a snapshot, in nanoseconds."""

from functools import lru_cache

import numpy as np

from kvplane.contract.cost import PS_PER_NS
from kvplane.contract.footprint import Column
from kvplane.contract.settings import ServiceClass, by_priority, class_indexes
from kvplane.contract.snapshot import Mask, Snapshot

HOPELESS_TOKENS = 32
"""A stream that is this many tokens behind its target will not catch up."""

URGENT_PERCENT = 12
"""A request is urgent once its slack is down to this much of the tightest first-token target."""

AMPLE_PERCENT = 400
"""A request can wait while its slack is over this much of that target."""

EARLY_PERCENT = 50
"""A prompt is early while it has this much of the loosest first-token target to spare."""

_FAR_OFF_NS = 2**55  # over a year, and small enough to take percentages of

MARGIN_PERCENT = 12
"""Steps aim to end early by this much of the tightest token target: their cost is an estimate."""


@lru_cache(maxsize=8)
def _targets(classes: tuple[ServiceClass, ...]) -> Column:
    ordered, _ = by_priority(classes)
    return np.array([[c.ttft_ns for c in ordered], [c.tpot_ns for c in ordered]], np.int64)


class Deadlines:
    def __init__(self, snapshot: Snapshot, classes: tuple[ServiceClass, ...]) -> None:
        requests = snapshot.requests
        cost = snapshot.cost
        has_output = snapshot.has_output
        self.class_index: Column = class_indexes(requests.priority, classes)
        self.ttft, self.tpot = _targets(classes).take(self.class_index, axis=1)
        first_due = requests.arrived_ns + self.ttft
        # The target is a mean, so tokens that came early leave time for later ones.
        outputs = np.minimum(requests.known - requests.prompt, _FAR_OFF_NS // self.tpot)
        next_due = requests.first_token_ns + self.tpot * outputs
        self.time_left: Column = np.where(has_output, next_due, first_due) - snapshot.now_ns
        """Until the next token is due."""

        swapping_in = requests.swapped * cost.swap_ps // PS_PER_NS
        self.work: Column = cost.prefill_ns(requests.computed, snapshot.owed) + swapping_in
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
