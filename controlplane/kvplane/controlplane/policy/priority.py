"""Policy `priority`: a request's class is its priority."""

from kvplane.contract.footprint import Column
from kvplane.controlplane.policy.base import Policy


class Priority(Policy):
    def classes(self) -> Column:
        return self.snapshot.requests.priority
