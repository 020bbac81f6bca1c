"""A turn of the engine as an entry of the audit record."""

import logging
from dataclasses import asdict
from typing import Any

from kvplane.contract.record.deltas import Deltas
from kvplane.contract.record.segment import PREFIX_HASH_BYTES
from kvplane.contract.settings import class_of
from kvplane.dataplane.audit.spool import SpoolWriter
from kvplane.dataplane.engine.records.journal import Change, Turn
from kvplane.dataplane.engine.records.latency_split import LatencySplit, Split
from kvplane.dataplane.engine.requests.live import LiveRequests
from kvplane.dataplane.engine.requests.request import Request
from kvplane.dataplane.protocol.prefix_hashes import Veil
from kvplane.v1 import record_pb2 as pb

log = logging.getLogger(__name__)

_VEIL = Veil()


class EntryWriter:
    def __init__(self, spool: SpoolWriter, requests: LiveRequests) -> None:
        self._spool = spool
        self._requests = requests
        self._latency_split = LatencySplit()

    def register(self) -> None:
        settings = pb.NodeSettings(
            max_model_len=self._requests.max_model_len,
            swap_blocks=self._requests.ledger.swap_blocks,
            prefix_caching=self._requests.ledger.prefix_caching,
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
        submission = request.submission
        policy = self._requests.policy
        return {
            "id": submission.id,
            "number": request.number,
            "alias": submission.alias,
            "trace_id": submission.trace_id,
            "tenant": submission.tenant,
            "priority": submission.priority,
            "asked_priority": submission.asked_priority,
            "service_class": class_of(submission.priority, policy.classes).name,
            "skips_cache": submission.sampling.prompt_logprobs is not None,
            "prompt_tokens": request.prompt_tokens,
            "max_tokens": submission.max_tokens,
            "arrived_ns": submission.arrived_ns,
            "deadline_ns": submission.deadline_ns,
        }


def _end(request: Request, split: Split) -> dict[str, Any]:
    return {
        "prefix_hashes": _shortened(request.account.hashes[request.account.prompt_blocks :]),
        "outcome": str(request.outcome),
        "detail": request.detail,
        "admitted_ns": request.admitted_ns,
        "first_token_ns": request.first_token_ns,
        "ended_ns": request.ended_ns,
        "output_tokens": request.output_tokens,
        "cached_tokens": request.cached_tokens,
        "recomputed_tokens": request.recomputed_tokens,
        "preemptions": request.preemptions,
        "swaps": request.swaps,
        "spent_ns": split.spent_ns,
        "neighbour": split.neighbour,
    }


def _shortened(hashes: list[bytes]) -> bytes:
    """Without the veil, the audit would confirm a guessed prompt."""
    return _VEIL.digests(hashes, PREFIX_HASH_BYTES)


def _change(change: Change) -> dict[str, Any]:
    other = change.other.id if change.other else ""
    return change._asdict() | {"request": change.request.id, "other": other}
