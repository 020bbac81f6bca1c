"""Which requests a router asks `place` about although a node has them, and when.

    Their node       Asked about
    --------------   --------------------------------------------------------------
    drains           all, at once and until none is left
    only prefills    those with output, at their first token
    is crowded       a few that wait and a few short streams, a few times a second

A request's *rest* is the time for which it is not asked about again, unless its node drains.
"""

import asyncio
import heapq
import random
import time
from collections.abc import Iterator
from itertools import chain, islice

from kvplane.contract.fleet import Role, State
from kvplane.dataplane.router import attempts
from kvplane.dataplane.router.flight import Flight
from kvplane.dataplane.router.members import Members
from kvplane.dataplane.router.moving import Mover
from kvplane.dataplane.router.node import Node
from kvplane.dataplane.router.placing import BATCH, Choice, Placer
from kvplane.dataplane.router.rounds import (
    OF_A_CROWD,
    REST_AFTER_MOVING_NS,
    REST_AFTER_STAYING_NS,
    ROUND_S,
)
from kvplane.dataplane.router.view import Ask

DRAIN_COPY_NS = 5 * 10**9  # after so long, what is left on a draining node goes without its KV


class Departures:
    def __init__(self, members: Members, placer: Placer, mover: Mover) -> None:
        self._members = members
        self._placer = placer
        self._mover = mover
        self._urgent: dict[Flight, None] = {}
        self._news = asyncio.Event()

    def note_drain(self, node: Node) -> None:
        self._urgent |= dict.fromkeys(node.flights.values())
        self._news.set()

    def note_first_token(self, flight: Flight, node: Node) -> None:
        if node.welcome.role is Role.PREFILL:
            flight.rests_until_ns = 0
            self._urgent[flight] = None
            self._news.set()

    async def run(self) -> None:
        """Until this is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._ask_the_urgent())
            while True:
                await asyncio.sleep(ROUND_S)
                await self.make_a_round()

    async def make_a_round(self) -> None:
        self._mover.switch_the_evicted()
        nodes = self._members.nodes.values()
        leaving = [each for node in nodes if node.draining for each in node.flights.values()]
        for flight in leaving:
            if flight.node and _is_out_of_time(flight.node):
                self._mover.hurry(flight)
        others = filter(self._may_move, chain(self._prefilled(), self._of_crowds()))
        await self._ask_about([*dict.fromkeys(chain(leaving, islice(others, BATCH)))])

    async def _ask_the_urgent(self) -> None:
        while True:
            await self._news.wait()
            self._news.clear()
            await self._ask_about(self._take_the_urgent())

    def _take_the_urgent(self) -> list[Flight]:
        urgent = list(self._urgent)
        self._urgent.clear()
        return urgent

    def _prefilled(self) -> Iterator[Flight]:
        for node in self._members.nodes.values():
            if node.welcome.role is Role.PREFILL:
                yield from (flight for flight in node.flights.values() if flight.output)

    def _of_crowds(self) -> Iterator[Flight]:
        crowded = self._members.view.crowded
        if self._members.open.keys() <= set(crowded):
            return
        for run in random.sample(crowded, len(crowded)):  # a round may not reach them all
            flights = list(filter(self._may_move, self._members.nodes[run].flights.values()))
            yield from islice((each for each in flights if not each.resident), OF_A_CROWD)
            streams = (each for each in flights if each.resident and each.output)
            yield from heapq.nsmallest(OF_A_CROWD, streams, key=lambda each: each.known_tokens)

    def _may_move(self, flight: Flight) -> bool:
        source = flight.node
        if not (source and flight.accepted) or flight.abort or self._mover.is_moving(flight):
            return False
        return source.draining or flight.rests_until_ns <= time.monotonic_ns()

    async def _ask_about(self, flights: list[Flight]) -> None:
        for start in range(0, len(flights), BATCH):
            batch = list(filter(self._may_move, flights[start : start + BATCH]))
            if batch and self._members.open:
                attempts_made = [flight.attempts for flight in batch]
                choices = await self._placer.choose(list(map(self._ask, batch)))
                for flight, before, choice in zip(batch, attempts_made, choices, strict=True):
                    if flight.attempts == before and self._may_move(flight):
                        self._follow(flight, choice)

    def _ask(self, flight: Flight) -> Ask:
        source = flight.node
        assert source is not None
        nodes = self._members.open
        barred = {*attempts.barred(flight, nodes.values())}
        unlike = self._members.unlike(source)
        brings_kv = flight.resident and bool(flight.output)
        if source.draining:
            cannot = flight.copy_failed or _is_out_of_time(source) or nodes.keys() <= unlike
            brings_kv = brings_kv and not cannot
        return self._placer.ask(
            [flight.next_attempt],
            barred=barred | unlike if brings_kv else barred,
            source=source.run,
            state=State.RUNNING if brings_kv else State.WAITING,
        )

    def _follow(self, flight: Flight, choice: Choice) -> None:
        rest_ns = REST_AFTER_STAYING_NS
        if choice.node and self._can_go(flight, choice.node, choice.ask):
            rest_ns = REST_AFTER_MOVING_NS
            self._mover.begin(flight, choice.node, choice)
        flight.rests_until_ns = time.monotonic_ns() + rest_ns

    def _can_go(self, flight: Flight, target: Node, ask: Ask) -> bool:
        """Much may have happened while it was being asked about."""
        source = flight.node
        assert source is not None
        if target is source or self._members.open.get(target.run) is not target:
            return False
        has_been_admitted = ask.state is State.WAITING and flight.resident
        return attempts.may_join(flight, target) and (source.draining or not has_been_admitted)


def _is_out_of_time(source: Node) -> bool:
    return time.monotonic_ns() - source.draining_since_ns >= DRAIN_COPY_NS
