"""Tokens served to each tenant in each class: what the policy needs for fair shares.

Only service under contention counts. A tenant that begins to queue is lifted to the least served
of those that queue already, so that asking for little earns it no credit to starve them with.
"""

from collections import Counter
from collections.abc import Callable

import numpy as np

from kvplane.contract.footprint import Column
from kvplane.contract.settings import SHARE_SCALE, PolicySettings
from kvplane.dataplane.engine.requests.request import Request


class Shares:
    def __init__(self) -> None:
        self.served = np.zeros(0, np.int64)
        self.weights = np.zeros(0, np.int64)
        self._indexes: dict[int, dict[str, int]] = {}  # by class and tenant
        self._members: Counter[int] = Counter()
        self._free: list[int] = []
        self._settings = PolicySettings()

    def join(self, request: Request, queues: Callable[[int, str], bool]) -> int:
        """Return the index of the request's share. It also stands for the tenant in snapshots.

        `queues` says whether a tenant has other requests waiting in a class.
        """
        peers = self._indexes.setdefault(request.class_priority, {})
        tenant = request.submission.tenant
        if tenant not in peers:
            if not self._free:
                size = len(self.served)
                self._free = list(range(2 * size, size - 1, -1))
                self.served = np.pad(self.served, (0, size + 1))
                self.weights = np.pad(self.weights, (0, size + 1))
            index = peers[tenant] = self._free.pop()
            self.served[index] = 0
            self.weights[index] = self._settings.weight_of(tenant)
        if self._settings.fair_shares and not queues(request.class_priority, tenant):
            everyone = list(peers.values())
            rivals = [
                index for other, index in peers.items() if queues(request.class_priority, other)
            ]
            floor = self.served[rivals].min() if rivals else self.served[everyone].max()
            self.served[everyone] = np.maximum(self.served[everyone] - floor, 0)
        index = peers[tenant]
        self._members[index] += 1
        return index

    def leave(self, request: Request) -> None:
        peers = self._indexes[request.class_priority]
        tenant = request.submission.tenant
        index = peers[tenant]
        self._members[index] -= 1
        if not self._members[index]:
            self._free.append(peers.pop(tenant))
            if not peers:
                del self._indexes[request.class_priority]

    def follow(self, settings: PolicySettings) -> None:
        if settings is not self._settings:
            self._settings = settings
            for peers in self._indexes.values():
                for tenant, index in peers.items():
                    self.weights[index] = settings.weight_of(tenant)

    def charge(self, indexes: Column, tokens: Column) -> None:
        np.add.at(self.served, indexes, tokens * SHARE_SCALE // self.weights[indexes])
