"""Placement: which node a request goes to, or moves to. docs/placement.md states the rules.

`place` is pure, like `decide`: no I/O, clock, randomness or memory, and integers only. `outlook`
says what a node would make of a request, `price` what that costs the fleet, and `moves` when a
request should leave the node that has it.
"""

from kvplane.contract.fleet import NO_ROW, Choices, FleetSnapshot, Placement, Role, State, Why
from kvplane.contract.settings import PolicySettings
from kvplane.contract.snapshot import columns
from kvplane.controlplane.placement.moves import reason_to_move
from kvplane.controlplane.placement.outlook import Node, Request, read
from kvplane.controlplane.placement.price import Offer, cheapest_first, offer

VERSION = 2
"""Raise this whenever the same snapshot and settings can give another placement."""

_LARGEST = 2**63 - 1


def place(snapshot: FleetSnapshot, settings: PolicySettings) -> Placement:
    requests = read(snapshot, settings)
    chosen: list[Node | None] = []
    rows = []
    for request in requests:
        twin_node = None if request.twin == NO_ROW else chosen[request.twin]
        offers = [offer(request, each, each.node is twin_node) for each in request.candidates]
        choose = _arrival if request.state == State.UNPLACED else _move
        why, best, runner_up = choose(request, offers)
        if best and why is not Why.STAYS:
            best.node.take(request, best.cached_tokens, best.blocks)
        chosen.append(best.node if best else None)
        node, *numbers = _numbers(best)
        rows.append((node, why, *numbers, *_numbers(runner_up)))
    choices = Choices(*columns(rows, len(Choices._fields)))
    return Placement(policy=settings, version=VERSION, rows=choices)


_Choice = tuple[Why, Offer | None, Offer | None]  # with the runner-up


def _arrival(request: Request, offers: list[Offer]) -> _Choice:
    offers = cheapest_first(request, _usable(request, offers))
    if not offers:
        return Why.SHED, None, None
    if len(offers) == 1:
        return Why.ONLY_NODE, offers[0], None
    best, runner_up = offers[:2]
    if best.cached_tokens > runner_up.cached_tokens:
        return Why.CACHED, best, runner_up
    if best.first_token_ns < runner_up.first_token_ns:
        return Why.SOONEST, best, runner_up
    return Why.LEAST_LOADED, best, runner_up


def _move(request: Request, offers: list[Offer]) -> _Choice:
    here = next(each for each in offers if each.node.row == request.source)
    elsewhere = [each for each in offers if each is not here]
    others = cheapest_first(request, _usable(request, elsewhere))
    for there in others:
        if why := reason_to_move(request, here, there):
            here.node.release(request, here.blocks)
            return why, there, here
    return Why.STAYS, here, others[0] if others else None


def _usable(request: Request, offers: list[Offer]) -> list[Offer]:
    """Those of nodes that take requests, and of the right role if there are any."""
    offers = [each for each in offers if not each.node.draining]
    wrong_role = Role.PREFILL if request.output_tokens else Role.DECODE
    return [each for each in offers if each.node.role != wrong_role] or offers


def _numbers(each: Offer | None) -> tuple[int, int, int, int]:
    if each is None:
        return NO_ROW, 0, 0, 0
    first_token_ns = min(each.first_token_ns, _LARGEST)
    return each.node.row, each.cached_tokens, first_token_ns, min(each.price, _LARGEST)
