"""Is a plan safe to apply? A node asks this of every plan, and so does the checker."""

import numpy as np

from kvplane.contract.occupancy import Occupancy
from kvplane.contract.plan import LARGEST_CODE, Plan, Verdict
from kvplane.contract.settings import DRAFTED_IN_A_STEP
from kvplane.contract.snapshot import Snapshot


def safety_fault(snapshot: Snapshot, plan: Plan) -> str | None:
    """Say what would go wrong if the plan were applied, or None."""
    if plan.step != snapshot.step:
        return f"the plan is for step {plan.step}, not {snapshot.step}"
    if any(len(column) != len(snapshot) for column in plan.rows):
        return f"the plan does not have one verdict for each of {len(snapshot)} requests"
    return (
        _verdict_fault(snapshot, plan)
        or _draft_fault(snapshot, plan)
        or _resource_fault(snapshot, plan)
        or _encoder_fault(snapshot, plan)
    )


def _verdict_fault(snapshot: Snapshot, plan: Plan) -> str | None:
    rows = plan.rows
    granted = (
        (rows.verdict == Verdict.GRANTED.value) & (rows.tokens > 0) & (rows.tokens <= snapshot.owed)
    )
    has_reason = (rows.reason > 0) & (rows.reason <= LARGEST_CODE)
    deferred = (rows.verdict == Verdict.DEFERRED.value) & (rows.tokens == 0) & has_reason
    preempted = (rows.verdict == Verdict.PREEMPTED.value) & (rows.tokens == 0) & snapshot.resident
    sound = ((granted | preempted) & (rows.reason == 0)) | deferred
    sound &= preempted | (rows.swap == 0)
    sound &= (rows.outlook >= 0) & (rows.outlook <= LARGEST_CODE)
    if not sound.all():
        return f"request {snapshot.requests.number[np.argmin(sound)]} has no sound verdict"
    if len(snapshot) and not granted.any():
        return "requests are live and nothing runs"
    for victim in np.flatnonzero(preempted):
        beneficiary = snapshot.row_of(rows.other[victim])
        if beneficiary is None or not granted[beneficiary]:
            return f"request {snapshot.requests.number[victim]} is evicted for nobody who runs"
    return None


def _draft_fault(snapshot: Snapshot, plan: Plan) -> str | None:
    draft = plan.rows.draft
    if not np.count_nonzero(draft):
        return None
    room = np.minimum(snapshot.requests.draft_room, snapshot.limits.num_speculative_tokens)
    sound = (draft >= 0) & (draft <= room * (snapshot.decodes & (plan.rows.tokens > 0)))
    if not sound.all():
        return f"request {snapshot.requests.number[np.argmin(sound)]} has no room for its draft"
    if draft.sum() > DRAFTED_IN_A_STEP:
        return f"{draft.sum()} tokens are drafted, and a step has room for {DRAFTED_IN_A_STEP}"
    return None


def _resource_fault(snapshot: Snapshot, plan: Plan) -> str | None:
    draft = plan.rows.draft
    tokens = plan.rows.tokens + draft
    budget = snapshot.limits.max_num_batched_tokens
    if tokens.sum() > budget:
        return f"{tokens.sum()} tokens are granted, and the budget is {budget}"
    granted = tokens > 0
    victims = np.flatnonzero(plan.rows.verdict == Verdict.PREEMPTED.value).tolist()
    if not 1 <= plan.lease <= plan.policy.max_lease_steps:
        return f"a lease of {plan.lease} steps is out of range"
    if plan.lease > 1 and (victims or (granted & (tokens < snapshot.owed)).any()):
        return "only decodes can repeat under a lease, so it must evict nobody and end each prefill"
    if victims:
        swapped = snapshot.footprint.held(snapshot.requests.computed) @ (plan.rows.swap != 0)
        if swapped > snapshot.free_swap_blocks:
            return f"{swapped} blocks are swapped out, and {snapshot.free_swap_blocks} are free"
    occupancy = Occupancy(snapshot)
    for row in victims:
        occupancy.leave(row)
    for row in np.flatnonzero(granted & ~snapshot.resident).tolist():
        occupancy.join(row)
    in_all = tokens + (granted + draft) * (plan.lease - 1)
    growth = snapshot.footprint.growth(snapshot.requests.computed, in_all)
    occupancy.grow(int(growth.sum()))
    if occupancy.free < 0:
        return f"the plan takes {-occupancy.free} blocks more than the pool has"
    if occupancy.slots < 0:
        return f"the plan takes {-occupancy.slots} slots more than max_num_seqs"
    return None


def _encoder_fault(snapshot: Snapshot, plan: Plan) -> str | None:
    """A scheduler that knows nothing of images encodes none, and is found out here."""
    rows = plan.rows
    if not snapshot.has_images and not np.count_nonzero(rows.encodes):
        return None
    limits = snapshot.limits
    read: dict[int, int] = {}  # lengths by image
    made: dict[int, int] = {}
    for row in (rows.tokens | rows.encodes).nonzero()[0].tolist():
        number = snapshot.requests.number[row]
        spans = [] if snapshot.decodes[row] else snapshot.spans(row, rows.tokens[row])
        unencoded = [span for span in spans if not span.encoded]
        if len(unencoded) != rows.encodes[row]:
            return (
                f"request {number} reaches {len(unencoded)} spans that are not encoded, "
                f"and the plan encodes {rows.encodes[row]}"
            )
        end = snapshot.requests.computed[row] + rows.tokens[row]
        if limits.whole_spans and spans and end < spans[-1].end:
            return f"the chunk of request {number} ends inside an image"
        read |= {span.image: span.length for span in spans}
        made |= {span.image: span.length for span in unencoded}
    if (tokens := sum(made.values())) > limits.encoder_budget:
        return f"{tokens} tokens are encoded, and the encoder's budget is {limits.encoder_budget}"
    if (tokens := sum(read.values())) > limits.encoder_cache:
        return f"the step reads {tokens} tokens of images, and the cache has {limits.encoder_cache}"
    return None
