"""Whether a request gets another node, and which nodes it may have.

A request may be what kills its nodes, but most that a dying node takes down are its neighbours. So
it is judged by whether nodes die *before they give it a token*:

1. After one loss it is simply resumed.
2. If it loses a second node, and got no token there, it is a *suspect*. A node gets one suspect at
   a time. A suspect that has never had a token is not given the last node.
3. A token clears a suspect. If its node dies first, it fails.

So a request that kills every node that it runs on gets three. `--max-resumes` bounds the rest.
"""

from collections.abc import Collection, Iterable

from kvplane.dataplane.protocol.messages import Ended
from kvplane.dataplane.protocol.submission import Outcome, Rejection
from kvplane.dataplane.router.flight import Flight
from kvplane.dataplane.router.node import Node

MOST_REJECTIONS = 3


def note_loss(flight: Flight, max_resumes: int) -> Ended | None:
    """Its node has died under it. Return its end, if it gets no other."""
    flight.losses += 1
    if flight.advanced:
        flight.suspect = False
    elif flight.accepted and flight.suspect:
        why = f"{flight.losses} nodes failed while they ran this request, which may be the cause."
        return Ended(flight.id, Outcome.ERROR, why)
    elif flight.accepted:
        flight.suspect = flight.losses > 1
    if flight.losses > max_resumes:
        why = f"The request's node failed, and --max-resumes is {max_resumes}. Try again."
        return Ended(flight.id, Outcome.INTERRUPTED, why)
    return None


def is_for_another_node(end: Ended, flight: Flight) -> bool:
    """Whether an end is the node's doing, and not the request's."""
    if end.rejection:
        tries = 1 + len(flight.rejections)
        return end.rejection is not Rejection.QUEUE_TIMEOUT and tries < MOST_REJECTIONS
    return end.outcome is Outcome.INTERRUPTED


def is_a_loss(end: Ended, flight: Flight, node: Node) -> bool:
    """Whether a node that could still speak has lost its engine under the request."""
    return end.outcome is Outcome.INTERRUPTED and flight.accepted and not node.draining


def barred(flight: Flight, nodes: Collection[Node]) -> Iterable[str]:
    """The runs of those that it may not have now. A first attempt at text costs no look at each."""
    yield from flight.refusals
    yield from flight.left  # news of its old attempt would pass for the new one's
    if flight.attempts:  # a node with a shorter context may have joined since it came
        longest = flight.submission.prompt_tokens + flight.submission.max_tokens
        yield from (node.run for node in nodes if node.welcome.ready.max_model_len < longest)
    if images := flight.submission.images:
        # A node of an older release would answer without a look at them.
        longest = max(span.length for span in images)
        yield from (node.run for node in nodes if node.welcome.ready.most_span_tokens < longest)
    if flight.suspect:
        spare_the_last = len(nodes) == 1 and not flight.output
        yield from (node.run for node in nodes if spare_the_last or not may_join(flight, node))


def may_join(flight: Flight, node: Node) -> bool:
    others = node.flights.values()
    return not (flight.suspect and any(each.suspect and not each.advanced for each in others))
