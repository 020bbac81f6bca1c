"""The checker's own account of what a step asks of the encoder."""

from collections.abc import Iterable, Iterator

from kvplane.contract.plan import Plan
from kvplane.contract.settings import class_of
from kvplane.contract.snapshot import Snapshot, Span

Chunks = Iterable[tuple[int, int]]
"""Rows, each with the tokens that it computes."""


def span_at(snapshot: Snapshot, row: int, tokens: int) -> Span | None:
    """The span of the token that follows a chunk of `tokens`."""
    if not snapshot.has_images:
        return None
    position = snapshot.requests.computed[row] + tokens
    return next((span for span in snapshot.spans(row, tokens + 1) if span.end > position), None)


def next_piece(snapshot: Snapshot, row: int, tokens: int) -> int:
    """The fewest tokens by which a chunk of `tokens` can grow."""
    span = span_at(snapshot, row, tokens)
    if span is None or not snapshot.limits.whole_spans:
        return 1
    return span.end - int(snapshot.requests.computed[row]) - tokens


def read_by(snapshot: Snapshot, chunks: Chunks) -> dict[int, Span]:
    """A span of each image that the chunks reach into."""
    if not snapshot.has_images:
        return {}
    return {span.image: span for row, tokens in chunks for span in snapshot.spans(row, tokens)}


def encoded_tokens(spans: Iterable[Span]) -> int:
    return sum(span.length for span in spans if not span.encoded)


class EncoderAccount:
    """Of the chunks that have been added so far."""

    def __init__(self, snapshot: Snapshot, plan: Plan) -> None:
        self._snapshot = snapshot
        self._classes = plan.policy.classes
        self._read: dict[int, Span] = {}

    def add(self, row: int, tokens: int) -> None:
        self._read |= read_by(self._snapshot, [(row, tokens)])

    def room_for(self, span: Span) -> int:
        limits = self._snapshot.limits
        if span.image in self._read:
            return span.length
        room = [limits.encoder_cache - sum(each.length for each in self._read.values())]
        made = encoded_tokens(self._read.values())
        if not span.encoded:
            room.append((self._most_in_one_call() if made else limits.encoder_budget) - made)
        return max(0, min(room))

    def faults(self) -> Iterator[str]:
        made = [span for span in self._read.values() if not span.encoded]
        if len(made) > 1 and encoded_tokens(made) > self._most_in_one_call():
            yield f"{len(made)} spans are encoded, which pauses a stream for more than its TPOT"

    def _most_in_one_call(self) -> int:
        snapshot = self._snapshot
        encode_ps = snapshot.cost.encode_ps
        most = snapshot.limits.encoder_budget
        for priority in set(snapshot.requests.priority[snapshot.decodes].tolist()):
            tpot_ns = class_of(priority, self._classes).tpot_ns
            most = min(most, 1000 * tpot_ns // encode_ps if encode_ps else 0)
        return most
