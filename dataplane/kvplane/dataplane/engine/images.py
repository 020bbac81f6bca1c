"""Images: the spans that a snapshot shows, and those that a step encodes and reads."""

from collections.abc import Iterator

import numpy as np

from kvplane.contract.footprint import Column
from kvplane.contract.snapshot import NO_IMAGES, Images, columns
from kvplane.dataplane.engine.encoder_cache import EncoderCache
from kvplane.dataplane.engine.records.journal import Encoded
from kvplane.dataplane.engine.requests.request import Request
from kvplane.dataplane.engine.requests.table import RequestTable
from kvplane.dataplane.engine.step import Step
from kvplane.dataplane.runner.interface import ImageKey, RowImage


class Encoding:
    def __init__(self, table: RequestTable, cache_tokens: int) -> None:
        self._table = table
        self._cache = EncoderCache(cache_tokens)
        self._takes_images = cache_tokens > 0

    def spans(self, indexes: Column) -> Images:
        """A snapshot's table, for these requests. It has numbers in place of digests."""
        if not self._takes_images:
            return NO_IMAGES
        numbers: dict[ImageKey, int] = {}
        rows = []
        for number, (key, span) in self._ahead_of(indexes):
            image = numbers.setdefault(key, len(numbers))
            rows.append((number, span.start, span.length, image, key in self._cache))
        return Images(*columns(rows, len(Images._fields))) if rows else NO_IMAGES

    def prepare(self, step: Step) -> None:
        """Have the runner encode what the step's chunks reach into and it does not hold.

        That is what the plan says, unless a request has left since and its twin takes over.
        """
        batch = step.batch
        reached = [
            (step.requests[row], image)
            for row in step.grants.prefills
            for image in batch.images.get(row, ())
            if batch.reaches(row, image.span)
        ]
        if not reached:
            return
        by_tenant = [(request.submission.tenant, image) for request, image in reached]
        changes = self._cache.read(by_tenant, self._still_needed)
        batch.forgets = changes.forgets
        batch.encodes = changes.encodes
        first_readers = {image.key: request for request, image in reversed(reached)}
        step.encodes = [
            Encoded(request=first_readers[key], start=span.start, length=span.length)
            for key, span in changes.encodes
        ]
        batch.work = batch.work._replace(encoded=sum(each.length for each in step.encodes))

    def distrust(self, failed: Request) -> None:
        """An output of the encoder may be why it failed, so its images are encoded anew."""
        for image in failed.images:
            self._cache.drop(image.key)

    def _still_needed(self) -> Iterator[ImageKey]:
        """By residents, and then by those that wait."""
        table = self._table.columns
        live = table.number.nonzero()[0]
        in_order = live[np.lexsort((table.number[live], -table.resident[live]))]
        return (image.key for _, image in self._ahead_of(in_order[table.visible[in_order] > 0]))

    def _ahead_of(self, indexes: Column) -> Iterator[tuple[int, RowImage]]:
        """The spans that these requests have yet to compute past, with their requests' numbers."""
        table = self._table.columns
        indexes = indexes[table.images_end[indexes] > table.computed[indexes]]
        requests = self._table.requests(indexes)
        for request, computed in zip(requests, table.computed[indexes].tolist(), strict=True):
            for image in request.images:
                if image.span.end > computed:
                    yield request.number, image
