"""Rank: the one total order that admission, eviction and the token budget all follow."""

import numpy as np

from kvplane.contract.footprint import Column
from kvplane.contract.settings import SHARE_SCALE
from kvplane.contract.snapshot import Snapshot
from kvplane.controlplane.policy.base import Policy, Ranking


def rank(policy: Policy) -> Ranking:
    """Order by band, then by the policy's key, then by submission."""
    snapshot = policy.snapshot
    settings = policy.settings
    bands = policy.bands()
    key = policy.order_in_band()
    if settings.aging_ns and len(snapshot):
        aged = snapshot.now_ns - snapshot.requests.arrived_ns >= settings.aging_ns
        bands = np.where(aged, bands.min(), bands)
        # The aged are the oldest, so with no key they lead the best band by submission.
        key = key if key is None else np.where(aged, np.iinfo(np.int64).min, key)
    # Both sorts are stable, and rows come in order of submission.
    rows = bands.argsort(kind="stable") if key is None else np.lexsort((key, bands))
    ranked_bands = bands[rows]
    band_ends = ranked_bands.searchsorted(ranked_bands, side="right")
    if settings.fair_shares:
        rows = _share_fairly(policy, rows)
    by_submission = key is None and not settings.fair_shares
    hidden = _first_hidden(snapshot, rows, band_ends) if by_submission else None
    return Ranking(
        rows=rows,
        bands=ranked_bands,
        band_ends=band_ends,
        by_submission=by_submission,
        first_hidden=hidden,
    )


def _share_fairly(policy: Policy, rows: Column) -> Column:
    """Let waiting peers trade places, so that the least served tenant leads.

    A request starts from what its tenant has been served plus what the tenant's requests ahead
    of it are owed, by weight. Each tenant's own order stays.
    """
    snapshot = policy.snapshot
    requests = snapshot.requests
    places = (~snapshot.resident[rows]).nonzero()[0]
    waiting = rows[places]
    peers = policy.peers()[waiting]
    tenants = requests.tenant[waiting]

    by_tenant = np.lexsort((tenants, peers))
    queued = waiting[by_tenant]
    owed = snapshot.owed[queued] * SHARE_SCALE // requests.weight[queued]
    ahead = owed.cumsum() - owed
    heads = np.diff([tenants[by_tenant], peers[by_tenant]], prepend=-1).any(axis=0)
    start = np.empty_like(ahead)
    start[by_tenant] = requests.served[queued] + ahead - np.maximum.accumulate(ahead * heads)

    traded = rows.copy()
    traded[places[peers.argsort(kind="stable")]] = waiting[np.lexsort((start, peers))]
    return traded


def _first_hidden(snapshot: Snapshot, rows: Column, band_ends: Column) -> tuple[int, int] | None:
    """A request beyond the window is in the band of the one before it in its queue."""
    if snapshot.limits.waiting_window >= snapshot.limits.max_num_seqs and not snapshot.has_images:
        return None  # those ahead of it take every slot, so nobody can pass it
    requests = snapshot.requests
    backlog = snapshot.backlog
    found = []
    for priority, tenant, first in zip(
        backlog.priority, backlog.tenant, backlog.first, strict=True
    ):
        ahead = (requests.priority == priority) & (requests.tenant == tenant)
        before = (ahead & (requests.number < first))[rows].nonzero()[0]
        if len(before):
            same_band = rows[before[-1] : band_ends[before[-1]]]
            older = np.count_nonzero(requests.number[same_band] < first)
            found.append((int(before[-1] + older), int(first)))
    return min(found, default=None)
