"""A batch's images as the kernels take them. Only worker 0 has pixels and the encoder's outputs."""

import math
from collections.abc import Callable, Sequence

from msgspec.structs import replace
from torch import Tensor

from kvplane.dataplane.protocol.images import ImageSpan
from kvplane.dataplane.runner.interface import Batch, RowImage
from kvplane.kernels.images import Span


def spans_of(batch: Batch, embed: Callable[[RowImage], Tensor] | None) -> dict[int, list[Span]]:
    """Without `embed`, images are embedded as zeros, which the workers' sum leaves out."""
    spans: dict[int, list[Span]] = {}
    for row, images in batch.images.items():
        for image in images:
            span = image.span
            reached = batch.reaches(row, span)
            if reached or span.grid:  # A grid shifts the positions of all that follows it.
                embeddings = embed(image) if reached and embed else None
                spans.setdefault(row, []).append(
                    Span(span.start, span.length, _sound_grid(span), embeddings)
                )
    return spans


def _sound_grid(span: ImageSpan) -> tuple[int, ...]:
    """The encoder fails the request of any other, whose positions then do not matter."""
    grid = span.grid
    return grid if len(grid) == 2 and grid[0] > 0 and math.prod(grid) == span.length else ()


def without_pixels(batch: Batch) -> dict[int, Sequence[RowImage]]:
    return {
        row: [RowImage(key, replace(span, inputs={})) for key, span in images]
        for row, images in batch.images.items()
    }
