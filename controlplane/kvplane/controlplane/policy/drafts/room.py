"""How long a draft can be without a block that somebody else needs."""

import numpy as np

from kvplane.contract.footprint import Column
from kvplane.contract.occupancy import Occupancy
from kvplane.contract.plan import Reason, Verdict, Verdicts
from kvplane.contract.snapshot import Snapshot

LONGEST_DRAFT = 64
"""Whatever a node allows. The work of choosing grows with it."""


def room_for_drafts(snapshot: Snapshot, verdicts: Verdicts, rows: Column) -> Column:
    """For granted decodes, best rank first. Without spare blocks, a draft ends with its block."""
    footprint = snapshot.footprint
    known = snapshot.requests.known[rows]
    ceiling = min(snapshot.limits.num_speculative_tokens, LONGEST_DRAFT)
    room = np.minimum(snapshot.requests.draft_room[rows], ceiling)
    has_blocks = footprint.growth(known, room).cumsum() <= _spare_blocks(snapshot, verdicts)
    return np.where(has_blocks, room, np.minimum(room, -known % footprint.block_size))


def _spare_blocks(snapshot: Snapshot, verdicts: Verdicts) -> int:
    """What is free once each resident has its known tokens, and the block after them."""
    short = (verdicts.reason == Reason.NO_BLOCKS.value) | (
        verdicts.verdict == Verdict.PREEMPTED.value
    )
    if np.count_nonzero(short):
        return 0
    occupancy = Occupancy(snapshot)
    for row in ((verdicts.tokens > 0) > snapshot.resident).nonzero()[0].tolist():
        occupancy.join(row)
    residents = snapshot.limits.max_num_seqs - occupancy.slots
    return occupancy.unreserved - residents * len(snapshot.footprint.windows)
