"""From a step's logits to its tokens and logprobs. Only `Draws.wait` waits for the device."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvplane.dataplane.protocol.sampling import Logprobs
from kvplane.dataplane.runner.interface import Batch, SamplerState, StepOutput
from kvplane.dataplane.sampling.draw import sample
from kvplane.dataplane.sampling.steer import steer
from kvplane.dataplane.sampling.upload import upload

SCORED_AT_ONCE = 128
"""Prompt tokens in one pass. The logits of a whole chunk could take gigabytes."""


class Scores(NamedTuple):
    """The logprobs of some rows, on the device."""

    chosen: Tensor
    top_ids: Tensor
    top_logprobs: Tensor
    alternatives: list[int]  # how many each row wants

    @classmethod
    def of(cls, logprobs: Tensor, tokens: Tensor, alternatives: list[int]) -> "Scores":
        top = logprobs.topk(min(max(alternatives), logprobs.shape[1]))
        return cls(
            chosen=logprobs.gather(1, tokens.clamp(min=0)[:, None])[:, 0],
            top_ids=top.indices,
            top_logprobs=top.values,
            alternatives=alternatives,
        )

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
    asking: list[int]  # the draws that want logprobs
    scores: Scores | None

    def wait(self) -> StepOutput:
        logprobs = self.scores.on_host() if self.scores else []
        by_draw = dict(zip(self.asking, logprobs, strict=True))
        return StepOutput.of_draws(self.batch, self.tokens.tolist(), by_draw)


class Sampler:
    def draw(self, logits: Tensor, batch: Batch) -> Draws:
        """`logits` has a row for each row of the batch that samples, and is changed."""
        states = _states_by_draw(batch)
        wanted = {draw: state.sampling.logprobs for draw, state in states.items()}
        asking = {draw: count for draw, count in wanted.items() if count is not None}
        if asking:
            index = upload(list(asking), np.int64, logits.device)
            logprobs = logits.index_select(0, index).log_softmax(1)
        if states:
            steer(logits, states)
        rows = zip(batch.sampling, batch.starts, batch.lengths, strict=True)
        tokens = sample(logits, [(how, start + n) for how, start, n in rows if how is not None])
        scores = Scores.of(logprobs, tokens[index], list(asking.values())) if asking else None
        return Draws(batch=batch, tokens=tokens, asking=list(asking), scores=scores)

    def score(self, logits: Tensor, tokens: list[int], alternatives: list[int]) -> Scores:
        """The logprobs of given tokens, one for each row."""
        given = upload(tokens, np.int64, logits.device)
        return Scores.of(logits.log_softmax(1), given, alternatives)


def _states_by_draw(batch: Batch) -> dict[int, SamplerState]:
    if not batch.states:
        return {}
    samples = [how is not None for how in batch.sampling]
    draws = list(accumulate(samples))
    return {draws[row] - 1: state for row, state in batch.states.items() if samples[row]}
