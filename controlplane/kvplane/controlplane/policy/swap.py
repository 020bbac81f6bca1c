"""Swap: which victims keep their KV in host memory."""

import numpy as np

from kvplane.contract.cost import PS_PER_NS
from kvplane.contract.footprint import Column
from kvplane.contract.plan import Verdict, Verdicts
from kvplane.contract.snapshot import Snapshot
from kvplane.controlplane.policy.base import Ranking


def restoring_ns(snapshot: Snapshot) -> tuple[Column, Column]:
    """What evicting each resident costs by recomputation, and by swapping out and in."""
    requests = snapshot.requests
    own = np.minimum(requests.private_blocks * snapshot.footprint.block_size, requests.computed)
    swapping = requests.computed * 2 * snapshot.cost.swap_ps // PS_PER_NS
    return snapshot.cost.prefill_ns(requests.computed - own, own), swapping


def choose_swaps(snapshot: Snapshot, ranking: Ranking, verdicts: Verdicts) -> None:
    """Swap where that costs no more than recomputing, best rank first, while space lasts."""
    space = snapshot.free_swap_blocks
    if not space:
        return
    preempted = verdicts.verdict == Verdict.PREEMPTED.value
    if not preempted.any():
        return
    recomputing, swapping = restoring_ns(snapshot)
    for row in ranking.rows[(preempted & (swapping <= recomputing))[ranking.rows]].tolist():
        blocks = snapshot.footprint.held(int(snapshot.requests.computed[row]))
        if blocks <= space:
            verdicts.swap[row] = 1
            space -= blocks
