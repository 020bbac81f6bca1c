"""Where each request's time goes. Its parts add up to its life, to the nanosecond.

A step costs nothing here for a request that only decodes. The node keeps running totals, and a
request is charged their growth when its verdict changes.
"""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

from kvplane.contract.cost import PS_PER_NS, StepCost, Work, pairs
from kvplane.contract.footprint import Column
from kvplane.contract.plan import Reason, Verdict
from kvplane.dataplane.engine.records.journal import (
    Change,
    Decision,
    Drafted,
    Encoded,
    StepTimes,
    Turn,
)
from kvplane.dataplane.engine.requests.request import Request

_RUNNING = "running"
_NEIGHBOUR = "neighbour_prefill"
_OF_A_STEP = (
    *("encoding", "prefill", "drafting", "decode", "recompute", "resuming"),
    *("swap", "scheduler", _NEIGHBOUR),
)


class Split(NamedTuple):
    spent_ns: dict[str, int]
    neighbour: str


class _Totals(NamedTuple):
    """As a request that decoded in every step would have spent them."""

    scheduler: int = 0
    swap: int = 0
    neighbour_prefill: int = 0
    drafting: int = 0
    decode: int = 0


@dataclass(slots=True)
class _Watch:
    request: Request
    since_ns: int
    state: str = "intake"
    furthest: int = 0  # the most tokens that an eviction took from it
    totals: _Totals = field(default_factory=_Totals)  # as of `since_ns`
    spent: Counter[str] = field(default_factory=Counter)
    worst: tuple[int, str] = (0, "")  # the longest delay by a neighbour's prefill, and whose


class _Prefill(NamedTuple):
    step: StepTimes
    delay_ns: int  # how much longer the step took for it
    request_id: str  # that had most of it


class LatencySplit:
    def __init__(self) -> None:
        self._watches: dict[int, _Watch] = {}
        self._totals = _Totals()
        # Each is longer than all after it, so the first since any time is the longest since then.
        self._prefills: list[tuple[int, _Prefill]] = []  # with the time at which its step ended

    def follow(self, turn: Turn) -> list[Split]:
        """Return a split for each of the turn's ends."""
        step = turn.step
        decision = turn.decision
        if step and not (decision or turn.arrivals or turn.ends):  # most turns are like this
            self._note_step(step, delay_ns=0)
            return []
        for request in turn.arrivals:
            self._watches[request.number] = self._start(request)
        step_ends_ns = step.started_ns + step.duration_ns if step else 0
        early = {r: self._stop(r) for r in turn.ends if (r.ended_ns or 0) < step_ends_ns}
        if decision:
            self._note_decision(decision, (*turn.changes, *turn.left_out))
        if step:
            self._note_step(step, self._charge_prefill(step, decision, turn) if decision else 0)
        return [early.get(request) or self._stop(request) for request in turn.ends]

    def _start(self, request: Request) -> _Watch:
        submission = request.submission
        watch = _Watch(request, submission.arrived_ns)
        watch.spent.update(submission.prepared_ns)
        # Each node compiles the grammar anew, so that comes after the earlier attempts.
        compiling_ns = watch.spent["grammar_queue"] + watch.spent["grammar"]
        watch.since_ns += watch.spent.total() - compiling_ns
        if submission.resumed_ns and submission.resumed_ns > watch.since_ns:
            watch.spent["earlier_attempts"] = submission.resumed_ns - watch.since_ns
            watch.since_ns = submission.resumed_ns
        watch.since_ns += compiling_ns
        if self._prefills:  # it may have come during one, and waited for the step to end
            ended_ns, (step, delay_ns, other) = self._prefills[-1]
            overlap_ns = min(ended_ns - watch.since_ns, step.duration_ns)
            if overlap_ns > 0:
                part_ns = delay_ns * overlap_ns // step.duration_ns
                watch.spent[_NEIGHBOUR] = part_ns
                watch.worst = (part_ns, other)
                watch.since_ns += part_ns
        return watch

    def _note_decision(self, decision: Decision, changes: tuple[Change, ...]) -> None:
        waited = self._totals._replace(scheduler=self._totals.scheduler + decision.waited_ns)
        if decision.asked_ahead:  # the wait came before its verdicts began to hold
            self._totals = waited
        for change in changes:
            if change.step == decision.snapshot.step:  # an end may bring an older one
                self._change(change)
        self._totals = waited

    def _change(self, change: Change) -> None:
        if watch := self._watches.get(change.request.number):
            self._settle(watch, change.at_ns)
            if change.verdict == Verdict.DEFERRED:
                watch.state = Reason(change.reason).name.lower()
            elif change.verdict == Verdict.PREEMPTED:
                watch.state = "preempted"
                watch.furthest = max(watch.furthest, change.tokens)
            else:
                watch.state = _RUNNING

    def _settle(self, watch: _Watch, now_ns: int) -> None:
        rest_ns = now_ns - watch.since_ns
        if watch.state == _RUNNING:
            for part, now, then in zip(_Totals._fields, self._totals, watch.totals, strict=True):
                watch.spent[part] += now - then
                rest_ns -= now - then
        watch.spent["between_steps" if watch.state == _RUNNING else watch.state] += rest_ns
        watch.since_ns = now_ns
        watch.totals = self._totals

    def _stop(self, request: Request) -> Split:
        assert request.ended_ns is not None
        watch = self._watches.pop(request.number, None) or self._start(request)
        self._settle(watch, request.ended_ns)
        if request.first_token_ns is not None:
            first = bisect_right(self._prefills, request.first_token_ns, key=itemgetter(0))
            for _, (_, delay_ns, other) in self._prefills[first:]:
                if other != request.id:
                    watch.worst = max(watch.worst, (delay_ns, other))
                    break
        # One that left in the middle of a step was charged all of it.
        spent = +watch.spent
        excess_ns = spent.total() - watch.spent.total()
        for part in sorted(spent, key=lambda part: (part not in _OF_A_STEP, -spent[part])):
            taken_ns = min(spent[part], excess_ns)
            spent[part] -= taken_ns
            excess_ns -= taken_ns
        return Split(dict(+spent), watch.worst[1] if spent[_NEIGHBOUR] else "")

    def _note_step(self, step: StepTimes, delay_ns: int) -> None:
        self._totals = _Totals(
            scheduler=self._totals.scheduler,
            swap=self._totals.swap + step.swap_ns,
            neighbour_prefill=self._totals.neighbour_prefill + delay_ns,
            drafting=self._totals.drafting + step.draft_ns,
            decode=self._totals.decode + _computing_ns(step) - delay_ns,
        )

    def _charge_prefill(self, step: StepTimes, decision: Decision, turn: Turn) -> int:
        """Mend the accounts of those that prefill. Return what their prefill added to the step."""
        snapshot = decision.snapshot
        tokens = decision.plan.rows.tokens
        granted = tokens > 0
        requests = snapshot.requests
        chunks = [
            (int(tokens[row]), watch, row)
            for row in (granted > snapshot.decodes).nonzero()[0].tolist()
            if (watch := self._watches.get(requests.number[row]))  # else it has since ended
        ]
        if not chunks:
            return 0
        decodes = _decodes(requests.known[granted & snapshot.decodes], turn.drafts)
        computing_ns = _computing_ns(step)
        # An overlapped step's encoding was done before its start.
        measured_ns = min(step.encode_ns, computing_ns)
        delay_ns = max(measured_ns, computing_ns - snapshot.cost.step_ns(decodes))
        encoding_ns = _encoding_ns(step, turn.encodes, snapshot.cost, delay_ns)
        chunks_ns = delay_ns - encoding_ns.total()
        total = sum(size for size, _, _ in chunks)
        shares = [
            (chunks_ns * size // total + encoding_ns[watch.request], watch, row)
            for size, watch, row in chunks
        ]
        shares.sort(key=itemgetter(0), reverse=True)
        leaders = [watch.request.id for _, watch, _ in shares[:2]]
        for own_ns, watch, row in shares:
            part = "decode" if snapshot.has_output[row] else "prefill"
            if requests.computed[row] < _computed_elsewhere(watch.request):
                part = "resuming"
            if requests.computed[row] < watch.furthest:
                part = "recompute"
            watch.spent["decode"] -= computing_ns - delay_ns
            watch.spent[_NEIGHBOUR] -= own_ns
            watch.spent["encoding"] += encoding_ns[watch.request]
            watch.spent[part] += computing_ns - delay_ns + own_ns - encoding_ns[watch.request]
            if own_ns < delay_ns and len(leaders) > 1:
                other = leaders[leaders[0] == watch.request.id]
                watch.worst = max(watch.worst, (delay_ns - own_ns, other))
        while self._prefills and self._prefills[-1][1].delay_ns <= delay_ns:
            self._prefills.pop()
        ended_ns = step.started_ns + step.duration_ns
        self._prefills.append(
            (ended_ns, _Prefill(step=step, delay_ns=delay_ns, request_id=leaders[0]))
        )
        return delay_ns


def _computing_ns(step: StepTimes) -> int:
    return step.duration_ns - step.swap_ns - step.draft_ns


def _computed_elsewhere(request: Request) -> int:
    """The tokens that an earlier node had in KV."""
    earlier = request.submission.output_tokens
    return request.prompt_tokens + earlier - 1 if earlier else 0


def _decodes(contexts: Column, drafts: list[Drafted]) -> Work:
    """A step's work without its prefills."""
    tokens = len(contexts) + sum(each.drafted for each in drafts)
    return Work(
        tokens=tokens,
        samples=tokens,
        context=int(contexts.sum()),
        pairs=sum(pairs(len(each.request.tokens), each.drafted) for each in drafts),
    )


def _encoding_ns(
    step: StepTimes, encodes: list[Encoded], cost: StepCost, delay_ns: int
) -> Counter[Request]:
    """Each request's share of the encoder's time, which is part of what prefill added."""
    tokens = sum(each.length for each in encodes)
    whole_ns = min(delay_ns, step.encode_ns or cost.encode_ps * tokens // PS_PER_NS)
    shares = Counter[Request]()
    for request, _, length in encodes:
        shares[request] += whole_ns * length // tokens
    return shares
