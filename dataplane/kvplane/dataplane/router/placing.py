"""Which node gets each request."""

from collections.abc import Awaitable, Callable, Sequence, Set
from typing import NamedTuple

from kvplane.contract.fleet import NO_ROW, FleetSnapshot, State
from kvplane.contract.settings import ServiceClass
from kvplane.dataplane.protocol.classes import in_class
from kvplane.dataplane.protocol.messages import Submit
from kvplane.dataplane.protocol.submission import Submission
from kvplane.dataplane.router.flight import Flight
from kvplane.dataplane.router.members import Members
from kvplane.dataplane.router.node import Node
from kvplane.dataplane.router.view import Ask
from kvplane.dataplane.scheduler_client.placements import Placed

BATCH = 64  # requests in one snapshot, at most

Place = Callable[[FleetSnapshot, tuple[ServiceClass, ...]], Awaitable[Placed]]


class Party(NamedTuple):
    """Requests that go to one node together: the choices of a response, or one that is resumed."""

    submit: Submit
    flights: list[Flight]
    barred: Set[str] = frozenset()  # the runs of nodes that it may not have

    @staticmethod
    def of(flight: Flight) -> "Party":
        submission = flight.next_attempt
        return Party(Submit([submission], trace_ids=[submission.trace_id]), [flight])


class Choice(NamedTuple):
    """The answer for one request."""

    ask: Ask
    node: Node | None  # None if there is no node for it, or that node has been lost since
    cached_tokens: int
    placed: Placed
    row: int  # its own, in that


class Placer:
    def __init__(self, members: Members, place: Place) -> None:
        self.classes: tuple[ServiceClass, ...] = ()  # as the nodes last reported them
        self._members = members
        self._view = members.view
        self._place = place

    async def place(self, parties: Sequence[Party]) -> list[Choice]:
        asks = [self.ask(party.submit.choices(), barred=party.barred) for party in parties]
        return await self.choose(asks)

    def ask(
        self,
        choices: Sequence[Submission],
        *,
        barred: Set[str],
        source: str | None = None,
        state: State = State.UNPLACED,
    ) -> Ask:
        settled = [in_class(choices[0], self.classes), *choices[1:]]
        return self._view.ask(settled, barred=barred, source=source, state=state)

    async def choose(self, asks: Sequence[Ask]) -> list[Choice]:
        snapshot, runs = self._view.question(asks)
        placed = await self._place(snapshot, self.classes)
        rows = placed.placement.rows
        nodes = [None if row == NO_ROW else self._members.nodes.get(runs[row]) for row in rows.node]
        cached = rows.cached_tokens.tolist()
        return [
            Choice(ask=ask, node=nodes[row], cached_tokens=cached[row], placed=placed, row=row)
            for row, ask in enumerate(asks)
        ]
