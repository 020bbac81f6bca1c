"""What it costs the fleet to put a request on a node.

Picture each queue as a debt that grows with the square of its length. Adding work `w` to a queue of
length `W` then costs `w * (W + w / 2)`, and the cheapest node wins. So a cache hit that halves the
work is worth a queue twice as long, and no more. Each node has two such queues:

    the prefill that goes before the request's own      against its class's first-token target
    all work, with the decodes that are still to come   against the loosest class's target

Those queues do not show what it costs to split a prefix over two nodes: the second copy pushes
another prefix out of the cache, which must then be computed again too. So a node that lacks some of
a prompt pays for that, unless the nodes that have it are *hot*.
"""

from operator import attrgetter
from typing import NamedTuple

from kvplane.contract.cost import PS_PER_NS, pairs
from kvplane.contract.fleet import DRAWS, Role, State
from kvplane.contract.settings import FAR_LATE
from kvplane.controlplane.placement.outlook import Candidate, Node, Request

JITTER_PERCENT = 6
"""A draw raises a price by up to this much, so nodes that are about as good share the arrivals."""

DUPLICATE_WEIGHT = 2
"""A second copy of a prefix costs its prefill, and that of the prefix whose place it takes."""

HOT_FACTOR = 3
"""A node is hot if it has over so many times the work of the least busy."""


class Offer(NamedTuple):
    node: Node
    cached_tokens: int
    blocks: int
    first_token_ns: int
    work_ps: int  # all that the node has to do, with this request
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
        work_ps=all_ps + work_ps,
        price=price,
    )


def cheapest_first(request: Request, offers: list[Offer]) -> list[Offer]:
    """The offers of nodes that compete for it, with what each would duplicate priced in."""
    if not offers:
        return offers
    at_hand = max((each.cached_tokens for each in _not_hot(request, offers)), default=0)
    return sorted((_with_duplicate(each, at_hand) for each in offers), key=attrgetter("price"))


def _not_hot(request: Request, offers: list[Offer]) -> list[Offer]:
    """A node is hot too if the request would be far late there, and on time elsewhere."""
    most_ps = HOT_FACTOR * min(each.work_ps for each in offers)
    level = [each for each in offers if each.work_ps <= most_ps]
    target_ns = request.targets.ttft_ps // PS_PER_NS
    if all(each.first_token_ns > target_ns for each in offers):
        return level
    return [each for each in level if each.first_token_ns <= FAR_LATE * target_ns]


def _with_duplicate(plain: Offer, at_hand_tokens: int) -> Offer:
    lacking = at_hand_tokens - plain.cached_tokens
    if lacking <= 0:
        return plain
    duplicate_ps = plain.node.prefill_ps(lacking, pairs(plain.cached_tokens, lacking))
    return plain._replace(price=plain.price + DUPLICATE_WEIGHT * duplicate_ps)
