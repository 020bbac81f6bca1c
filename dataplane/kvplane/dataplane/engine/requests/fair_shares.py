"""Tokens served to each tenant in each class: what the policy needs for fair shares.

These are the counters of the Virtual Token Counter (Sheng et al., OSDI 2024). A tenant that begins
to queue is lifted to its class's *level*, so that idling earns it no credit. It is never lowered,
so that leaving and coming back clears no debt.

The paper's level is the least counter among the tenants that queue. An endless supply of new
tenants would hold that still, and starve the others. So ours also rises as the counters would if
all tenants were served evenly, but never above the highest that queues.
"""

from dataclasses import dataclass, field

import numpy as np

from kvplane.contract.footprint import Column
from kvplane.contract.settings import SHARE_SCALE, PolicySettings
from kvplane.dataplane.engine.requests.ordered import Ordered
from kvplane.dataplane.engine.requests.request import Request


@dataclass(slots=True)
class _Class:
    """It is forgotten when it has no live request, since nobody contends then."""

    indexes: dict[str, int] = field(default_factory=dict)  # by tenant
    total_weight: int = 0  # of those
    level: int = 0
    # Tenants with no live request, by their counters, until the level reaches those.
    idle: Ordered[str] = field(default_factory=Ordered)


class Shares:
    """A share has an index, which is its place in each column, while it has live requests."""

    def __init__(self) -> None:
        self._classes: dict[int, _Class] = {}
        self._free: list[int] = []
        self._settings = PolicySettings()
        self._use(np.zeros((7, 0), np.int64))

    def join(self, request: Request) -> int:
        """Return the index of the request's share. It also stands for the tenant in snapshots."""
        peers = self._classes.setdefault(request.class_priority, _Class())
        tenant = request.submission.tenant
        if tenant not in peers.indexes:
            self._open(request.class_priority, tenant)
        index = peers.indexes[tenant]
        self._members[index] += 1
        if self._settings.fair_shares and not self._unstarted[index]:
            self.served[index] = max(self.served[index], self._level(request.class_priority))
        self._unstarted[index] += 1
        return index

    def index_of(self, class_priority: int, tenant: str) -> int | None:
        peers = self._classes.get(class_priority)
        return peers.indexes.get(tenant) if peers else None

    def stop_queueing(self, request: Request) -> None:
        """It starts, or leaves without having started."""
        self._unstarted[request.share] -= 1

    def leave(self, request: Request) -> None:
        self._members[request.share] -= 1
        if not self._members[request.share]:
            self._close(request.class_priority, request.submission.tenant)

    def follow(self, settings: PolicySettings) -> None:
        reweigh = settings.tenant_weights != self._settings.tenant_weights
        self._settings = settings
        for peers in self._classes.values() if reweigh else ():
            weights = list(map(settings.weight_of, peers.indexes))
            self.weights[list(peers.indexes.values())] = weights
            peers.total_weight = sum(weights)

    def charge(self, indexes: Column, tokens: Column) -> None:
        np.add.at(self.served, indexes, tokens * SHARE_SCALE // self.weights[indexes])
        priorities = self._class_priority[indexes]
        for priority in set(priorities.tolist()):
            peers = self._classes[priority]
            peers.level += (
                int(tokens @ (priorities == priority)) * SHARE_SCALE // peers.total_weight
            )

    def _level(self, class_priority: int) -> int:
        """If nobody queues, all that was served so far counts as even."""
        peers = self._classes[class_priority]
        live = (self._class_priority == class_priority) & (self._members > 0)
        rivals = self.served[live & (self._unstarted > 0)]
        if len(rivals):
            peers.level = min(max(peers.level, int(rivals.min())), int(rivals.max()))
        else:
            peers.level = max(int(self.served[live].max()), peers.idle.highest_key or 0)
        for tenant in peers.idle.up_to(peers.level):
            peers.idle.discard(tenant)
        return peers.level

    def _open(self, class_priority: int, tenant: str) -> None:
        if not self._free:
            size = len(self.served)
            self._free = list(range(2 * size, size - 1, -1))
            self._use(np.pad(self._cells, ((0, 0), (0, size + 1))))
        peers = self._classes[class_priority]
        index = peers.indexes[tenant] = self._free.pop()
        peers.total_weight += self._settings.weight_of(tenant)
        self.served[index] = peers.idle.discard(tenant) or 0
        self.weights[index] = self._settings.weight_of(tenant)
        self._class_priority[index] = class_priority
        self.draft_successes[index] = 0
        self.draft_trials[index] = 0

    def _close(self, class_priority: int, tenant: str) -> None:
        peers = self._classes[class_priority]
        index = peers.indexes.pop(tenant)
        peers.total_weight -= int(self.weights[index])
        self._free.append(index)
        if not peers.indexes:
            del self._classes[class_priority]
        elif self.served[index] > peers.level:
            peers.idle.add(tenant, int(self.served[index]))

    def _use(self, cells: Column) -> None:
        self._cells = cells
        self.served: Column = cells[0]
        self.weights: Column = cells[1]
        self._class_priority: Column = cells[2]
        self._members: Column = cells[3]  # live requests
        self._unstarted: Column = cells[4]  # of those
        # acceptance.py keeps these, in thousandths.
        self.draft_successes: Column = cells[5]
        self.draft_trials: Column = cells[6]
