"""Lease: for how many steps deciding again would give the same verdicts."""

from bisect import bisect_right

import numpy as np

from kvplane.contract.occupancy import Occupancy
from kvplane.contract.plan import Reason, Verdicts
from kvplane.contract.settings import PolicySettings
from kvplane.contract.snapshot import Snapshot


def lease(snapshot: Snapshot, settings: PolicySettings, verdicts: Verdicts, most_steps: int) -> int:
    """A plan holds while all that run go on to decode, the rest wait for a slot, and blocks last.

    Only an arrival or an end can free a slot or bring a better band, and both end a lease.
    Where rank moves with time or service, a waiting request's verdict may change in any step.
    """
    runs = verdicts.tokens == snapshot.owed
    settled = np.count_nonzero(runs)
    rank_moves = settings.aging_ns or np.count_nonzero(verdicts.rank)
    if settled < len(snapshot) and not rank_moves:
        settled += np.count_nonzero(verdicts.reason == Reason.NO_SLOT.value)
        settled += np.count_nonzero(verdicts.reason == Reason.BEHIND.value)
    if most_steps == 1 or settled < len(snapshot):
        return 1
    occupancy = Occupancy(snapshot)
    for row in (runs > snapshot.resident).nonzero()[0].tolist():
        if len(snapshot.backlog.hidden):  # an admission brings another request into view
            return 1
        occupancy.join(row)
    computed = snapshot.requests.computed

    def blocks_for(steps: int) -> int:
        tokens = verdicts.tokens + runs * (steps - 1)
        if snapshot.limits.num_speculative_tokens:
            tokens += verdicts.draft * steps
        return int(snapshot.footprint.growth(computed, tokens).sum())

    if blocks_for(most_steps) <= occupancy.free:
        return most_steps
    return bisect_right(range(1, most_steps), occupancy.free, key=blocks_for)
