"""What it costs the fleet to put a request on a node.

Picture each queue as a debt that grows with the square of its length. Adding work `w` to a queue of
length `W` then costs `w * (W + w / 2)`, and the cheapest node wins. So a cache hit that halves the
work is worth a queue twice as long, and no more. Each node has two such queues:

    the prefill that goes before the request's own      against its class's first-token target
    all work, with the decodes that are still to come   against the loosest class's target
"""

from typing import NamedTuple

from kvplane.contract.cost import PS_PER_NS, pairs
from kvplane.contract.fleet import DRAWS, Role, State
from kvplane.controlplane.placement.outlook import Candidate, Node, Request

JITTER_PERCENT = 6
"""A draw raises a price by up to this much, so nodes that are about as good share the arrivals."""


class Offer(NamedTuple):
    node: Node
    cached_tokens: int
    blocks: int
    first_token_ns: int
    price: int  # picoseconds of work, times the share of a target that its queue takes


def offer(request: Request, candidate: Candidate, has_twin: bool) -> Offer:
    node = candidate.node
    targets = request.targets
    known = request.known_tokens
    cached = max(candidate.cached_tokens, request.twin_tokens * has_twin)
    if request.state == State.RUNNING and request.output_tokens:
        cached = known  # its KV goes with it
    cached = min(cached, known - 1)
    # On its source, its slot and blocks are counted already.
    is_new = node.row != request.source
    slots = request.choices * is_new
    blocks = candidate.blocks * is_new

    ahead_ps = all_ps = 0
    live = node.streams
    context_tokens = node.context_tokens
    for queue in node.queues:
        queue_ps = node.prefill_ps(queue.owed_tokens, queue.pairs)
        all_ps += queue_ps
        live += queue.requests
        context_tokens += queue.known_tokens
        if queue.rank <= request.rank:
            ahead_ps += queue_ps
            slots += queue.waiting
            blocks += queue.blocks

    prefill_ps = work_ps = node.prefill_ps(known - cached, pairs(cached, known - cached))
    if node.role != Role.PREFILL:  # or the streams leave it
        all_ps += node.typical_output * node.decode_ps(live, context_tokens)
        own_context = request.choices * (known + request.expected_tokens // 2)
        work_ps += request.expected_tokens * node.decode_ps(request.choices, own_context)

    pace_ps = targets.tightest_tpot_ps
    own_ps = node.beside_streams_ps(prefill_ps, pace_ps)
    wait_ps = node.beside_streams_ps(ahead_ps, pace_ps) + node.until_room_ps(slots, blocks)
    price = prefill_ps * (wait_ps + own_ps // 2) // targets.ttft_ps
    price += work_ps * (all_ps + work_ps // 2) // targets.loosest_ttft_ps
    price += price * candidate.draw * JITTER_PERCENT // (100 * DRAWS)
    return Offer(
        node=node,
        cached_tokens=cached,
        blocks=candidate.blocks,
        first_token_ns=(wait_ps + own_ps + node.step_ps()) // PS_PER_NS,
        price=price,
    )
