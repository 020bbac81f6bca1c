"""Waking the readers of streams a few at a time, so that no class waits for another's.

A step has a token for each of hundreds of streams. If they all woke at once, that turn of the event
loop would take tens of milliseconds. gRPC accepts only one call in a turn, so its calls would pile
up unread, where nothing ranks them.
"""

import asyncio
from collections import deque

IN_A_TURN = 6  # of each class


class Wakeups:
    def __init__(self) -> None:
        self._by_class: dict[str, deque[asyncio.Future[None]]] = {}

    def add(self, service_class: str, waiter: asyncio.Future[None]) -> None:
        if waiters := self._by_class.get(service_class):
            waiters.append(waiter)
        else:
            self._by_class[service_class] = deque([waiter])
            waiter.get_loop().call_soon(self._wake_some, service_class)

    def _wake_some(self, service_class: str) -> None:
        waiters = self._by_class[service_class]
        for _ in range(min(IN_A_TURN, len(waiters))):
            waiter = waiters.popleft()
            if not waiter.done():  # else its client has left
                waiter.set_result(None)
        if waiters:
            waiter.get_loop().call_soon(self._wake_some, service_class)
