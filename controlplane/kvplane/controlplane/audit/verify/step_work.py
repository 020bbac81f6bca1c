"""Checks of what steps did besides their grants: is each draft and each encoding in the plan?"""

from collections import Counter
from collections.abc import Iterator

from kvplane.contract.plan import Plan
from kvplane.contract.record.drafts import read_drafts
from kvplane.contract.snapshot import Snapshot
from kvplane.v1 import record_pb2

_TOTALS = ("drafted_tokens", "accepted_tokens", "encoded_tokens")


class StepWork:
    """Follows a stretch of one epoch's entries that has no gap."""

    def __init__(self) -> None:
        self._decided: tuple[Snapshot, Plan] | None = None  # the plan in force
        self._totals: dict[int, Counter[str]] = {}  # by number, of those that were seen to arrive

    def faults(
        self, entry: record_pb2.Entry, decided: tuple[Snapshot, Plan] | None
    ) -> Iterator[str]:
        self._decided = decided or self._decided
        for arrival in entry.arrivals:
            self._totals[arrival.number] = Counter()
        step = entry.step
        if step.HasField("drafts") or step.encodes:
            self._add_up(step)
            if self._decided:
                for fault in _unplanned(step, *self._decided):
                    yield f"step {step.number}: {fault}"
        for end in entry.ends:
            if (totals := self._totals.pop(end.number, None)) is None:
                continue
            for name in _TOTALS:
                if totals[name] != (stated := getattr(end, name)):
                    yield f"request {end.id} has {stated} {name}, and its steps have {totals[name]}"

    def _add_up(self, step: record_pb2.Step) -> None:
        for number, (drafted, accepted) in read_drafts(step).items():
            if (totals := self._totals.get(number)) is not None:
                totals["drafted_tokens"] += drafted
                totals["accepted_tokens"] += accepted
        for encode in step.encodes:
            if (totals := self._totals.get(encode.number)) is not None:
                totals["encoded_tokens"] += encode.length


def _unplanned(step: record_pb2.Step, snapshot: Snapshot, plan: Plan) -> Iterator[str]:
    allowed = dict(zip(snapshot.requests.number.tolist(), plan.rows.draft.tolist(), strict=False))
    for number, (drafted, accepted) in read_drafts(step).items():
        most = allowed.get(number, 0)
        if not 0 < drafted <= most:
            yield f"request {number} drafts {drafted} tokens, and its plan allows {most}"
        elif not 0 <= accepted <= drafted:
            yield f"request {number} accepts {accepted} of {drafted} drafted tokens"
    for encode in step.encodes:
        row = snapshot.row_of(encode.number) if step.number == snapshot.step else None
        spans = [] if row is None else snapshot.spans(row, plan.rows.tokens[row])
        planned = ((span.start, span.length) for span in spans if not span.encoded)
        if (encode.start, encode.length) not in planned:
            yield f"no plan encodes the span at {encode.start} of request {encode.number}"
