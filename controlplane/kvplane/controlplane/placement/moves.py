"""When a request leaves the node that has it.

A request with KV goes only to a node that has room for it at once, since a stream must not wait in
a queue. Room means that the node would still not be crowded, so no request is passed back.
"""

from kvplane.contract.cost import PS_PER_NS, pairs
from kvplane.contract.fleet import Role, State, Why
from kvplane.controlplane.placement.outlook import Node, Request
from kvplane.controlplane.placement.price import Offer

HEADROOM_TOKENS = 16
"""A node is crowded if its streams cannot each grow by so many tokens."""

ROOM_TOKENS = 64
"""A node has room if they could each grow by so many, with the newcomer there."""


def reason_to_move(request: Request, here: Offer, there: Offer) -> Why | None:
    source = here.node
    target = there.node
    has_kv = request.state == State.RUNNING
    has_room = _fits(target, ROOM_TOKENS, slots=1, blocks=there.blocks)
    if source.draining:
        return Why.DRAIN if has_room or not has_kv else None
    if not has_room:
        return None
    if source.role == Role.PREFILL and request.output_tokens:
        return None if target.role == Role.PREFILL else Why.HAND_OVER
    if target.role != source.role and target.role != Role.BOTH:
        return None
    if not has_kv:
        is_stuck = not _fits(source, HEADROOM_TOKENS)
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
