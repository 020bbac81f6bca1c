"""Tokens served to each tenant in each class: what the policy needs for fair shares.

Only service under contention counts. A tenant that begins to queue is lifted to the least served
of those that queue already, so that asking for little earns it no credit to starve them with.
"""

import numpy as np

from kvplane.contract.footprint import Column
from kvplane.contract.settings import SHARE_SCALE, PolicySettings
from kvplane.dataplane.engine.requests.request import Request


class Shares:
    """A share has an index, which is its place in each column, while it has live requests."""

    def __init__(self) -> None:
        self._indexes: dict[tuple[int, str], int] = {}  # by class and tenant
        self._free: list[int] = []
        self._settings = PolicySettings()
        self._use(np.zeros((5, 0), np.int64))

    def join(self, request: Request) -> int:
        """Return the index of the request's share. It also stands for the tenant in snapshots."""
        key = request.class_priority, request.submission.tenant
        if key not in self._indexes:
            self._indexes[key] = self._open(*key)
        index = self._indexes[key]
        self._members[index] += 1
        if self._settings.fair_shares and not self._unstarted[index]:
            self._level(request.class_priority)
        self._unstarted[index] += 1
        return index

    def stop_queueing(self, request: Request) -> None:
        """It starts, or leaves without having started."""
        self._unstarted[request.share] -= 1

    def leave(self, request: Request) -> None:
        self._members[request.share] -= 1
        if not self._members[request.share]:
            self._free.append(
                self._indexes.pop((request.class_priority, request.submission.tenant))
            )

    def follow(self, settings: PolicySettings) -> None:
        if settings.tenant_weights != self._settings.tenant_weights:
            for (_, tenant), index in self._indexes.items():
                self.weights[index] = settings.weight_of(tenant)
        self._settings = settings

    def charge(self, indexes: Column, tokens: Column) -> None:
        np.add.at(self.served, indexes, tokens * SHARE_SCALE // self.weights[indexes])

    def _open(self, class_priority: int, tenant: str) -> int:
        if not self._free:
            size = len(self.served)
            self._free = list(range(2 * size, size - 1, -1))
            self._use(np.pad(self._cells, ((0, 0), (0, size + 1))))
        index = self._free.pop()
        self.served[index] = 0
        self.weights[index] = self._settings.weight_of(tenant)
        self._class_priority[index] = class_priority
        return index

    def _level(self, class_priority: int) -> None:
        """Count a class's service from its least served tenant that queues, and lift the others."""
        peers = (self._class_priority == class_priority) & (self._members > 0)
        rivals = self.served[peers & (self._unstarted > 0)]
        floor = rivals.min() if len(rivals) else self.served[peers].max()
        if floor:
            self.served[peers] = np.maximum(self.served[peers] - floor, 0)

    def _use(self, cells: Column) -> None:
        self._cells = cells
        self.served: Column = cells[0]
        self.weights: Column = cells[1]
        self._class_priority: Column = cells[2]
        self._members: Column = cells[3]  # live requests
        self._unstarted: Column = cells[4]  # of those
