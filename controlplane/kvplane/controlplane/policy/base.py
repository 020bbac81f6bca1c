"""What a policy chooses. The stages that act on its choices are the same for every policy.

Only `classes` has to be written. The other defaults give the ten rules of docs/scheduling.md.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from kvplane.contract.footprint import Column
from kvplane.contract.plan import Reason
from kvplane.contract.settings import PolicySettings
from kvplane.contract.snapshot import Snapshot


class Ranking(NamedTuple):
    """A request's place is its index in these columns; place 0 ranks best."""

    rows: Column
    classes: Column
    class_ends: Column  # the first place of a worse class
    by_submission: bool  # whether submission alone orders each class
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
        """How many more tokens the row may have, which is at least one, or why none."""
        return wanted

    def note(self, row: int, granted: int, tokens: int) -> None:
        """The row, which had `granted` tokens, gets this many more."""


class Policy(ABC):
    """One instance makes one decision. Like the stages, it uses integers and its inputs only."""

    decodes_before_all_prefill = False
    """Whether the budget goes to the decodes of every class before any prefill."""

    def __init__(self, snapshot: Snapshot, settings: PolicySettings) -> None:
        self.snapshot, self.settings = snapshot, settings

    @abstractmethod
    def classes(self) -> Column:
        """Each request's class. Lower is better."""

    def order_in_class(self) -> Column | None:
        """A key that orders each class, lowest first. Submission settles ties."""
        return None

    def peers(self) -> Column:
        """With fair shares, waiting requests that agree in this trade places."""
        return self.classes()

    def outlook(self) -> Column | None:
        """Each request's Outlook. The node queues the late apart, out of the others' window."""
        return None

    def displaces_from(self, ranking: Ranking, place: int) -> int:
        """The first place whose resident a waiting request may evict.

        It is judged by its own class. Aging and fair shares move it up, but let it evict no more.
        """
        return int(ranking.classes.searchsorted(self.classes()[ranking.rows[place]], side="right"))

    def throttle(self, ranking: Ranking) -> Throttle:
        return Throttle()


class FirstComeFirstServed(Policy):
    def classes(self) -> Column:
        return np.zeros(len(self.snapshot), np.int64)


class Priority(Policy):
    def classes(self) -> Column:
        return self.snapshot.requests.priority
