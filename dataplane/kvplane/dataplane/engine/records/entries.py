"""A turn of the engine as an entry of the audit record."""

import logging
from dataclasses import asdict
from typing import Any

from kvplane.contract.record.deltas import Deltas
from kvplane.contract.record.drafts import write_drafts
from kvplane.contract.record.segment import FLEET_FORMAT, PREFIX_HASH_BYTES
from kvplane.dataplane.audit.request_record import submitted
from kvplane.dataplane.audit.spool import SpoolWriter
from kvplane.dataplane.engine.records.journal import Change, Turn
from kvplane.dataplane.engine.records.latency_split import LatencySplit, Split
from kvplane.dataplane.engine.requests.live import LiveRequests
from kvplane.dataplane.engine.requests.request import Request
from kvplane.dataplane.protocol.prefix_hashes import Veil
from kvplane.dataplane.protocol.submission import Submission
from kvplane.v1 import record_pb2 as pb

log = logging.getLogger(__name__)

_VEIL = Veil()


class EntryWriter:
    def __init__(self, spool: SpoolWriter, requests: LiveRequests) -> None:
        self._spool = spool
        self._requests = requests
        self._latency_split = LatencySplit()

    def register(self) -> None:
        drafter = self._requests.drafter
        settings = pb.NodeSettings(
            max_model_len=self._requests.max_model_len,
            swap_blocks=self._requests.ledger.swap_blocks,
            prefix_caching=self._requests.ledger.prefix_caching,
            drafter_keeps_kv=bool(drafter and drafter.keeps_kv),
            **asdict(self._requests.bounds),
        )
        self._spool.register(settings)

    def append(self, turn: Turn) -> bool:
        """Write the turn's entry. Return False if it is lost."""
        try:
            splits = self._latency_split.follow(turn)
        except Exception:  # a bug there may cost the splits, but not the record or the requests
            log.exception("The split of latencies starts again")
            self._latency_split = LatencySplit()
            splits = [Split(spent_ns={}, neighbour="")] * len(turn.ends)
        if any(request.submission.attempt for request in (*turn.arrivals, *turn.ends)):
            self._spool.require_format(FLEET_FORMAT)
        return self._spool.write(lambda deltas: self._entry(turn, splits, deltas))

    def _entry(self, turn: Turn, splits: list[Split], deltas: Deltas) -> pb.Entry:
        entry = pb.Entry()
        for request in turn.arrivals:
            hashes = request.account.hashes[: request.account.prompt_blocks]
            entry.arrivals.add(**self._submitted(request), prefix_hashes=_shortened(hashes))
        for change in turn.changes:
            entry.changes.add(**_change(change))
        for request, split in zip(turn.ends, splits, strict=True):
            # An end repeats the arrival's fields, so that it stands alone if the arrival was lost.
            entry.ends.add(**self._submitted(request), **_end(request, split))
        if turn.step:
            for name, value in zip(turn.step._fields, turn.step, strict=True):
                setattr(entry.step, name, value)
        if turn.drafts:
            drafts = ((each.request.number, each.drafted, each.accepted) for each in turn.drafts)
            write_drafts(drafts, entry.step)
        for request, start, length in turn.encodes:
            entry.step.encodes.add(number=request.number, start=start, length=length)
        if turn.decision:
            deltas.encode(turn.decision.snapshot, turn.decision.plan, entry.decision)
            entry.decision.fallback = turn.decision.fallback
            entry.decision.asked_ahead = turn.decision.asked_ahead
            entry.decision.waited_ns = turn.decision.waited_ns
        ledger = self._requests.ledger
        load = entry.load
        load.waiting = turn.waiting
        load.running = turn.running
        load.kv_blocks = ledger.kv_blocks
        load.used_blocks = ledger.kv_blocks - ledger.free_blocks
        return entry

    def _submitted(self, request: Request) -> dict[str, Any]:
        classes = self._requests.policy.classes
        return submitted(request.submission, classes) | {
            "number": request.number,
            "brought_tokens": request.brought_tokens,
            "images": _spans(request.submission),
        }


def _spans(submission: Submission) -> list[pb.ImageSpan]:
    """Without the veil, the audit would confirm a guessed picture."""
    return [
        pb.ImageSpan(
            start=span.start,
            length=span.length,
            image=int.from_bytes(_shortened([submission.scope.encode() + span.digest])),
        )
        for span in submission.images
    ]


def _end(request: Request, split: Split) -> dict[str, Any]:
    submission = request.submission
    return {
        "prefix_hashes": _shortened(request.account.hashes[request.account.prompt_blocks :]),
        "outcome": str(request.outcome),
        "detail": request.detail,
        "admitted_ns": submission.admitted_ns or request.admitted_ns,
        "first_token_ns": submission.first_token_ns or request.first_token_ns,
        "ended_ns": request.ended_ns,
        "output_tokens": max(request.output_tokens, submission.output_tokens),
        "cached_tokens": submission.cached_tokens if submission.output else request.cached_tokens,
        "recomputed_tokens": request.recomputed_tokens,
        "preemptions": request.preemptions,
        "swaps": request.swaps,
        "drafted_tokens": request.drafted_tokens,
        "accepted_tokens": request.accepted_tokens,
        "encoded_tokens": request.encoded_tokens,
        "spent_ns": split.spent_ns,
        "neighbour": split.neighbour,
    }


def _shortened(hashes: list[bytes]) -> bytes:
    """Without the veil, the audit would confirm a guessed prompt."""
    return _VEIL.digests(hashes, PREFIX_HASH_BYTES)


def _change(change: Change) -> dict[str, Any]:
    other = change.other.id if change.other else ""
    attempt = change.request.submission.attempt
    return change._asdict() | {"request": change.request.id, "attempt": attempt, "other": other}
