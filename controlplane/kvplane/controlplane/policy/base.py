"""What a policy chooses, and the two plainest policies: `priority` and `fcfs`.

A *band* is the first key of the ranking: the priority under `priority`, the outlook under `slo`,
and the same for all under `fcfs`. A policy has to write `bands` only. The other defaults give the
rules of docs/scheduling.md.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from kvplane.contract.footprint import Column
from kvplane.contract.plan import Reason, Verdicts
from kvplane.contract.settings import PolicySettings
from kvplane.contract.snapshot import Snapshot
from kvplane.controlplane.policy.encoder import Encoder

NO_LIMIT = 2**62


class Ranking(NamedTuple):
    """A request's place is its index in these columns, which is its rank less one."""

    rows: Column
    bands: Column
    band_ends: Column  # the first place of a worse band
    by_submission: bool  # whether submission alone orders each band
    # The place at which the best request beyond the window would stand, and its number.
    first_hidden: tuple[int, int] | None


class Deferral(NamedTuple):
    reason: Reason
    needed: int
    available: int
    other: int = 0


class Throttle:
    """A limit on a step's prefill besides the token budget. This one sets none."""

    def allows(self, row: int, granted: int, wanted: int) -> int | Deferral:
        """How many more tokens the row may have, at least its `Encoder.least`, or why none."""
        return wanted

    def note(self, row: int, granted: int, tokens: int) -> None:
        """The row, which had `granted` tokens, gets this many more."""


class Policy(ABC):
    """One instance makes one decision. Like the stages, it uses integers and its inputs only."""

    decodes_before_all_prefill = False
    """Whether the budget goes to the decodes of every band before any prefill."""

    def __init__(self, snapshot: Snapshot, settings: PolicySettings) -> None:
        self.snapshot = snapshot
        self.settings = settings

    @abstractmethod
    def bands(self) -> Column:
        """Each request's band. Lower is better."""

    def order_in_band(self) -> Column | None:
        """A key that orders each band, lowest first. Submission settles ties."""
        return None

    def peers(self) -> Column:
        """With fair shares, waiting requests that agree in this trade places."""
        return self.bands()

    def outlook(self) -> Column | None:
        """Each request's Outlook. The node queues the late apart, out of the others' window."""
        return None

    def displaces_from(self, ranking: Ranking, place: int) -> int:
        """The first place whose resident a waiting request may evict.

        It is judged by its own band. Aging and fair shares move it up, but let it evict no more.
        """
        return int(ranking.bands.searchsorted(self.bands()[ranking.rows[place]], side="right"))

    def throttle(self, ranking: Ranking, encoder: Encoder) -> Throttle:
        return Throttle()

    def step_limits(self, verdicts: Verdicts) -> Column | None:
        """For each request, the nanoseconds to which drafts may lengthen the step, or NO_LIMIT."""
        return None


class FirstComeFirstServed(Policy):
    def bands(self) -> Column:
        return np.zeros(len(self.snapshot), np.int64)


class Priority(Policy):
    def bands(self) -> Column:
        return self.snapshot.requests.priority
