"""Cuts a batch that wants prompt logprobs into passes whose logits fit in memory."""

from dataclasses import dataclass, field
from itertools import accumulate

from kvplane.dataplane.runner.interface import Batch
from kvplane.dataplane.sampling.sampler import SCORED_AT_ONCE


@dataclass
class PromptPass:
    batch: Batch = field(default_factory=lambda: Batch(scored=[]))
    # For each token whose logits the batch wants:
    rows: list[int] = field(default_factory=list)  # of the batch that was cut
    following: list[int] = field(default_factory=list)
    alternatives: list[int] = field(default_factory=list)


def split_off_prompts(batch: Batch, *, whole_spans: bool = False) -> tuple[list[PromptPass], Batch]:
    """The passes over the prompt stretches, and what is left of the batch to run after them.

    With `whole_spans`, a pass that would end inside an image runs on to that image's end, and the
    next one computes those tokens again. Only models with no recurrent state have such images.
    """
    if not batch.prompt_stretches:
        return [], batch
    passes, rest = [PromptPass()], Batch()
    for row, offset in enumerate(accumulate(batch.lengths[:-1], initial=0)):
        start = batch.starts[row]
        left = range(offset, offset + batch.lengths[row])
        stretch = batch.prompt_stretches.get(row)
        while stretch and start < (end := stretch.first + len(stretch.following)):
            if len(passes[-1].batch.token_ids) >= SCORED_AT_ONCE:
                passes.append(PromptPass())
            current = passes[-1]
            taken = len(current.batch.token_ids)
            count = min(end - start, SCORED_AT_ONCE - taken)
            # After an eviction, the tokens before the stretch are computed but not scored again.
            positions = range(max(start, stretch.first), start + count)
            assert current.batch.scored is not None
            current.batch.scored += [taken + position - start for position in positions]
            current.rows += [row] * len(positions)
            current.following += [stretch.following[at - stretch.first] for at in positions]
            current.alternatives += [stretch.alternatives] * len(positions)
            computed = _end_of_span(batch, row, start + count) - start if whole_spans else count
            _copy(batch, row, left[:computed], start, into=current.batch, samples=False)
            start += count
            left = left[count:]
        if row in batch.drafts:
            rest.drafts[len(rest.lengths)] = batch.drafts[row]
        if left:
            _copy(batch, row, left, start, into=rest, samples=True)
    return passes, rest


def _end_of_span(batch: Batch, row: int, position: int) -> int:
    """The end of the span that a cut at the position would part, or else the position."""
    spans = (image.span for image in batch.images.get(row, ()))
    return next((span.end for span in spans if span.start < position < span.end), position)


def _copy(batch: Batch, row: int, part: range, start: int, into: Batch, samples: bool) -> None:
    """Add a part of a row to another batch. `part` has indexes in `token_ids`."""
    shift = len(into.token_ids) - part.start
    into.checkpoints |= {at + shift: table for at, table in batch.checkpoints.items() if at in part}
    if row in batch.images:
        into.images[len(into.starts)] = batch.images[row]
    into.add(
        tokens=batch.token_ids[part.start : part.stop],
        start=start,
        table=batch.block_tables[row],
        sampling=batch.sampling[row] if samples else None,
        state_table=batch.state_tables[row] if batch.state_tables else (),
    )
