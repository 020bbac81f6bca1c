"""Swap: which victims keep their KV in host memory."""

from kvplane.contract.plan import Verdict, Verdicts
from kvplane.contract.snapshot import Snapshot
from kvplane.controlplane.policy.base import Ranking
from kvplane.controlplane.policy.deadlines import restoring_ns


def choose_swaps(snapshot: Snapshot, ranking: Ranking, verdicts: Verdicts) -> None:
    """Swap where that costs no more than recomputing, best rank first, while space lasts."""
    space = snapshot.free_swap_blocks
    if not space or not (preempted := verdicts.verdict == Verdict.PREEMPTED.value).any():
        return
    recomputing, swapping = restoring_ns(snapshot)
    for row in ranking.rows[(preempted & (swapping <= recomputing))[ranking.rows]].tolist():
        blocks = snapshot.footprint.held(int(snapshot.requests.computed[row]))
        if blocks <= space:
            verdicts.swap[row] = 1
            space -= blocks
