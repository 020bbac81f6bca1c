"""Bounds on the queue, and whom to shed to keep them.

Only requests whose response has not begun count here, and only they are shed: nobody loses a
stream. The choices of one response come, and go, together.

The queues are kept in the order in which they give way, so an arrival costs about the same
whether 100 requests wait or 10,000.
"""

import heapq
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvplane.dataplane.engine.requests.ordered import Ordered
from kvplane.dataplane.engine.requests.request import Request
from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.dataplane.protocol.submission import Rejection, Submission


class Full(NamedTuple):
    bound: Rejection
    why: str


class _Badness(NamedTuple):
    """Of a queue's newest request. The highest gives way first."""

    class_priority: int
    length: int  # of the queue, in requests or in tokens
    number: int


@dataclass(eq=False, slots=True)
class _Queue:
    """The requests of one tenant in one class."""

    class_priority: int
    requests: dict[Request, None] = field(default_factory=dict)
    tokens: int = 0

    @property
    def newest(self) -> Request:
        return next(reversed(self.requests))

    def badness(self, by_tokens: bool) -> _Badness:
        length = self.tokens if by_tokens else len(self.requests)
        return _Badness(self.class_priority, length, self.newest.number)


class _Order:
    """Queues by badness. Take a queue out before it changes, and put it back afterwards."""

    def __init__(self, by_tokens: bool) -> None:
        self._by_tokens = by_tokens
        self._entries: list[tuple[_Badness, _Queue]] = []

    def add(self, queue: _Queue) -> None:
        insort(self._entries, (queue.badness(self._by_tokens), queue))

    def remove(self, queue: _Queue) -> None:
        del self._entries[bisect_left(self._entries, (queue.badness(self._by_tokens),))]

    def worst_first(self, up_to_class: float) -> Iterator[tuple[_Badness, _Queue]]:
        end = bisect_left(self._entries, up_to_class + 1, key=lambda entry: entry[0].class_priority)
        return (self._entries[at] for at in reversed(range(end)))


class Unstarted:
    def __init__(self, bounds: QueueBounds) -> None:
        self.tokens = 0
        self._bounds = bounds
        self._by_arrival = Ordered[Request]()
        self._young = Ordered[Request]()  # those that have not aged
        self._queues: dict[str, dict[int, _Queue]] = {}  # by tenant and class
        self._per_tenant: Counter[str] = Counter()
        # By whether a queue's newest request is young, and by whether its length is in tokens.
        self._orders = [[_Order(by_tokens=False), _Order(by_tokens=True)] for _ in range(2)]

    def add(self, request: Request) -> None:
        submission = request.submission
        queues = self._queues.setdefault(submission.tenant, {})
        queue = queues.setdefault(request.class_priority, _Queue(request.class_priority))
        self._take_out(queue)
        queue.requests[request] = None
        self._count(request, queue, 1)
        self._by_arrival.add(request, submission.arrived_ns)
        self._young.add(request, submission.arrived_ns)
        self._put_back(queue)

    def discard(self, request: Request) -> None:
        if request not in self._by_arrival:
            return
        tenant = request.submission.tenant
        queue = self._queue_of(request)
        self._take_out(queue)
        del queue.requests[request]
        self._count(request, queue, -1)
        self._by_arrival.discard(request)
        self._young.discard(request)
        self._put_back(queue)
        if not queue.requests:
            del self._queues[tenant][request.class_priority]
        if not self._per_tenant[tenant]:
            del self._queues[tenant], self._per_tenant[tenant]

    def overdue(self, now_ns: int) -> list[Request]:
        timeout_ns = self._bounds.queue_timeout_ns
        if timeout_ns is None:
            return []
        return list(_whole_responses(self._by_arrival.up_to(now_ns - timeout_ns)))

    def age(self, arrived_by_ns: int) -> None:
        """These no longer give way to a better class."""
        for request in self._young.up_to(arrived_by_ns):
            queue = self._queue_of(request)
            self._take_out(queue)
            self._young.discard(request)
            self._put_back(queue)

    def make_room(self, choices: Sequence[Submission], class_priority: int) -> list[Request] | Full:
        """Whom to shed so that a response's choices fit, or why they are the ones to go."""
        bounds = self._bounds
        tenant = choices[0].tenant
        per_tenant = bounds.max_num_queued_reqs_per_tenant
        shed: dict[Request, None] = {}
        orders: dict[Rejection, Iterator[Request]] = {}
        requests = len(self._by_arrival) + len(choices)
        tokens = self.tokens + sum(choice.prompt_tokens for choice in choices)
        own = self._per_tenant[tenant] + len(choices)
        while True:
            if own > (per_tenant or own):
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
                orders[met] = self._worse_than(choices, class_priority, met)
            victim = next((r for r in orders[met] if r not in shed), None)
            if victim is None:
                return Full(met, f"{full}. Try again later.")
            for request in _whole_responses([victim]):
                shed[request] = None
                requests -= 1
                tokens -= request.prompt_tokens
                own -= request.submission.tenant == tenant

    def _worse_than(
        self, choices: Sequence[Submission], class_priority: int, bound: Rejection
    ) -> Iterator[Request]:
        """The worst class first; within a class, the newest of the longest queue."""
        by_tokens = bound is Rejection.QUEUED_TOKENS
        own_queues = self._queues.get(choices[0].tenant, {})
        own_length = sum(choice.prompt_tokens if by_tokens else 1 for choice in choices)
        if own_queue := own_queues.get(class_priority):
            own_length += own_queue.badness(by_tokens).length
        queues: Iterable[tuple[_Badness, _Queue]]
        if bound is Rejection.QUEUED_PER_TENANT:
            queues = sorted(((q.badness(by_tokens), q) for q in own_queues.values()), reverse=True)
        else:
            aged, young = (orders[by_tokens] for orders in self._orders)
            queues = heapq.merge(
                young.worst_first(float("inf")), aged.worst_first(class_priority), reverse=True
            )
        for badness, request in _newest_first(queues, by_tokens):
            if (badness.class_priority, badness.length) <= (class_priority, own_length):
                return
            if request in self._young or badness.class_priority == class_priority:
                yield request

    def _queue_of(self, request: Request) -> _Queue:
        return self._queues[request.submission.tenant][request.class_priority]

    def _count(self, request: Request, queue: _Queue, change: int) -> None:
        self._per_tenant[request.submission.tenant] += change
        self.tokens += change * request.prompt_tokens
        queue.tokens += change * request.prompt_tokens

    def _take_out(self, queue: _Queue) -> None:
        for order in self._orders_of(queue):
            order.remove(queue)

    def _put_back(self, queue: _Queue) -> None:
        for order in self._orders_of(queue):
            order.add(queue)

    def _orders_of(self, queue: _Queue) -> list[_Order]:
        return self._orders[queue.newest in self._young] if queue.requests else []


def _whole_responses(requests: Iterable[Request]) -> dict[Request, None]:
    """With their other choices that still wait."""
    return {choice: None for one in requests for choice in one.choices or [one] if choice.waits}


def _newest_first(
    queues: Iterable[tuple[_Badness, _Queue]], by_tokens: bool
) -> Iterator[tuple[_Badness, Request]]:
    """The requests of queues that come worst first. It looks at no more queues than it must."""
    opened: list[tuple[_Badness, Request, Iterator[Request]]] = []  # the worst is last

    def advance(badness: _Badness, rest: Iterator[Request]) -> None:
        if request := next(rest, None):
            insort(opened, (badness._replace(number=request.number), request, rest))

    def take() -> tuple[_Badness, Request]:
        badness, request, rest = opened.pop()
        shorter = badness.length - (request.prompt_tokens if by_tokens else 1)
        advance(badness._replace(length=shorter), rest)
        return badness, request

    for badness, queue in queues:
        advance(badness, reversed(queue.requests))
        while opened and opened[-1][0] >= badness:
            yield take()
    while opened:
        yield take()
