"""Drafts with a small model that has the target's tokenizer.

It draws with the request's own settings and noise, so it agrees with the target wherever their
distributions are close, also at a high temperature. It reads a request only when it is asked for a
draft. An image is so many placeholder tokens to it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch.nn import functional

from kvplane.contract.footprint import Footprint
from kvplane.dataplane.drafting.side_pool import Digests, SidePool
from kvplane.dataplane.runner.interface import NO_TOKEN, Batch, DraftAsk
from kvplane.dataplane.runner.worker import Worker
from kvplane.dataplane.sampling.lookahead import Lookahead
from kvplane.dataplane.sampling.sampler import Guess, Sampler

LEAST_CHANCE = 0.25
"""A draft ends once the model gives the whole of it less. One more pass would seldom pay."""

_READ_TOGETHER = 32  # tokens of a request; one that lags further first catches up alone


@dataclass(slots=True, kw_only=True)
class _Line:
    """One request's draft, as it grows."""

    ask: DraftAsk
    most: int
    digests: Digests
    hosts: NDArray[np.int32]
    block_table: Sequence[int]
    lookahead: Lookahead | None
    read: int = 0  # its tokens that have KV, the guessed ones included
    draft: list[int] = field(default_factory=list)
    chance: float = 1.0

    @property
    def length(self) -> int:
        return len(self.ask.tokens) + len(self.draft)

    def tokens(self, start: int, end: int) -> list[int]:
        guessed = self.draft[max(0, start - len(self.ask.tokens)) :]
        return [*self.ask.tokens[start:end], *guessed][: end - start]

    def take(self, guess: Guess) -> bool:
        """Say whether the draft goes on."""
        if guess.token == NO_TOKEN:
            return False
        self.draft.append(guess.token)
        self.digests.extend([guess.token])
        self.chance *= guess.chance
        if len(self.draft) == self.most or self.chance < LEAST_CHANCE:
            return False
        return self.lookahead is None or self.lookahead.take(guess.token)


class DraftModel:
    keeps_kv = True

    def __init__(self, worker: Worker, target: Footprint, sampler: Sampler, most: int) -> None:
        """`sampler` is the target's."""
        self.most_tokens = most
        self.tokens_read = 0
        self._worker = worker
        self._target = target
        self._sampler = sampler
        self._context = worker.whole.longest_context
        self._digests: dict[int, Digests] = {}

    def allocate(self, kv_blocks: int) -> None:
        self._pool = SidePool(self._target, kv_blocks, len(self._worker.footprint.windows))
        self._worker.allocate(self._pool.size)
        blank = self._pool.blank
        self._worker.write_blocks(blank, bytes(len(self._worker.read_blocks(blank))))

    def warm_up(self, tokens: int, rows: int, context: int) -> None:
        self._pass_tokens = tokens
        self._worker.warm_up(tokens, rows, context)

    def propose(self, asks: Sequence[DraftAsk]) -> list[list[int]]:
        lines = [self._line(ask) for ask in asks]
        growing = [line for line in lines if line.most > 0]
        for line in growing:
            self._catch_up(line, min(_READ_TOGETHER, self._pass_tokens // len(growing)))
        while growing:
            guesses = zip(growing, self._guess(growing), strict=True)
            growing = [line for line, guess in guesses if line.take(guess)]
        for line in lines:
            del line.digests.values[len(line.ask.tokens) :]
        return [line.draft for line in lines]

    def forget(self, number: int) -> None:
        self._digests.pop(number, None)

    def _line(self, ask: DraftAsk) -> _Line:
        if ask.number not in self._digests:
            self._digests[ask.number] = Digests(ask.scope)
        digests = self._digests[ask.number]
        digests.extend(ask.tokens[len(digests.values) :])
        hosts = self._pool.hosts(ask.block_table)
        return _Line(
            ask=ask,
            most=min(ask.most, self._context - len(ask.tokens) + 1),
            digests=digests,
            hosts=hosts,
            block_table=self._pool.block_table(hosts),
            lookahead=Lookahead(ask.state, len(ask.tokens)) if ask.state else None,
        )

    def _catch_up(self, line: _Line, most_left: int) -> None:
        """One request after the other, so that a prefix which they share is read once."""
        line.read = self._pool.first_unread(line.hosts, line.digests)
        self.tokens_read += line.length - line.read
        while line.length - line.read > most_left:
            batch = Batch(scored=[])
            self._add(batch, line, min(line.read + self._pass_tokens, line.length - 1))
            self._worker.logits(batch)

    def _guess(self, lines: list[_Line]) -> list[Guess]:
        batch = Batch()
        for line in lines:
            self._add(batch, line, line.length)
        logits = self._worker.logits(batch)
        # Either vocabulary may be padded further. A negative padding cuts.
        if padding := self._sampler.vocab_size - logits.shape[1]:
            logits = functional.pad(logits, (0, padding), value=-math.inf)
        return self._sampler.guess(
            logits,
            [line.ask.sampling for line in lines],
            [line.length for line in lines],
            {row: line.lookahead.prospect for row, line in enumerate(lines) if line.lookahead},
        )

    def _add(self, batch: Batch, line: _Line, end: int) -> None:
        """Have a pass read a request's tokens up to `end`."""
        known = self._worker.whole.vocab_size
        tokens = [token if token < known else 0 for token in line.tokens(line.read, end)]
        batch.add(tokens, line.read, line.block_table, line.ask.sampling)
        self._pool.note_read(line.hosts, line.digests, line.read, end)
        line.read = end
