"""From a batch to its tokens and logprobs. Nothing waits for the device before `collect`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, compress
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvplane.dataplane.protocol.sampling import Logprobs
from kvplane.dataplane.runner.interface import Batch, SamplerState
from kvplane.dataplane.sampling.draw import sample
from kvplane.dataplane.sampling.steer import steer
from kvplane.dataplane.sampling.upload import upload

Forward = Callable[[Batch], Tensor]
"""Runs a batch. The logits are good until the next call, and may be changed."""

SCORED_AT_ONCE = 128
"""Prompt tokens in one pass. The logits of a whole chunk could take gigabytes."""


class _Scores(NamedTuple):
    chosen: Tensor
    top_ids: Tensor
    top_logprobs: Tensor

    @classmethod
    def of(cls, logprobs: Tensor, tokens: Tensor, alternatives: int) -> "_Scores":
        top = logprobs.topk(min(alternatives, logprobs.shape[1]))
        return cls(logprobs.gather(1, tokens.clamp(min=0)[:, None])[:, 0], top.indices, top.values)

    def on_host(self) -> Iterator[Logprobs]:
        return map(Logprobs, *(tensor.tolist() for tensor in self))


class _Scoring:
    """One pass over stretches of prompts."""

    def __init__(self) -> None:
        self.batch, self.tables = Batch(), list[Sequence[int]]()
        self.scored: list[int] = []  # and for each of these:
        self.following: list[int] = []
        self.owners: list[SamplerState] = []

    @property
    def full(self) -> bool:
        return len(self.batch.token_ids) == SCORED_AT_ONCE

    def add(self, steering: SamplerState, table: Sequence[int], start: int, end: int) -> int:
        """Take as much of a stretch as there is room for, and return where that ends."""
        batch, offset = self.batch, len(self.batch.token_ids) - start
        end = min(end, SCORED_AT_ONCE - offset)
        batch.token_ids += steering.tokens[start:end]
        batch.starts.append(start)
        batch.lengths.append(end - start)
        batch.sampling.append(None)
        self.tables.append(table)
        first = max(start, len(steering.prompt_logprobs or ()))  # later after an eviction
        self.scored += range(offset + first, offset + end)
        self.following += steering.tokens[first + 1 : end + 1]
        self.owners += [steering] * (end - first)
        return end


class Sampler:
    def __init__(self) -> None:
        self._tokens: Tensor | None = None
        self._outputs: tuple[list[SamplerState], _Scores] | None = None
        self._prompts: list[tuple[list[SamplerState], _Scores]] = []

    def submit(self, batch: Batch, forward: Forward) -> None:
        steering = {}  # by row of the logits
        if batch.steering:
            yields = [how is not None for how in batch.sampling]
            places = list(accumulate(yields))
            steering = {places[row] - 1: s for row, s in batch.steering.items() if yields[row]}
            batch = self._score_prompts(batch, forward)
        rows = zip(batch.sampling, batch.starts, batch.lengths, strict=True)
        draws = [(how, start + length) for how, start, length in rows if how is not None]
        logits = forward(batch)
        if asking := {row: s for row, s in steering.items() if s.sampling.logprobs is not None}:
            index = upload(list(asking), np.int64, logits.device)
            logprobs = logits.index_select(0, index).log_softmax(1)
        if steering:
            steer(logits, steering)
        self._tokens = sample(logits, draws)
        if asking:
            most = max(s.sampling.logprobs or 0 for s in asking.values())
            self._outputs = list(asking.values()), _Scores.of(logprobs, self._tokens[index], most)

    def collect(self) -> list[int]:
        assert self._tokens is not None, "collect without submit"
        tokens = self._tokens.tolist()
        if self._outputs:
            for steering, logprobs in zip(
                self._outputs[0], self._outputs[1].on_host(), strict=True
            ):
                steering.logprobs = _cut(logprobs, steering.sampling.logprobs)
        for owners, scores in self._prompts:
            for steering, logprobs in zip(owners, scores.on_host(), strict=True):
                assert steering.prompt_logprobs is not None
                steering.prompt_logprobs.append(_cut(logprobs, steering.sampling.prompt_logprobs))
        self._tokens, self._outputs, self._prompts = None, None, []
        return tokens

    def _score_prompts(self, batch: Batch, forward: Forward) -> Batch:
        """Run the prompt tokens whose logits are asked for. Return what is left of the batch."""
        starts, lengths, token_ids = batch.starts.copy(), batch.lengths.copy(), batch.token_ids
        offsets, scoring = [0, *accumulate(lengths)], _Scoring()
        for row, steering in sorted(batch.steering.items(), reverse=True):
            start = starts[row]
            end = min(start + lengths[row], steering.prompt_tokens - 1)
            if steering.prompt_logprobs is None or len(steering.prompt_logprobs) >= end:
                continue
            token_ids = token_ids[: offsets[row]] + token_ids[offsets[row] + end - start :]
            starts[row], lengths[row] = end, lengths[row] - (end - start)
            while start < end:
                start = scoring.add(steering, batch.block_tables[row], start, end)
                if scoring.full:
                    self._score(scoring, forward)
                    scoring = _Scoring()
        self._score(scoring, forward)
        return replace(
            batch,
            token_ids=token_ids,
            starts=list(compress(starts, lengths)),
            lengths=list(filter(None, lengths)),
            block_tables=list(compress(batch.block_tables, lengths)),
            sampling=list(compress(batch.sampling, lengths)),
            steering={},
        )

    def _score(self, scoring: _Scoring, forward: Forward) -> None:
        if not scoring.batch.lengths:
            return
        logits = forward(replace(scoring.batch, block_tables=scoring.tables, scored=scoring.scored))
        if scoring.owners:
            following = upload(scoring.following, np.int64, logits.device)
            most = max(steering.sampling.prompt_logprobs or 0 for steering in scoring.owners)
            self._prompts.append(
                (scoring.owners, _Scores.of(logits.log_softmax(1), following, most))
            )


def _cut(logprobs: Logprobs, alternatives: int | None) -> Logprobs:
    del logprobs.top_ids[alternatives:], logprobs.top_logprobs[alternatives:]
    return logprobs
