"""The waiting requests: a queue for each (priority, tenant), in order of submission.

A snapshot has only the oldest of each queue: its window. Victims queue apart, and so do requests
that a plan has marked late. Under overload either kind would fill the window, and hide the
requests whose deadlines come next.
"""

from bisect import bisect_left
from operator import attrgetter
from typing import NamedTuple

from kvplane.dataplane.engine.requests.request import Phase, Request

by_number = attrgetter("number")


class _Key(NamedTuple):
    priority: int
    share: int
    preempted: bool
    late: bool


class Queues:
    def __init__(self, window: int) -> None:
        self.by_priority: dict[int, int] = {}  # how many wait
        self._window = window
        self._queues: dict[_Key, list[Request]] = {}
        self._long: dict[_Key, list[Request]] = {}  # those with requests beyond the window
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def add(self, request: Request) -> Request | None:
        """Queue a request by its number. Return the one that this puts beyond the window."""
        key = _key(request)
        queue = self._queues.setdefault(key, [])
        place = bisect_left(queue, request.number, key=by_number)
        queue.insert(place, request)
        self._count(key.priority, 1)
        if len(queue) <= self._window:
            return None
        self._long[key] = queue
        return queue[max(place, self._window)]

    def remove(self, request: Request) -> Request | None:
        """Return the last request of a window that is still full. It may have just come in."""
        key = _key(request)
        queue = self._queues[key]
        removed = queue.pop(bisect_left(queue, request.number, key=by_number))
        assert removed is request
        self._count(key.priority, -1)
        if len(queue) == self._window:
            del self._long[key]
        if not queue:
            del self._queues[key]
        return queue[self._window - 1] if len(queue) >= self._window else None

    def backlog(self) -> list[tuple[int, int, int, int]]:
        """Rows of a snapshot's `Backlog`."""
        return [
            (key.priority, key.share, len(queue) - self._window, queue[self._window].number)
            for key, queue in self._long.items()
        ]

    def _count(self, priority: int, change: int) -> None:
        self._length += change
        count = self.by_priority.pop(priority, 0) + change
        if count:
            self.by_priority[priority] = count


def _key(request: Request) -> _Key:
    return _Key(
        priority=request.submission.priority,
        share=request.share,
        preempted=request.phase is Phase.PREEMPTED,
        late=request.late,
    )
