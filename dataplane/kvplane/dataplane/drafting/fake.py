"""The draft model under `--fake-step-ms`: it needs no weights, and only takes time."""

import time
from collections.abc import Sequence

from kvplane.dataplane.runner.fake_model import FakeModel
from kvplane.dataplane.runner.interface import DraftAsk

_PASSES_IN_A_STEP = 10
_WRONG_ONE_IN = 4


class FakeDraftModel:
    keeps_kv = False
    tokens_read = 0

    def __init__(self, target: FakeModel, most: int) -> None:
        self.most_tokens = most
        self._target = target

    def propose(self, asks: Sequence[DraftAsk]) -> list[list[int]]:
        passes = max((ask.most for ask in asks), default=0)
        time.sleep(passes * self._target.step_s / _PASSES_IN_A_STEP)
        return [self._draft(ask) for ask in asks]

    def forget(self, number: int) -> None:
        """It keeps nothing."""

    def _draft(self, ask: DraftAsk) -> list[int]:
        tokens = [ask.tokens[-1]]
        for position in range(len(ask.tokens), len(ask.tokens) + ask.most):
            is_wrong = hash((tokens[-1], position)) % _WRONG_ONE_IN == 0
            tokens.append(self._target.token_after(tokens[-1] + is_wrong, position))
        return tokens[1:]
