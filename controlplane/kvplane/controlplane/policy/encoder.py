"""The encoder as a resource of a step: how far into its images each chunk may reach.

The images that a step reads must fit the encoder's cache together, and those that it encodes must
fit its budget. Nothing stays pinned between steps. So the first prefill by rank always finds room
for its next span, and no request can wait for an output that another holds.
"""

from typing import NamedTuple

from kvplane.contract.cost import PS_PER_NS
from kvplane.contract.settings import PolicySettings, by_priority, class_indexes
from kvplane.contract.snapshot import Snapshot, Span


class _Use(NamedTuple):
    images: frozenset[int] = frozenset()
    read: int = 0  # their tokens
    encoded: int = 0  # those of them that the step makes

    def with_span(self, span: Span) -> "_Use":
        if span.image in self.images:
            return self
        return _Use(
            images=self.images | {span.image},
            read=self.read + span.length,
            encoded=self.encoded + (0 if span.encoded else span.length),
        )


_NO_USE = _Use()


class Encoder:
    """In each method the row has `granted` tokens already, and the others follow them."""

    def __init__(self, snapshot: Snapshot, settings: PolicySettings) -> None:
        self._snapshot = snapshot
        self._use = _NO_USE
        self._spans: dict[int, list[Span]] = {}  # by row, with starts from its `computed`
        self._has_images = snapshot.has_images
        self._budget = _budget(snapshot, settings) if self._has_images else 0

    def next_span(self, row: int, granted: int) -> Span | None:
        """The span that the row's next token belongs to."""
        spans = self._reached(row, granted, 1)
        return spans[0] if spans else None

    def least(self, row: int, granted: int) -> int:
        """The fewest tokens that it can take."""
        span = self.next_span(row, granted) if self._snapshot.limits.whole_spans else None
        return span.end - granted if span else 1

    def whole(self, row: int, granted: int, tokens: int) -> int:
        """The most of these tokens that do not end inside a span that must stay whole."""
        spans = self._reached(row, granted, tokens) if self._snapshot.limits.whole_spans else []
        if spans and granted + tokens < spans[-1].end:
            return max(0, spans[-1].start - granted)
        return tokens

    def allows(self, row: int, granted: int, wanted: int) -> int:
        """How many of the tokens come before the first span that finds no room."""
        use = self._use
        for span in self._reached(row, granted, wanted):
            if span.image not in use.images and span.length > self._room(span, use):
                return max(0, span.start - granted)
            use = use.with_span(span)
        return self.whole(row, granted, wanted)

    def room_for(self, span: Span) -> int:
        return self._room(span, self._use)

    def encodes(self, row: int, granted: int, tokens: int) -> int:
        """The embedding tokens that these tokens add to the step's encoder call."""
        return self._use_with(row, granted, tokens).encoded - self._use.encoded

    def note(self, row: int, granted: int, tokens: int) -> None:
        self._use = self._use_with(row, granted, tokens)

    def unencoded(self, row: int, tokens: int) -> int:
        """How many spans of the row's chunk are not in the cache."""
        return sum(not span.encoded for span in self._reached(row, 0, tokens))

    def _use_with(self, row: int, granted: int, tokens: int) -> _Use:
        use = self._use
        for span in self._reached(row, granted, tokens):
            use = use.with_span(span)
        return use

    def _room(self, span: Span, use: _Use) -> int:
        limits = self._snapshot.limits
        in_cache = limits.encoder_cache - use.read
        if span.encoded:
            return in_cache
        # A span is one piece of work, so streams must bear the first whatever it takes.
        budget = self._budget if use.encoded else limits.encoder_budget
        return min(in_cache, max(0, budget - use.encoded))

    def _reached(self, row: int, granted: int, tokens: int) -> list[Span]:
        if not self._has_images or tokens <= 0:
            return []
        if row not in self._spans:
            snapshot = self._snapshot
            computed = snapshot.requests.computed.item(row)
            spans = snapshot.spans(row, snapshot.limits.max_num_batched_tokens + 1)
            self._spans[row] = [span._replace(start=span.start - computed) for span in spans]
        return [s for s in self._spans[row] if s.end > granted and s.start < granted + tokens]


def _budget(snapshot: Snapshot, settings: PolicySettings) -> int:
    """Beside streams, it is what takes no longer than the tightest of their TPOTs."""
    budget = snapshot.limits.encoder_budget
    priorities = snapshot.requests.priority[snapshot.decodes]
    if not len(priorities):
        return budget
    if not snapshot.cost.encode_ps:  # not measured yet
        return 0
    classes, _ = by_priority(settings.classes)
    indexes = set(class_indexes(priorities, settings.classes).tolist())
    tpot_ns: int = min(classes[index].tpot_ns for index in indexes)
    return min(budget, tpot_ns * PS_PER_NS // snapshot.cost.encode_ps)
