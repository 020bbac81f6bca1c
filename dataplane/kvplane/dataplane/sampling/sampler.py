"""From a step's logits to its tokens and logprobs. A step waits only in `Draws.wait`.

Results are copied to the host as part of their step, so reading them never waits for a later one.

A draft is verified by exact match. Each of its positions gets the draw that a plain step would make
there if the draft were right so far, so the output does not depend on what was drafted.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvplane.dataplane.protocol.sampling import Logprobs, SamplingParams
from kvplane.dataplane.runner.interface import Batch, StepOutput
from kvplane.dataplane.sampling.logits_processor import LogitsProcessor
from kvplane.dataplane.sampling.lookahead import Prospect, along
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
    tokens: Tensor  # on the device, for each token that the batch wants
    tokens_on_host: Tensor
    asking: list[int]  # the draws that want logprobs
    checked: dict[int, int]  # as in `StepOutput.of_draws`
    scores: Scores | None
    fence: Callable[[], None]

    def wait(self) -> StepOutput:
        """It waits even if nothing was drawn, since the engine times the step by it."""
        self.fence()
        logprobs = self.scores.on_host() if self.scores else []
        by_draw = dict(zip(self.asking, logprobs, strict=True))
        return StepOutput.of_draws(self.batch, self.tokens_on_host.tolist(), by_draw, self.checked)


class Guess(NamedTuple):
    token: int
    chance: float  # that the model which guessed gives it


class Sampler:
    def __init__(self, kernels: Kernels, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self._kernels = kernels
        self._processor = LogitsProcessor(kernels, vocab_size)

    def reserve(self, requests: int) -> None:
        """Make room on the device for the penalties of so many running requests."""
        self._processor.counts.reserve(requests)

    def draw(self, logits: Tensor, batch: Batch) -> Draws:
        """`logits` has a row for each token that the batch wants, and is changed."""
        settings, positions = _settings_and_positions(batch)
        prospects, checked = _prospects(batch)
        wanted = {draw: each.state.sampling.logprobs for draw, each in prospects.items()}
        asking = {draw: count for draw, count in wanted.items() if count is not None}
        if asking:
            index = self._kernels.upload(list(asking), np.int64)
            logprobs = logits.index_select(0, index).log_softmax(1)
        self._processor.apply(logits, prospects)
        tokens = self._kernels.draw(logits, settings, positions)
        scores = self._scores(logprobs, tokens[index], list(asking.values())) if asking else None
        tokens_on_host = self._kernels.download(tokens)
        return Draws(
            batch=batch,
            tokens=tokens,
            tokens_on_host=tokens_on_host,
            asking=list(asking),
            checked=checked,
            scores=scores,
            fence=self._kernels.fence(),
        )

    def guess(
        self,
        logits: Tensor,
        settings: list[SamplingParams],
        positions: list[int],
        prospects: dict[int, Prospect],
    ) -> list[Guess]:
        """Draw from a draft model's logits as the target will from its own, and wait for it."""
        self._processor.apply(logits, prospects)
        tokens = self._kernels.draw(logits, settings, positions)
        chances = logits.softmax(1).gather(1, tokens.clamp(min=0)[:, None])[:, 0]
        on_host = [self._kernels.download(each) for each in (tokens, chances)]
        wait = self._kernels.fence()
        wait()
        return list(map(Guess, on_host[0].tolist(), on_host[1].tolist()))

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


def _settings_and_positions(batch: Batch) -> tuple[list[SamplingParams], list[int]]:
    """For each draw."""
    rows = zip(batch.sampling, batch.starts, batch.lengths, strict=True)
    if not batch.drafts:
        positions = [start + length for how, start, length in rows if how is not None]
        return [how for how in batch.sampling if how is not None], positions
    settings = []
    positions = []
    for row, (how, start, length) in enumerate(rows):
        if how is not None:
            draft = batch.drafts.get(row, 0)
            settings += [how] * (draft + 1)
            positions += range(start + length - draft, start + length + 1)
    return settings, positions


def _prospects(batch: Batch) -> tuple[dict[int, Prospect], dict[int, int]]:
    """By draw, for the rows that have a state. And by row, how much of its draft they cover."""
    prospects: dict[int, Prospect] = {}
    checked: dict[int, int] = {}
    if not batch.states:
        return prospects, checked
    drafts = batch.drafted()
    first = 0
    for row, how in enumerate(batch.sampling):
        if how is None:
            continue
        draft = drafts.get(row, [])
        if state := batch.states.get(row):
            own = along(state, batch.starts[row] + batch.lengths[row] - len(draft), draft)
            prospects.update(enumerate(own, first))
            checked[row] = len(own) - 1
        first += len(draft) + 1
    return prospects, checked
