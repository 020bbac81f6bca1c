"""Bounds on the queue, and whom to shed to keep them.

Only requests that have never run count here, and only they are shed: nobody loses a stream
that has begun.
"""

import heapq
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from kvplane.dataplane.engine.requests.request import Request
from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.dataplane.protocol.submission import Rejection, Submission


class Full(NamedTuple):
    bound: Rejection
    why: str


class Unstarted:
    def __init__(self, bounds: QueueBounds) -> None:
        self.tokens = 0
        self._bounds = bounds
        self._oldest_first: dict[Request, None] = {}
        self._queues: dict[tuple[int, str], dict[Request, None]] = {}  # by class and tenant
        self._per_tenant: Counter[str] = Counter()

    def add(self, request: Request) -> None:
        submission = request.submission
        self._oldest_first[request] = None
        self._queues.setdefault((request.class_priority, submission.tenant), {})[request] = None
        self._per_tenant[submission.tenant] += 1
        self.tokens += request.prompt_tokens

    def remove(self, request: Request) -> None:
        tenant = request.submission.tenant
        key = request.class_priority, tenant
        del self._oldest_first[request], self._queues[key][request]
        if not self._queues[key]:
            del self._queues[key]
        self._per_tenant[tenant] -= 1
        if not self._per_tenant[tenant]:
            del self._per_tenant[tenant]
        self.tokens -= request.prompt_tokens

    def has(self, class_priority: int, tenant: str) -> bool:
        return (class_priority, tenant) in self._queues

    def overdue(self, now_ns: int) -> list[Request]:
        overdue = []
        timeout = self._bounds.queue_timeout_ns
        if timeout is not None:
            for request in self._oldest_first:
                if now_ns - request.submission.arrived_ns < timeout:
                    break
                overdue.append(request)
        return overdue

    def make_room(
        self, arrival: Submission, class_priority: int, aged_by: int
    ) -> list[Request] | Full:
        """Whom to shed so that an arrival fits, or why it is the one to go.

        Requests that arrived by `aged_by` have aged, and do not give way to a better class.
        """
        bounds = self._bounds
        per_tenant = self._bounds.max_num_queued_reqs_per_tenant
        shed: dict[Request, None] = {}
        orders: dict[Rejection, Iterator[Request]] = {}
        requests = len(self._oldest_first) + 1
        tokens = self.tokens + arrival.prompt_tokens
        own = self._per_tenant[arrival.tenant] + 1
        while True:
            only_own = own > (per_tenant or own)
            if only_own:
                met = Rejection.QUEUED_PER_TENANT
                full = f"This tenant's queue is full at {per_tenant} requests"
            elif requests > (bounds.max_num_queued_reqs or requests):
                met = Rejection.QUEUED_REQUESTS
                full = f"The queue is full at {bounds.max_num_queued_reqs} requests"
            # A prompt over the bound may still queue alone, or it could never run.
            elif requests > 1 and tokens > (bounds.max_num_queued_tokens or tokens):
                met = Rejection.QUEUED_TOKENS
                full = f"The queue is full at {bounds.max_num_queued_tokens} tokens"
            else:
                return list(shed)
            if met not in orders:  # each bound has its own order
                by_tokens = met is Rejection.QUEUED_TOKENS
                orders[met] = self._worse_than(
                    arrival, class_priority, aged_by, only_own, by_tokens
                )
            request = next((r for r in orders[met] if r not in shed), None)
            if request is None:
                return Full(met, f"{full}. Try again later.")
            shed[request] = None
            requests -= 1
            tokens -= request.prompt_tokens
            own -= request.submission.tenant == arrival.tenant

    def _worse_than(
        self,
        arrival: Submission,
        class_priority: int,
        aged_by: int,
        only_own: bool,
        by_tokens: bool,
    ) -> Iterator[Request]:
        """The worst class first; within a class, the newest of the longest queue."""

        def length(queue: Collection[Request]) -> int:
            return sum(request.prompt_tokens for request in queue) if by_tokens else len(queue)

        def newest_first(queue: dict[Request, None]) -> Iterator[tuple[int, int, int, Request]]:
            remaining = length(queue)
            for request in reversed(queue):
                if (
                    request.class_priority == class_priority
                    or request.submission.arrived_ns > aged_by
                ):
                    yield request.class_priority, remaining, request.number, request
                remaining -= length([request])

        own_queue = self._queues.get((class_priority, arrival.tenant), ())
        own = class_priority, length(own_queue) + (arrival.prompt_tokens if by_tokens else 1)
        queues = [q for (_, t), q in self._queues.items() if t == arrival.tenant or not only_own]
        for *badness, _, request in heapq.merge(*map(newest_first, queues), reverse=True):
            if tuple(badness) <= own:
                return
            yield request
