"""When a request leaves the node that has it.

A request with KV goes only to a node that can start it at once, since a stream must not wait in
a queue. To relieve one node, the other must stay far from crowded, so no request is passed back.
"""

from kvplane.contract.cost import PS_PER_NS, pairs
from kvplane.contract.fleet import HEADROOM_TOKENS, Role, State, Why
from kvplane.controlplane.placement.outlook import Node, Request
from kvplane.controlplane.placement.price import Offer

ROOM_TOKENS = 2 * HEADROOM_TOKENS
"""A node has room if its streams could each grow by so many, with the newcomer there."""


def reason_to_move(request: Request, here: Offer, there: Offer) -> Why | None:
    source = here.node
    target = there.node
    has_kv = request.state == State.RUNNING
    can_start = _fits(target, growth_tokens=0, slots=1, blocks=there.blocks)
    if source.draining:
        return Why.DRAIN if can_start or not has_kv else None
    if source.role == Role.PREFILL and request.output_tokens:
        return Why.HAND_OVER if can_start and target.role != Role.PREFILL else None
    if not _fits(target, ROOM_TOKENS, slots=1, blocks=there.blocks):
        return None
    if target.role != source.role and target.role != Role.BOTH:
        return None
    if not has_kv:
        is_stuck = not _fits(source, growth_tokens=0)
        return Why.ROOM if is_stuck and 2 * there.first_token_ns < here.first_token_ns else None
    known = request.known_tokens
    recomputing_ns = source.prefill_ps(known, pairs(0, known)) // PS_PER_NS
    faces_eviction = source.free_blocks < _growth(source, HEADROOM_TOKENS)
    if request.output_tokens and faces_eviction and request.copy_ns < recomputing_ns:
        return Why.ROOM
    return None


def _fits(node: Node, growth_tokens: int, slots: int = 0, blocks: int = 0) -> bool:
    """Whether all that waits there could start now, and so much more."""
    slots += node.running + sum(queue.waiting for queue in node.queues)
    blocks += _growth(node, growth_tokens) + sum(queue.blocks for queue in node.queues)
    return slots <= node.max_num_seqs and blocks <= node.free_blocks


def _growth(node: Node, tokens: int) -> int:
    return node.streams * tokens // node.block_size
