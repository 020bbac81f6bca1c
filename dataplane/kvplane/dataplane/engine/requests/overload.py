"""Shedding early under `slo`: a node does not accept what it will not serve in time.

An arrival's wait is the work ahead of it, over the part of the node that better classes leave. A
burst may make that wait long, since a few late requests are better than refused ones. But once a
class has missed too often and the node is offered about all that it can do, the overload is a
lasting one. A queue then only makes everyone late, so it is kept short until the load falls.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, inf

import numpy as np

from kvplane.common.words import duration
from kvplane.contract.footprint import Column
from kvplane.contract.settings import (
    BOUND,
    FAR_LATE,
    OVERDUE_AFTER,
    PolicySettings,
    ServiceClass,
    by_priority,
    class_indexes,
)
from kvplane.dataplane.engine.requests.demand import Demand, Estimator, Floats
from kvplane.dataplane.engine.requests.request import Request
from kvplane.dataplane.engine.requests.table import RequestTable, to_encode
from kvplane.dataplane.protocol.submission import Submission

# These two are multiples of a class's first-token target.
BURST_WAIT = 10  # the longest that is accepted
OVERLOAD_WAIT = 0.2  # the same in lasting overload

RECENT_REQUESTS = 4000
"""A class's error budget: of about so many, a tenth may be late and a hundredth far late."""

# Parts of the node's time. They are under 1, since the estimate has no step that is half empty.
OVERLOADED_FROM = 0.75
SATURATED_FROM = 0.95
LOAD_MEMORY_NS = 60 * 10**9

# Better classes are taken to leave this much. While they leave no more, an accepted queue is at
# most 2.5 targets' worth of work, which fits between becoming overdue and the bound.
_LEAST_LEFT = 0.25

_SHORTEST_QUEUE = 3  # requests like the arrival
_SAFE_WAIT = 0.6  # of the target


@dataclass(slots=True)
class _Class:
    load: float = 0  # the part of the node's time that its arrivals ask for, shed or not
    late: float = 0  # among its recent requests
    far_late: float = 0
    saturated: bool = False  # in lasting overload, with no time to spare


@dataclass(frozen=True)
class _Forecast:
    """For an arrival."""

    ahead_ns: float
    own_ns: float  # until all its choices have a token
    load_ns: float  # until its end
    late: int  # requests of its class that still wait
    far_late: int


class Overload:
    def __init__(self, table: RequestTable, estimator: Estimator) -> None:
        self._table = table
        self._estimator = estimator
        self._classes: dict[int, _Class] = defaultdict(_Class)  # best first
        self._load_at_ns = 0

    def refusal(
        self, choices: Sequence[Submission], share: int | None, policy: PolicySettings, now_ns: int
    ) -> str | None:
        """Say why a response would not be served in time, or None. `share` is its tenant's."""
        index = int(class_indexes(np.array(choices[0].priority), policy.classes))
        forecast = self._forecast(choices, index, share, policy, now_ns)
        own = self._classes[index]
        self._let_load_fade(now_ns)
        own.load += forecast.load_ns / LOAD_MEMORY_NS
        better_load = sum(self._classes[better].load for better in range(index))
        overloaded = better_load + own.load > OVERLOADED_FROM and (
            own.late + forecast.late > RECENT_REQUESTS / 10
            or own.far_late + forecast.far_late > RECENT_REQUESTS / 100
        )
        own.saturated = overloaded and better_load + own.load > SATURATED_FROM

        service_class = by_priority(policy.classes)[0][index]
        wait_ns = (forecast.ahead_ns + forecast.own_ns) / max(_LEAST_LEFT, 1 - better_load)
        most_ns: float = service_class.ttft_ns * BURST_WAIT
        if overloaded:
            # A queue with no room for a few requests would leave the node idle between them.
            targets = _SHORTEST_QUEUE * forecast.load_ns / service_class.ttft_ns
            most_ns = service_class.ttft_ns * min(max(OVERLOAD_WAIT, targets), _SAFE_WAIT)
        if policy.aging_ns:  # the aged go before the best class, so few may wait that long
            tightest_ns = min(each.ttft_ns for each in policy.classes)
            most_ns = min(most_ns, policy.aging_ns + BURST_WAIT * tightest_ns)
        # With next to nothing ahead of it, trying again would not help.
        if wait_ns <= most_ns or forecast.ahead_ns <= service_class.ttft_ns * OVERLOAD_WAIT / 10:
            return None
        state = "in lasting overload" if overloaded else "overloaded"
        return (
            f"The node is {state}: the first token would take about {duration(wait_ns / 1e9)}, and "
            f"class {service_class.name!r} now accepts {duration(most_ns / 1e9)}. Try again later."
        )

    def note_end(self, request: Request, policy: PolicySettings) -> None:
        assert request.ended_ns is not None
        index = int(class_indexes(np.array(request.submission.priority), policy.classes))
        if request.output_tokens:
            self._estimator.learn(request, index)
        own = self._classes[index]
        ttft_ns = by_priority(policy.classes)[0][index].ttft_ns
        waited_ns = (request.first_token_ns or request.ended_ns) - request.submission.arrived_ns
        # Those that are on time only because others are shed do not show that the overload is over.
        if waited_ns > ttft_ns or not own.saturated:
            own.late += (waited_ns > ttft_ns) - own.late / RECENT_REQUESTS
            own.far_late += (waited_ns > FAR_LATE * ttft_ns) - own.far_late / RECENT_REQUESTS

    def _let_load_fade(self, now_ns: int) -> None:
        kept = exp(min(0, self._load_at_ns - now_ns) / LOAD_MEMORY_NS)
        self._load_at_ns = now_ns
        for each in self._classes.values():
            each.load *= kept

    def _forecast(
        self,
        choices: Sequence[Submission],
        index: int,
        share: int | None,
        policy: PolicySettings,
        now_ns: int,
    ) -> _Forecast:
        table = self._table.columns
        ordered, _ = by_priority(policy.classes)
        live = table.number.nonzero()[0]
        classes = class_indexes(table.priority[live], policy.classes)
        has_output = table.known[live] > table.prompt[live]
        streams = has_output & (table.resident[live] > 0)
        others, own = self._demand(live, classes, choices, index, ordered)

        ttft_ns = np.array([each.ttft_ns for each in ordered])[classes]
        age_ns = now_ns - table.arrived_ns[live]
        targets_waited = age_ns / ttft_ns * ~has_output
        aged = age_ns >= (policy.aging_ns or inf)
        ahead = ~streams & ((classes <= index) | (targets_waited > OVERDUE_AFTER) | aged)
        if ahead.any():
            # One prompt that is too long for the bound is no overload: the policy runs it last.
            longest = (others.prefill_ns * ahead).argmax()
            soonest = targets_waited[longest] + others.prefill_ns[longest] / ttft_ns[longest]
            ahead[longest] = soonest <= BOUND

        # On a node with room for them all, those ahead need not end before the arrival starts.
        crowding = min(1, float(others.room @ streams) + max(0, float(others.room @ ahead) - 1))
        ahead_ns = (others.prefill_ns + crowding * others.decode_ns) * ahead
        peers = classes == index
        own_ns = float(own.prefill_ns.sum())
        later_ns = 0.0
        if policy.fair_shares:
            later_ns = _beyond_share(ahead_ns[peers], table.share[live][peers], share, own_ns)
        return _Forecast(
            ahead_ns=float(ahead_ns.sum()) - later_ns,
            own_ns=own_ns,
            load_ns=own_ns + float(own.decode_ns.sum()),
            late=int(np.count_nonzero(targets_waited[peers] > 1)),
            far_late=int(np.count_nonzero(targets_waited[peers] > FAR_LATE)),
        )

    def _demand(
        self,
        live: Column,
        classes: Column,
        choices: Sequence[Submission],
        index: int,
        ordered: Sequence[ServiceClass],
    ) -> tuple[Demand, Demand]:
        """Of the live requests, and of the arrival's choices."""
        table = self._table.columns
        known = table.known[live]
        outputs = known - table.prompt[live]
        owed = known - np.maximum(table.computed[live], table.borrowed[live] * (outputs == 0))
        prompts = [choice.prompt_tokens for choice in choices]
        uncached = [self._estimator.uncached(index, tokens) for tokens in prompts]
        # Choices of one prompt compute it once.
        twins = [at > 0 and c.has_prompt_of(choices[at - 1]) for at, c in enumerate(choices)]
        own_owed = np.where(twins, 0, uncached)
        own_images = np.minimum(own_owed, [sum(span.length for span in c.images) for c in choices])
        demand = self._estimator.demand(
            classes=np.concatenate((classes, [index] * len(choices))),
            known=np.concatenate((known, prompts)),
            owed=np.concatenate((owed, own_owed)),
            to_encode=np.concatenate((to_encode(table, live, known - owed), own_images)),
            most_output=np.concatenate(
                (table.max_tokens[live] - outputs, [choice.max_tokens for choice in choices])
            ),
            tpot_ns=np.array([each.tpot_ns for each in ordered]),
        )
        return (
            Demand(*(column[: len(live)] for column in demand)),
            Demand(*(column[len(live) :] for column in demand)),
        )


def _beyond_share(work_ns: Floats, shares: Column, share: int | None, own_ns: float) -> float:
    """Under fair shares no tenant gets further than the arrival's own, so the rest comes later."""
    queued_ns = own_ns + work_ns @ (shares == share)
    return float(np.maximum(0, np.bincount(shares, work_ns) - queued_ns).sum())
