"""A turn of the engine as an entry of the audit record."""

from typing import Any

from kvplane.contract import wire
from kvplane.contract.segment import SnapshotDeltas
from kvplane.dataplane.engine.journal import Change, Turn
from kvplane.dataplane.engine.request import Request
from kvplane.v1 import record_pb2 as pb

_STORED_HASH_BYTES = 8


def entry(turn: Turn, deltas: SnapshotDeltas, lost_before: int) -> pb.Entry:
    decision = None
    if turn.decision:
        decision = pb.Decision(
            snapshot=deltas.encode(turn.decision.snapshot),
            plan=wire.encode_plan(turn.decision.plan),
            fallback=turn.decision.fallback,
            waited_ns=turn.decision.waited_ns,
        )
    return pb.Entry(
        arrivals=map(_arrival, turn.arrivals),
        decision=decision,
        step=pb.Step(**turn.step._asdict()) if turn.step else None,
        changes=map(_change, turn.changes),
        ends=map(_end, turn.ends),
        lost_before=lost_before,
    )


def _change(change: Change) -> pb.Change:
    named: dict[str, Any] = {
        "request": change.request.id,
        "other": change.other.id if change.other else "",
    }
    return pb.Change(**change._asdict() | named)


def _submitted(request: Request) -> dict[str, Any]:
    submission = request.submission
    return {
        "id": submission.id,
        "number": request.number,
        "alias": submission.alias,
        "tenant": submission.tenant,
        "priority": submission.priority,
        "prompt_tokens": request.prompt_tokens,
        "max_tokens": submission.max_tokens,
        "arrived_ns": submission.arrived_ns,
        "deadline_ns": submission.deadline_ns,
    }


def _arrival(request: Request) -> pb.RequestRecord:
    hashes = b"".join(
        digest[:_STORED_HASH_BYTES]
        for digest in request.account.hashes[: request.account.prompt_blocks]
    )
    return pb.RequestRecord(**_submitted(request), prefix_hashes=hashes)


def _end(request: Request) -> pb.RequestRecord:
    # An end repeats the arrival's fields, so that it stands alone if the arrival was lost.
    return pb.RequestRecord(
        **_submitted(request),
        outcome=str(request.outcome),
        detail=request.detail,
        first_token_ns=request.first_token_ns,
        ended_ns=request.ended_ns,
        output_tokens=request.output_tokens,
        cached_tokens=request.cached_tokens,
        recomputed_tokens=request.recomputed_tokens,
        preemptions=request.preemptions,
        swaps=request.swaps,
    )
