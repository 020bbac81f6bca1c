"""The waiting requests: a queue for each (priority, tenant), in order of submission."""

from bisect import bisect_left, insort
from operator import attrgetter

from kvplane.dataplane.engine.request import Request

by_number = attrgetter("number")


class Queues:
    def __init__(self) -> None:
        self._queues: dict[tuple[int, int], list[Request]] = {}
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def add(self, request: Request) -> None:
        """Queue an arrival, or a victim in the place that it had."""
        insort(self._queues.setdefault(_key(request), []), request, key=by_number)
        self._length += 1

    def remove(self, request: Request) -> None:
        queue = self._queues[_key(request)]
        removed = queue.pop(bisect_left(queue, request.number, key=by_number))
        assert removed is request
        if not queue:
            del self._queues[_key(request)]
        self._length -= 1

    def window(self, size: int) -> tuple[list[Request], list[tuple[int, int, int, int]]]:
        """The oldest `size` of each queue, and a backlog row for each queue that has more."""
        visible, backlog = [], []
        for (priority, tenant), queue in self._queues.items():
            visible += queue[:size]
            if len(queue) > size:
                backlog.append((priority, tenant, len(queue) - size, queue[size].number))
        return visible, backlog


def _key(request: Request) -> tuple[int, int]:
    return request.submission.priority, request.tenant_number
