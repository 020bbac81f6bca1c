"""Which waiting requests a snapshot shows when there are too many queues to show them all.

Each queue has a window, but 10,000 tenants have 10,000 queues. So a snapshot has at most a
shortlist of each class: its oldest requests, and those with the best claim. Either kind alone can
fill every slot, so whoever is left out could not have been admitted in that step.
"""

import numpy as np

from kvplane.contract.footprint import Column
from kvplane.contract.settings import Limits, PolicySettings, class_indexes
from kvplane.dataplane.engine.requests.table import Columns

SHORTEST = 1024  # the default bound on the queue, within which everyone is shown


def length(limits: Limits) -> int:
    return max(SHORTEST, limits.max_num_seqs)


def left_out(table: Columns, served: Column, policy: PolicySettings, most: int) -> list[Column]:
    """The indexes of those that are not on it, for each class that has any.

    The late count as a class of their own, and victims are always shown.
    """
    waiting = ((table.visible > 0) & (table.started == 0)).nonzero()[0]
    groups = 2 * class_indexes(table.priority[waiting], policy.classes) + table.late[waiting]
    found = []
    for group in (np.bincount(groups) > most).nonzero()[0]:
        indexes = waiting[groups == group]
        numbers = table.number[indexes]
        claim = [table.class_priority[indexes], numbers]
        if policy.fair_shares:
            claim.insert(1, served[table.share[indexes]])
        hidden = np.ones(len(indexes), np.bool_)
        hidden[_lowest([numbers], most)] = False
        hidden[_lowest(claim, most)] = False
        if hidden.any():
            found.append(indexes[hidden])
    return found


def _lowest(keys: list[Column], count: int) -> Column:
    """The rows that would come first in order of the keys, without sorting. The last is unique."""
    key, *tie_breakers = keys
    border = np.partition(key, count - 1)[count - 1]
    if not tie_breakers:
        return np.flatnonzero(key <= border)
    below = (key < border).nonzero()[0]
    tied = (key == border).nonzero()[0]
    best_tied = _lowest([later[tied] for later in tie_breakers], count - len(below))
    return np.concatenate((below, tied[best_tied]))
