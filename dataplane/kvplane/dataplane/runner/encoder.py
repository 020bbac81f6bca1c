"""Runs the vision tower, and holds its outputs by key. The engine says what to make and to drop.

A span that cannot be encoded fails the rows that read it, and the engine then drops its key. Its
embeddings are not numbers, so that nobody gets an answer from the KV that was made of them.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from kvplane.dataplane.models.vision.config import PIXELS, Vision
from kvplane.dataplane.models.vision.towers import Inputs, Tower
from kvplane.dataplane.protocol.images import ImageSpan
from kvplane.dataplane.runner.interface import Batch, ImageKey, RowImage
from kvplane.kernels.host import usable_threads

log = logging.getLogger(__name__)


class Encoder:
    def __init__(self, vision: Vision, tower: Tower) -> None:
        self.outputs: dict[ImageKey, Tensor | None] = {}  # None for one that failed
        self._vision = vision
        self._tower = tower
        weight = next(tower.parameters())
        self._dtype = weight.dtype
        self._device = weight.device

    def update(self, forgets: Sequence[ImageKey], encodes: Sequence[RowImage]) -> None:
        for key in forgets:
            del self.outputs[key]
        calls: dict[Hashable, list[RowImage]] = defaultdict(list)
        for image in encodes:
            calls[self._tower.batch_key(image.span)].append(image)
        for images in calls.values():
            outputs = self._encode([image.span for image in images])
            self.outputs.update(zip((image.key for image in images), outputs, strict=True))

    def embeddings(self, image: RowImage) -> Tensor:
        if (output := self.outputs[image.key]) is not None:
            return output
        not_a_number = torch.tensor(torch.nan, device=self._device)
        return not_a_number.expand(image.span.length, self._vision.text_size)

    def failed_rows(self, batch: Batch) -> list[int]:
        """Those whose chunks read a span that could not be encoded."""
        return [
            row
            for row, images in batch.images.items()
            if any(self.outputs[it.key] is None for it in images if batch.reaches(row, it.span))
        ]

    def run_largest_call(self, tokens: int) -> None:
        """Of blank spans, each as long as it may be."""
        span = self._vision.blank(min(tokens, self._vision.most_tokens))
        if not self._vision.fault(span):  # or else the budget is too small for any image
            self._call([span] * math.ceil(tokens / span.length))

    def _encode(self, spans: Sequence[ImageSpan]) -> Sequence[Tensor | None]:
        try:
            fault = next(filter(None, map(self._vision.fault, spans)), "")
            if not fault:
                return self._call(spans)
        except (RuntimeError, MemoryError, ValueError, TypeError, IndexError) as error:
            fault = f"{type(error).__name__}: {error}"
        if len(spans) > 1:
            return [output for span in spans for output in self._encode([span])]
        log.warning("An image cannot be encoded, so its request fails. %s", fault)
        return [None]

    def _call(self, spans: Sequence[ImageSpan]) -> list[Tensor]:
        with torch.inference_mode(), _all_threads():
            tokens: Tensor = self._tower([self._inputs(span) for span in spans])
        if tokens.shape[1] != self._vision.text_size:
            raise ValueError(f"the tower gives {tokens.shape[1]} values for a token")
        # A view would keep the whole call's output in memory.
        return [part.clone() for part in torch.split(tokens, [span.length for span in spans])]

    def _inputs(self, span: ImageSpan) -> Inputs:
        return {
            name: torch.from_numpy(span.inputs[name].numpy()).to(
                self._device, self._dtype if name == PIXELS else torch.int64
            )
            for name in self._vision.shapes(span.length)
        }


@contextmanager
def _all_threads() -> Iterator[None]:
    """A back end with threads of its own leaves torch only one."""
    before = torch.get_num_threads()
    torch.set_num_threads(usable_threads())
    try:
        yield
    finally:
        torch.set_num_threads(before)
