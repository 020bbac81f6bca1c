"""Rank: the one total order that admission, eviction and the token budget all follow."""

from dataclasses import dataclass

import numpy as np

from kvplane.contract.footprint import Column
from kvplane.contract.settings import PolicySettings
from kvplane.contract.snapshot import Snapshot


@dataclass(frozen=True)
class Ranking:
    """A request's place is its index in these columns; place 0 ranks best."""

    rows: Column
    class_ends: Column  # the first place of a worse class
    first_hidden: tuple[int, int] | None  # where the best request beyond the window would stand,
    # and its number


def rank(snapshot: Snapshot, settings: PolicySettings) -> Ranking:
    """Order by class, then by submission. The class is the priority, or under fcfs the same."""
    weight = int(settings.scheduling_policy == "priority")
    classes = snapshot.requests.priority * weight
    rows = np.argsort(classes, kind="stable")  # rows arrive in order of submission
    ranked_classes = classes[rows]
    class_ends = np.searchsorted(ranked_classes, ranked_classes, side="right")

    backlog, first_hidden = snapshot.backlog, None
    if len(backlog.first):
        its_class, number = min(zip(backlog.priority * weight, backlog.first, strict=True))
        older = snapshot.requests.number < number
        place = np.count_nonzero((classes < its_class) | ((classes == its_class) & older))
        first_hidden = int(place), int(number)
    return Ranking(rows, class_ends, first_hidden)
