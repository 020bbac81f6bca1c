"""Policy `fcfs`: there is one class."""

import numpy as np

from kvplane.contract.footprint import Column
from kvplane.controlplane.policy.base import Policy


class FirstComeFirstServed(Policy):
    def classes(self) -> Column:
        return np.zeros(len(self.snapshot), np.int64)
