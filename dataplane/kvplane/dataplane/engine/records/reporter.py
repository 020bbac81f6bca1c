"""A turn of the engine as a report to the front end."""

import numpy as np

from kvplane.contract.plan import Reason, Verdict
from kvplane.dataplane.engine.engine import Engine
from kvplane.dataplane.engine.records.journal import Change, Decision, Turn
from kvplane.dataplane.engine.requests.request import Request
from kvplane.dataplane.protocol.messages import Changed, Decided, Ended, Report
from kvplane.dataplane.protocol.submission import Outcome


class Reporter:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._classes: object = None

    def report(self, turn: Turn, recorded: bool) -> Report:
        engine = self._engine
        report = Report(
            accepted=[request.id for request in turn.arrivals],
            yielded=turn.yielded_ids,
            tokens=turn.tokens,
            ends=[self._ended(request) for request in turn.ends],
            running=len(engine.live) - len(engine.waiting),
            waiting=engine.waiting.by_priority,
            waiting_tokens=engine.unstarted_tokens,
            free_blocks=engine.ledger.free_blocks,
            prompt_tokens=sum(request.prompt_tokens for request in turn.admissions),
            cached_tokens=sum(request.cached_tokens for request in turn.admissions),
            recorded=recorded,
            logprobs=turn.logprobs,
            prompt_logprobs=turn.prompt_logprobs,
            decided=_decided(turn.decision) if turn.decision else None,
            changes=[_changed(change, turn.decision) for change in turn.changes],
        )
        if (classes := engine.policy.classes) != self._classes:
            report.classes = self._classes = classes
        return report

    def _ended(self, request: Request) -> Ended:
        assert request.outcome is not None
        return Ended(
            request.id,
            request.outcome,
            request.detail,
            request.cached_tokens,
            self._engine.retry_after_s if request.outcome is Outcome.SHED else None,
            request.submission.priority,
            request.admitted_ns,
            request.first_token_ns,
            request.ended_ns,
            request.preemptions,
            request.recomputed_tokens,
            request.quote,
            request.rejection,
        )


def _decided(decision: Decision) -> Decided:
    snapshot, rows = decision.snapshot, decision.plan.rows
    verdicts = np.bincount(rows.verdict, minlength=len(Verdict) + 1).tolist()
    reasons = np.bincount(rows.reason, minlength=len(Reason) + 1).tolist()
    reasons[Reason.BEYOND_WINDOW] = int(snapshot.backlog.hidden.sum())
    return Decided(
        snapshot.step,
        snapshot.now_ns,
        decision.waited_ns,
        decision.fallback,
        granted=verdicts[Verdict.GRANTED],
        deferred={reason: count for reason, count in enumerate(reasons) if reason and count},
        preempted=verdicts[Verdict.PREEMPTED],
        asked_ns=decision.asked_ns,
        latency_ns=decision.latency_ns,
    )


def _changed(change: Change, decision: Decision | None) -> Changed:
    other, reason = change.other, change.reason
    if change.verdict == Verdict.PREEMPTED:
        reason = _lacked(other, decision) if other and decision else Reason.NO_BLOCKS
    what = change.verdict, reason, change.tokens, other.id if other else "", change.swap
    return Changed(change.request.id, change.step, change.at_ns, *what)


def _lacked(beneficiary: Request, decision: Decision) -> Reason:
    """Why a victim had to go. A plan spares those that it can, so it was for a slot or blocks."""
    snapshot, rows = decision.snapshot, decision.plan.rows
    holds = (snapshot.resident & (rows.verdict != Verdict.PREEMPTED.value)) | (rows.tokens > 0)
    waited = not snapshot.resident[snapshot.row_of(beneficiary.number)]
    full = np.count_nonzero(holds) == snapshot.limits.max_num_seqs
    return Reason.NO_SLOT if waited and full else Reason.NO_BLOCKS
