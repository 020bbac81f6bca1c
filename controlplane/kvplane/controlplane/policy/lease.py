"""Lease: for how many steps deciding again would give the same verdicts."""

from bisect import bisect_right

from kvplane.contract.plan import Reason, Verdicts
from kvplane.contract.settings import PolicySettings
from kvplane.contract.snapshot import Snapshot


def lease(snapshot: Snapshot, settings: PolicySettings, verdicts: Verdicts) -> int:
    """A step repeats while every resident decodes, the rest wait for a slot, and blocks last.

    Only an arrival or an end can free a slot or bring a better class, and both end a lease.
    Where rank moves with time or service, a waiting request's verdict may change in any step.
    """
    decodes = snapshot.decodes & (verdicts.tokens == 1)
    queued = (verdicts.reason == Reason.NO_SLOT.value) | (verdicts.reason == Reason.BEHIND.value)
    rank_moves = settings.aging_ns or verdicts.rank.any()
    if not (decodes if rank_moves else decodes | queued).all():
        return 1
    computed = snapshot.requests.computed

    def blocks_for(steps: int) -> int:
        return int(snapshot.footprint.growth(computed, verdicts.tokens * steps).sum())

    if blocks_for(settings.max_lease_steps) <= snapshot.free_blocks:
        return settings.max_lease_steps
    return bisect_right(range(1, settings.max_lease_steps), snapshot.free_blocks, key=blocks_for)
