"""The request table: the live requests as columns, kept current so a snapshot is one gather."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from kvplane.contract.footprint import Column
from kvplane.dataplane.engine.requests.request import Request
from kvplane.dataplane.kv.ledger import Holding


class Columns(NamedTuple):
    number: Column  # 0 where no live request is
    priority: Column
    class_priority: Column
    share: Column
    prompt: Column
    borrowed: Column  # tokens of its prompt that an earlier request computes
    known: Column  # counts the tokens that prepared steps are yet to give
    arrived_ns: Column
    max_tokens: Column
    computed: Column
    swapped: Column
    shared_run: Column
    shared_blocks: Column
    started: Column  # whether it has ever held KV
    resident: Column
    first_token_ns: Column  # an estimate, while that token is being computed
    late: Column
    has_sampler_state: Column
    image_tokens: Column  # of its prompt
    images_end: Column  # of its last span; 0 if it has none
    visible: Column  # whether it runs, or is in its queue's window
    verdict_code: Column  # its latest verdict and reason, as the journal codes them
    last_token: Column  # of its output; negative while on the device, as in a Batch
    drafter_read: Column  # tokens that a drafter with KV has been through since its admission
    # acceptance.py keeps these. The first three are in thousandths.
    draft_successes: Column
    draft_trials: Column
    draft_misses: Column
    asked_until: Column  # `known`, after the last step for which the drafter was asked


def to_encode(table: Columns, indexes: Column, start: Column) -> Column:
    """About how many image tokens these requests have from `start` on."""
    tokens: Column = np.clip(table.images_end[indexes] - start, 0, table.image_tokens[indexes])
    return tokens


class RequestTable:
    """Until it ends, a request has an index, which is its place in every column."""

    def __init__(self) -> None:
        self._cells = np.zeros((len(Columns._fields), 0), np.int64)
        self._requests = np.zeros(0, object)
        self._free: list[int] = []
        self.columns = Columns(*self._cells)

    def add(self, request: Request) -> int:
        if not self._free:
            self._grow()
        index = self._free.pop()
        self._requests[index] = request
        self._cells[:, index] = 0
        columns = self.columns
        columns.number[index] = request.number
        columns.priority[index] = request.submission.priority
        columns.class_priority[index] = request.class_priority
        columns.share[index] = request.share
        columns.prompt[index] = request.prompt_tokens
        columns.known[index] = len(request.tokens)
        columns.arrived_ns[index] = request.submission.arrived_ns
        columns.max_tokens[index] = request.submission.max_tokens
        columns.has_sampler_state[index] = request.sampler_state is not None
        if spans := request.submission.images:
            columns.image_tokens[index] = sum(span.length for span in spans)
            columns.images_end[index] = spans[-1].end
        if (submission := request.submission).output:
            columns.first_token_ns[index] = submission.first_token_ns or submission.arrived_ns
            columns.last_token[index] = request.tokens[-1]
        return index

    def retire(self, index: int) -> None:
        """No snapshot or plan has it any more, but a prepared step may need its last token."""
        self.columns.number[index] = 0
        self.columns.visible[index] = False

    def remove(self, index: int) -> None:
        self._requests[index] = None
        self._free.append(index)

    def set_holding(self, index: int, holding: Holding) -> None:
        self.columns.computed[index] = holding.computed
        self.columns.swapped[index] = holding.swapped
        self.columns.shared_run[index] = holding.shared_run
        self.columns.shared_blocks[index] = holding.shared_blocks

    def requests(self, indexes: Column) -> list[Request]:
        found: list[Request] = self._requests[indexes].tolist()
        return found

    def gather(self, but: Iterable[Column]) -> tuple[Column, Columns]:
        """The indexes of the visible requests in order of submission, and a copy of their cells."""
        shown = self.columns.visible > 0
        for left_out in but:
            shown[left_out] = False
        indexes = shown.nonzero()[0]
        indexes = indexes[self.columns.number[indexes].argsort()]
        return indexes, Columns(*self._cells.take(indexes, axis=1))

    def _grow(self) -> None:
        size = len(self._requests)
        more = max(64, size)
        self._cells = np.pad(self._cells, ((0, 0), (0, more)))
        self._requests = np.pad(self._requests, (0, more))
        self._free = list(reversed(range(size, size + more)))
        self.columns = Columns(*self._cells)
