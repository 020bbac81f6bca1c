"""Bridges: leased steps that run while a plan is on its way, if it takes longer than a step.

Their blocks are taken before the snapshot is made, so the plan fits the state in which they end.
"""

from collections import deque
from dataclasses import dataclass

from kvplane.contract.cost import Work
from kvplane.dataplane.engine.grants import Yielding
from kvplane.dataplane.engine.requests.request import Request
from kvplane.dataplane.runner.interface import Batch

_PLANS_REMEMBERED = 64
_OUTLIERS = 2
_LONGEST_BRIDGE = 8


@dataclass(slots=True)
class Reserved:
    """A step of decodes that lacks only its tokens. Its lists are its own."""

    number: int
    batch: Batch
    yielding: Yielding

    def drop(self, request: Request) -> None:
        batch, (slots, parts) = self.batch, self.yielding
        if request not in parts.requests:
            return
        row, rows = parts.requests.index(request), len(slots) - 1
        batch.work = Work(rows, rows, batch.work.context - batch.starts[row] - 1, 0)
        batch.states = {at - (at > row): how for at, how in batch.states.items() if at != row}
        assert batch.sampling is parts.sampling
        for column in (*parts, batch.starts, batch.lengths, batch.block_tables):
            del column[row]
        self.yielding = Yielding(slots[slots != slots[row]], parts)


class Lateness:
    """How long after the step in which they were asked for the last plans came."""

    def __init__(self) -> None:
        self._late_ns = deque([0] * _PLANS_REMEMBERED, _PLANS_REMEMBERED)

    def note(self, late_ns: int) -> None:
        self._late_ns.append(late_ns)

    def bridge(self, step_ns: int) -> int:
        """The steps that would have covered nearly all of them. Each costs an arrival a step."""
        late_ns = sorted(self._late_ns)[-1 - _OUTLIERS] - step_ns // 20
        return min(max(0, -(-late_ns // step_ns)), _LONGEST_BRIDGE)
