"""From a step's logits to its tokens and logprobs. Only `Draws.wait` waits for the device.

Results are copied to the host as part of their step, so reading them never waits for a later one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvplane.dataplane.protocol.sampling import Logprobs
from kvplane.dataplane.runner.interface import Batch, SamplerState, StepOutput
from kvplane.dataplane.sampling.logits_processor import LogitsProcessor
from kvplane.kernels.interface import Kernels

SCORED_AT_ONCE = 128
"""Prompt tokens in one pass. The logits of a whole chunk could take gigabytes."""


class Scores(NamedTuple):
    """The logprobs of some rows. They have reached the host when their step has been waited for."""

    chosen: Tensor
    top_ids: Tensor
    top_logprobs: Tensor
    alternatives: list[int]  # how many each row wants

    def on_host(self) -> list[Logprobs]:
        columns = self.chosen.tolist(), self.top_ids.tolist(), self.top_logprobs.tolist()
        return [
            Logprobs(logprob=chosen, top_ids=ids[:count], top_logprobs=top[:count])
            for chosen, ids, top, count in zip(*columns, self.alternatives, strict=True)
        ]


@dataclass
class Draws:
    batch: Batch
    tokens: Tensor  # on the device, for each row that samples
    tokens_on_host: Tensor
    asking: list[int]  # the draws that want logprobs
    scores: Scores | None
    fence: Callable[[], None]

    def wait(self) -> StepOutput:
        """It waits even if nothing was drawn, since the engine times the step by it."""
        self.fence()
        logprobs = self.scores.on_host() if self.scores else []
        by_draw = dict(zip(self.asking, logprobs, strict=True))
        return StepOutput.of_draws(self.batch, self.tokens_on_host.tolist(), by_draw)


class Sampler:
    def __init__(self, kernels: Kernels, vocab_size: int) -> None:
        self._kernels = kernels
        self._processor = LogitsProcessor(kernels, vocab_size)

    def reserve(self, requests: int) -> None:
        """Make room on the device for the penalties of so many running requests."""
        self._processor.counts.reserve(requests)

    def draw(self, logits: Tensor, batch: Batch) -> Draws:
        """`logits` has a row for each row of the batch that samples, and is changed."""
        rows = zip(batch.sampling, batch.starts, batch.lengths, strict=True)
        positions = [start + length for how, start, length in rows if how is not None]
        settings = [how for how in batch.sampling if how is not None]
        states = _states_by_draw(batch)
        wanted = {draw: state.sampling.logprobs for draw, state in states.items()}
        asking = {draw: count for draw, count in wanted.items() if count is not None}
        if asking:
            index = self._kernels.upload(list(asking), np.int64)
            logprobs = logits.index_select(0, index).log_softmax(1)
        self._processor.apply(logits, states, positions)
        tokens = self._kernels.draw(logits, settings, positions)
        scores = self._scores(logprobs, tokens[index], list(asking.values())) if asking else None
        tokens_on_host = self._kernels.download(tokens)
        return Draws(
            batch=batch,
            tokens=tokens,
            tokens_on_host=tokens_on_host,
            asking=list(asking),
            scores=scores,
            fence=self._kernels.fence(),
        )

    def score(self, logits: Tensor, tokens: list[int], alternatives: list[int]) -> Scores:
        """The logprobs of given tokens, one for each row."""
        given = self._kernels.upload(tokens, np.int64)
        return self._scores(logits.log_softmax(1), given, alternatives)

    def _scores(self, logprobs: Tensor, tokens: Tensor, alternatives: list[int]) -> Scores:
        chosen = logprobs.gather(1, tokens.clamp(min=0)[:, None])[:, 0]
        top = logprobs.topk(min(max(alternatives), logprobs.shape[1]))
        return Scores(
            chosen=self._kernels.download(chosen),
            top_ids=self._kernels.download(top.indices),
            top_logprobs=self._kernels.download(top.values),
            alternatives=alternatives,
        )


def _states_by_draw(batch: Batch) -> dict[int, SamplerState]:
    if not batch.states:
        return {}
    samples = [how is not None for how in batch.sampling]
    draws = list(accumulate(samples))
    return {draws[row] - 1: state for row, state in batch.states.items() if samples[row]}
