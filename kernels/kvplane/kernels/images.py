"""What images change in a step: their tokens' embeddings, what those see, and RoPE's positions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

    from kvplane.kernels.layout import Indices

AXES = 3
"""Of a rotary position: time, row and column. Text has the same number on each."""


class Span(NamedTuple):
    """The tokens of one image in a request's prompt.

    With a grid, they all have the time at which the image begins, to which each adds its row and
    its column. The text after them goes on from the largest of those numbers, so an image of 3 by 4
    tokens takes 12 places in the cache and 4 rotary positions.
    """

    start: int
    length: int
    grid: tuple[int, ...] = ()  # rows and columns
    embeddings: Tensor | None = None  # a row for each token; None stands for zeros

    @property
    def end(self) -> int:
        return self.start + self.length


class Piece(NamedTuple):
    """The part of a span that a step computes."""

    tokens: slice  # of the step
    embeddings: Tensor | None

    def embed(self, out: Tensor, scale: float) -> None:
        rows = out[self.tokens]
        if self.embeddings is None:
            rows.zero_()
        else:
            assert self.embeddings.shape == rows.shape, "embeddings of another shape"
            rows.copy_(self.embeddings).mul_(scale)


@dataclass(frozen=True, slots=True)
class Images:
    pieces: tuple[Piece, ...]
    last_seen: Indices  # by token: the position of its piece's last token, or for text its own
    rotary_positions: Indices  # [tokens, AXES]
    cut: bool  # whether a chunk ends inside a span, which bidirectional attention does not allow

    @classmethod
    def of(
        cls, spans: Mapping[int, Sequence[Span]], positions: Indices, row_offsets: Indices
    ) -> Images:
        """`spans` go by row, and are in the prompt's order."""
        pieces = []
        last_seen = positions.copy()
        rotary = positions[:, None].repeat(AXES, axis=1)
        cut = False
        for row, own in spans.items():
            first_token, end_token = row_offsets[row : row + 2].tolist()
            start = int(positions[first_token])
            end = start + end_token - first_token
            to_token = first_token - start
            shift = 0
            for span in own:
                if span.start >= end:
                    break
                computed = range(max(span.start, start), min(span.end, end))
                if computed:
                    tokens = slice(computed.start + to_token, computed.stop + to_token)
                    within = slice(computed.start - span.start, computed.stop - span.start)
                    embeddings = None if span.embeddings is None else span.embeddings[within]
                    pieces.append(Piece(tokens=tokens, embeddings=embeddings))
                    last_seen[tokens] = computed[-1]
                    cut |= span.end > end
                    if span.grid:
                        rotary[tokens] = span.start - shift + _places_in_grid(span)[within]
                if span.grid:
                    saved = span.length - max(span.grid)
                    rotary[max(span.end, start) + to_token : end_token] -= saved
                    shift += saved
        return cls(pieces=tuple(pieces), last_seen=last_seen, rotary_positions=rotary, cut=cut)


def _places_in_grid(span: Span) -> Indices:
    rows, columns = span.grid
    assert rows * columns == span.length
    return np.indices((1, rows, columns), np.int32).reshape(AXES, -1).T
