"""A router's side of moves. The source keeps a request until the very moment of the switch.

    1. The router tells the target to fetch the request's KV. The source goes on decoding.
    2. The target says that it has the KV of the first P tokens.
    3. At the source's next token, the router takes the request from the source and gives it to the
       target with its output. The target computes the few tokens after P.

Step 3 is a resume that finds its KV there, so a request's tokens never depend on a move. If step 1
fails the request stays. One that is to go without its KV takes step 3 alone.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count

from kvplane.contract.fleet import State
from kvplane.dataplane.protocol.router_link import EndMove, Fetch, Fetched, ticket_for
from kvplane.dataplane.router.flight import Flight
from kvplane.dataplane.router.node import Node
from kvplane.dataplane.router.placing import Choice
from kvplane.dataplane.router.view import FleetView

log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True, kw_only=True)
class Move:
    number: int
    flight: Flight
    source: Node
    target: Node
    choice: Choice
    kv_tokens: int = 0  # that the target has
    switched: bool = False


class Mover:
    def __init__(self, view: FleetView, hand_over: Callable[[Move], None]) -> None:
        """`hand_over` takes a request from its source, and gives it to its target."""
        self._view = view
        self._hand_over = hand_over
        self._numbers = count(1)
        # By request id. A move lasts until its request has a token from the target.
        self._moves: dict[str, Move] = {}
        self._fetching: dict[int, Move] = {}  # by number

    def is_moving(self, flight: Flight) -> bool:
        return flight.id in self._moves

    def begin(self, flight: Flight, target: Node, choice: Choice) -> None:
        source = flight.node
        assert source is not None
        number = next(self._numbers)
        move = Move(number=number, flight=flight, source=source, target=target, choice=choice)
        if choice.ask.state is not State.RUNNING:
            self._hand_over(move)
            return
        self._moves[flight.id] = self._fetching[number] = move
        self._view.note_sent(target.run, choice.ask, choice.cached_tokens)
        fetch = Fetch(
            move=number,
            id=flight.id,
            ticket=ticket_for(source.welcome.secret, flight.id),
            address=source.address,
            host=source.host,
        )
        target.outbox.send(fetch)

    def hear(self, node: Node, news: Fetched) -> None:
        move = self._fetching.get(news.move)
        if move is None or move.target is not node:
            return
        names = move.flight.id, move.source.name, node.name
        if news.fault:
            log.info("Cannot move the KV of %s from %s to %s: %s", *names, news.fault)
            move.flight.copy_failed = True
            self.end(move.flight)
            return
        log.debug("Copied the KV of %s from %s to %s: %d bytes", *names, news.kv_bytes)
        del self._fetching[move.number]
        move.kv_tokens = news.tokens

    def note_tokens(self, yielded: Iterable[str]) -> None:
        """Just after a token, the target has the most time before the next is due."""
        if not self._moves:
            return
        for move in dict.fromkeys(filter(None, map(self._moves.get, yielded))):
            if move.switched:
                self.end(move.flight)
            else:
                self._try_to_switch(move)

    def switch_the_evicted(self) -> None:
        """No token would come to prompt it."""
        for move in list(self._moves.values()):
            if not (move.switched or move.flight.resident):
                self._try_to_switch(move)

    def hurry(self, flight: Flight) -> None:
        """Its source has no more time, so a copy that has not finished is given up."""
        move = self._moves.get(flight.id)
        if move and not move.switched:
            self._try_to_switch(move)
            if not move.switched:
                self.end(flight)

    def lose(self, node: Node) -> None:
        for move in list(self._moves.values()):
            if move.target is node:
                self.end(move.flight)

    def end(self, flight: Flight) -> None:
        """The target gives up whatever KV the request has not come for."""
        if move := self._moves.pop(flight.id, None):
            self._fetching.pop(move.number, None)
            self._view.note_gone(flight.id)
            move.target.outbox.send(EndMove(move.number))

    def _try_to_switch(self, move: Move) -> None:
        flight = move.flight
        if flight.abort or not move.target.takes_requests:
            self.end(flight)
        # The target may have heard of tokens that are still on their way here.
        elif 0 < move.kv_tokens < flight.known_tokens:
            del self._moves[flight.id]  # or leaving its source would end the move
            self._hand_over(move)
            self._moves[flight.id] = move
            move.switched = True
