"""The waiting requests: a queue for each (priority, tenant), in order of submission.

Only the oldest of each queue are visible on the board. Victims queue apart, and so do requests
that a plan has marked late. Under overload either kind would fill the window, and hide the
requests whose deadlines come next.
"""

from bisect import bisect_left
from operator import attrgetter

from kvplane.dataplane.engine.requests.request import Request
from kvplane.dataplane.engine.requests.table import RequestTable

by_number = attrgetter("number")

_Key = tuple[int, int, bool, bool]


class Queues:
    def __init__(self, board: RequestTable, window: int) -> None:
        self._board, self._window = board, window
        self._queues: dict[_Key, list[Request]] = {}
        self._long: dict[_Key, list[Request]] = {}
        self._length = 0
        self.by_priority: dict[int, int] = {}  # how many wait
        self._hidden: list[Request] = []

    def __len__(self) -> int:
        return self._length

    def add(self, request: Request) -> None:
        """Queue an arrival, or a victim in the place that it had."""
        queue = self._queues.setdefault(key := self._key(request), [])
        queue.insert(place := bisect_left(queue, request.number, key=by_number), request)
        self._count(request, 1)
        self._board.visible[request.slot] = True
        if len(queue) > self._window:
            self._long[key] = queue
            hidden = queue[max(place, self._window)]
            self._board.visible[hidden.slot] = False
            self._hidden.append(hidden)

    def remove(self, request: Request) -> None:
        queue = self._queues[key := self._key(request)]
        removed = queue.pop(bisect_left(queue, request.number, key=by_number))
        assert removed is request
        self._count(request, -1)
        if len(queue) >= self._window:
            self._board.visible[queue[self._window - 1].slot] = True
        if len(queue) == self._window:
            del self._long[key]
        if not queue:
            del self._queues[key]

    def backlog(self) -> list[tuple[int, int, int, int]]:
        """A snapshot's row for each queue that is longer than the window."""
        return [
            (priority, tenant, len(queue) - self._window, queue[self._window].number)
            for (priority, tenant, *_), queue in self._long.items()
        ]

    def take_newly_hidden(self) -> list[Request]:
        hidden, self._hidden = self._hidden, []
        return [r for r in hidden if r.outcome is None and not self._board.visible[r.slot]]

    def _count(self, request: Request, change: int) -> None:
        self._length += change
        if count := self.by_priority.pop(priority := request.submission.priority, 0) + change:
            self.by_priority[priority] = count

    def _key(self, request: Request) -> _Key:
        tenant = int(self._board.cells.tenant[request.slot])
        return request.submission.priority, tenant, request.preemptions > 0, request.late
