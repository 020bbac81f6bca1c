"""A turn of the engine as a report to the front end."""

import itertools

import numpy as np

from kvplane.contract.plan import Reason, Verdict
from kvplane.dataplane.engine.engine import Engine
from kvplane.dataplane.engine.records.journal import Change, Decision, Turn
from kvplane.dataplane.engine.requests.request import Request
from kvplane.dataplane.protocol.load import Load
from kvplane.dataplane.protocol.messages import (
    Changed,
    Decided,
    EncodedSpan,
    Ended,
    Report,
    Speculated,
)
from kvplane.dataplane.protocol.submission import Outcome

_LONGEST_RETRY_HINT_S = 60


class Reporter:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._requests = engine.requests
        self._meter = engine.meter
        self._classes: object = None
        self._load: Load | None = None  # until somebody listens
        self._serials = itertools.count(1)

    def measure_load(self) -> None:
        """From the first call on, reports carry the load."""
        self._load = self._engine.load(next(self._serials))

    def report(self, turn: Turn, recorded: bool) -> Report:
        requests = self._requests
        # Little changes under a lease, and an arrival's cache hit is known only with a plan.
        if self._load and (turn.decision or turn.ends):
            self.measure_load()
        report = Report(
            accepted=[request.id for request in turn.arrivals],
            yielded=[request.id for request in turn.yielded],
            tokens=turn.tokens,
            ends=[self._ended(request) for request in turn.ends],
            running=len(requests) - len(requests.waiting),
            waiting=requests.waiting.by_priority,
            waiting_tokens=requests.unstarted.tokens,
            free_blocks=requests.ledger.free_blocks,
            prompt_tokens=sum(request.prompt_tokens for request in turn.admissions),
            cached_tokens=sum(request.cached_tokens for request in turn.admissions),
            recorded=recorded,
            load=self._load,
            logprobs=turn.logprobs,
            prompt_logprobs=turn.prompt_logprobs,
            stepped=turn.step is not None,
            decided=_decided(turn.decision) if turn.decision else None,
            changes=[_changed(change, turn.decision) for change in turn.changes],
        )
        if turn.drafts:
            report.drafts = [
                Speculated(id=each.request.id, drafted=each.drafted, accepted=each.accepted)
                for each in turn.drafts
                if each.drafted
            ]
        if turn.encodes:
            report.encodes = [EncodedSpan(each.request.id, each.length) for each in turn.encodes]
        if requests.policy.classes != self._classes:
            report.classes = self._classes = requests.policy.classes
        return report

    def _ended(self, request: Request) -> Ended:
        assert request.outcome is not None
        return Ended(
            id=request.id,
            outcome=request.outcome,
            detail=request.detail,
            cached_tokens=request.cached_tokens,
            retry_after_s=self._retry_after_s() if request.outcome is Outcome.SHED else None,
            priority=request.submission.priority,
            admitted_ns=request.admitted_ns,
            first_token_ns=request.first_token_ns,
            ended_ns=request.ended_ns,
            preemptions=request.preemptions,
            recomputed_tokens=request.recomputed_tokens,
            quote=request.quote,
            rejection=request.rejection,
        )

    def _retry_after_s(self) -> int:
        """About how long the prompts in the queue take to compute."""
        seconds = self._requests.unstarted.tokens * self._meter.cost.token_ps // 10**12
        return min(seconds + 1, _LONGEST_RETRY_HINT_S)


def _decided(decision: Decision) -> Decided:
    rows = decision.plan.rows
    verdicts = np.bincount(rows.verdict, minlength=len(Verdict) + 1).tolist()
    reasons = np.bincount(rows.reason, minlength=len(Reason) + 1).tolist()
    reasons[Reason.BEYOND_WINDOW] = int(decision.snapshot.backlog.hidden.sum())
    return Decided(
        step=decision.snapshot.step,
        now_ns=decision.snapshot.now_ns,
        waited_ns=decision.waited_ns,
        fallback=decision.fallback,
        granted=verdicts[Verdict.GRANTED],
        deferred={reason: count for reason, count in enumerate(reasons) if reason and count},
        preempted=verdicts[Verdict.PREEMPTED],
        asked_ns=decision.asked_ns,
        latency_ns=decision.latency_ns,
    )


def _changed(change: Change, decision: Decision | None) -> Changed:
    reason = change.reason
    if change.verdict == Verdict.PREEMPTED:
        reason = _lacked(change.other, decision) if change.other and decision else Reason.NO_BLOCKS
    return Changed(
        id=change.request.id,
        step=change.step,
        at_ns=change.at_ns,
        verdict=change.verdict,
        reason=reason,
        tokens=change.tokens,
        other=change.other.id if change.other else "",
        swap=change.swap,
        cached_tokens=change.request.cached_tokens,
    )


def _lacked(beneficiary: Request, decision: Decision) -> Reason:
    """Why a victim had to go. A plan spares those that it can, so it was for a slot or blocks."""
    snapshot = decision.snapshot
    rows = decision.plan.rows
    holds = (snapshot.resident & (rows.verdict != Verdict.PREEMPTED.value)) | (rows.tokens > 0)
    waited = not snapshot.resident[snapshot.row_of(beneficiary.number)]
    full = np.count_nonzero(holds) == snapshot.limits.max_num_seqs
    return Reason.NO_SLOT if waited and full else Reason.NO_BLOCKS
