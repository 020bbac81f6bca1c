"""Which node gets each request."""

from collections.abc import Sequence, Set
from typing import NamedTuple

from kvplane.dataplane.protocol.messages import Submit
from kvplane.dataplane.router.flight import Flight
from kvplane.dataplane.router.members import Members
from kvplane.dataplane.router.node import Node


class Party(NamedTuple):
    """Requests that go to one node together: the choices of a response, or one that is resumed."""

    submit: Submit
    flights: list[Flight]
    barred: Set[str] = frozenset()  # the runs of nodes that it may not have

    @staticmethod
    def of(flight: Flight) -> "Party":
        submission = flight.next_attempt
        return Party(Submit([submission], trace_ids=[submission.trace_id]), [flight])


class Placer:
    def __init__(self, members: Members) -> None:
        self._members = members

    async def place(self, parties: Sequence[Party]) -> list[Node]:
        """Each party has an open node that it is not barred from."""
        counts = {node: len(node.flights) for node in self._members.open.values()}
        chosen = []
        for party in parties:
            allowed = (node for node in counts if node.run not in party.barred)
            chosen.append(min(allowed, key=counts.__getitem__))
            counts[chosen[-1]] += len(party.flights)
        return chosen
