"""Bounds on the queue, and whom to shed to keep them.

Only requests that have never run count here, and only those whose response has not begun are shed:
nobody loses a stream. The choices of one response come, and go, together.

The queues are kept in the order in which they give way, so an arrival costs about the same
whether 100 requests wait or 10,000.
"""

import heapq
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from kvplane.dataplane.engine.requests.ordered import Ordered
from kvplane.dataplane.engine.requests.request import Request
from kvplane.dataplane.protocol.limits import MOST_QUEUED_IMAGE_BYTES, QueueBounds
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


class _Begun:
    """Choices that wait while others of their response run.

    They cannot be shed. So that they keep no better class out, they fill the queue only for
    their own class and worse ones.
    """

    def __init__(self) -> None:
        self._classes: dict[Request, int] = {}
        self._requests = Counter[int]()  # these two by class
        self._tokens = Counter[int]()
        self._per_tenant: dict[str, Counter[int]] = {}

    @property
    def tokens(self) -> int:
        return self._tokens.total()

    def add(self, request: Request, service_class: int) -> None:
        self._classes[request] = service_class
        self._count(request, service_class, 1)

    def discard(self, request: Request) -> None:
        if request in self._classes:
            self._count(request, self._classes.pop(request), -1)

    def load(self, service_class: int, tenant: str) -> list[int]:
        """As an arrival sees it: requests, tokens, and requests of its tenant."""
        tallies = self._requests, self._tokens, self._per_tenant.get(tenant, Counter())
        return [sum(n for own, n in each.items() if own <= service_class) for each in tallies]

    def _count(self, request: Request, service_class: int, change: int) -> None:
        tenant = request.submission.tenant
        self._requests[service_class] += change
        self._tokens[service_class] += change * request.prompt_tokens
        self._per_tenant.setdefault(tenant, Counter())[service_class] += change
        if not self._per_tenant[tenant].total():
            del self._per_tenant[tenant]


class Unstarted:
    def __init__(self, bounds: QueueBounds) -> None:
        self._bounds = bounds
        self._begun = _Begun()  # the other fields are of those that can be shed
        self._tokens = 0
        self._image_bytes = 0
        self._by_arrival = Ordered[Request]()
        self._young = Ordered[Request]()  # those that have not aged
        self._queues: dict[str, dict[int, _Queue]] = {}  # by tenant and class
        self._per_tenant: Counter[str] = Counter()
        # A queue is young if its newest request is. Each kind has an order for each measure.
        self._young_queues = {by_tokens: _Order(by_tokens) for by_tokens in (False, True)}
        self._aged_queues = {by_tokens: _Order(by_tokens) for by_tokens in (False, True)}

    @property
    def tokens(self) -> int:
        return self._tokens + self._begun.tokens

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

    def keep(self, request: Request, service_class: int) -> None:
        """Its response has begun, so it can no longer be shed."""
        if request in self._by_arrival:
            self.discard(request)
            self._begun.add(request, service_class)

    def discard(self, request: Request) -> None:
        self._begun.discard(request)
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

    def make_room(
        self, choices: Sequence[Submission], class_priority: int, service_class: int
    ) -> list[Request] | Full:
        """Whom to shed so that a response's choices fit, or why they are the ones to go."""
        bounds = self._bounds
        tenant = choices[0].tenant
        per_tenant = bounds.max_num_queued_reqs_per_tenant
        shed: dict[Request, None] = {}
        orders: dict[Rejection, Iterator[Request]] = {}
        requests, tokens, own = self._begun.load(service_class, tenant)
        requests += len(self._by_arrival) + len(choices)
        tokens += self._tokens + sum(choice.prompt_tokens for choice in choices)
        own += self._per_tenant[tenant] + len(choices)
        own_bytes = sum(choice.image_bytes for choice in _without_twins(choices))
        other_bytes = self._image_bytes
        while True:
            if own > (per_tenant or inf):
                met = Rejection.QUEUED_PER_TENANT
                full = f"This tenant's queue is full at {per_tenant} requests"
            elif requests > (bounds.max_num_queued_reqs or inf):
                met = Rejection.QUEUED_REQUESTS
                full = f"The queue is full at {bounds.max_num_queued_reqs} requests"
            # A prompt over the bound may still queue alone, or it could never run.
            elif requests > 1 and tokens > (bounds.max_num_queued_tokens or inf):
                met = Rejection.QUEUED_TOKENS
                full = f"The queue is full at {bounds.max_num_queued_tokens} tokens"
            elif own_bytes and other_bytes and own_bytes + other_bytes > MOST_QUEUED_IMAGE_BYTES:
                met = Rejection.QUEUED_IMAGES
                full = f"The queue is full at {MOST_QUEUED_IMAGE_BYTES >> 20} MiB of images"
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
                other_bytes -= request.image_bytes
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
            young = self._young_queues[by_tokens].worst_first(up_to_class=inf)
            aged = self._aged_queues[by_tokens].worst_first(up_to_class=class_priority)
            queues = heapq.merge(young, aged, reverse=True)
        for badness, request in _newest_first(queues, by_tokens):
            if (badness.class_priority, badness.length) <= (class_priority, own_length):
                return
            if bound is Rejection.QUEUED_IMAGES and not request.image_bytes:
                continue
            if request in self._young or badness.class_priority == class_priority:
                yield request

    def _queue_of(self, request: Request) -> _Queue:
        return self._queues[request.submission.tenant][request.class_priority]

    def _count(self, request: Request, queue: _Queue, change: int) -> None:
        self._per_tenant[request.submission.tenant] += change
        self._tokens += change * request.prompt_tokens
        self._image_bytes += change * request.image_bytes
        queue.tokens += change * request.prompt_tokens

    def _take_out(self, queue: _Queue) -> None:
        for order in self._orders_of(queue):
            order.remove(queue)

    def _put_back(self, queue: _Queue) -> None:
        for order in self._orders_of(queue):
            order.add(queue)

    def _orders_of(self, queue: _Queue) -> Iterable[_Order]:
        if not queue.requests:
            return ()
        return (self._young_queues if queue.newest in self._young else self._aged_queues).values()


def _without_twins(choices: Sequence[Submission]) -> list[Submission]:
    """The first of the choices of each prompt."""
    return [c for at, c in enumerate(choices) if not (at and c.has_prompt_of(choices[at - 1]))]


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
