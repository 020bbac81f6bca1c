"""A drafter that is right as often as it is told to be, and takes the time that its cost says."""

from collections.abc import Sequence
from typing import NamedTuple

from kvplane.contract.record.drafts import Draft
from kvplane.dataplane.engine.speculation import passes_made
from kvplane.dataplane.runner.interface import DraftAsk
from kvplane.tools.simulator.simulated_model import Guess, TimedModel

DEFAULT_ACCEPTANCE = 0.7

_WRONG = 2**31 - 1  # no model draws it
_64_BITS = 2**64 - 1


class Chances(NamedTuple):
    acceptance: float = DEFAULT_ACCEPTANCE  # that a token is right, if those before it are
    misses: float = 0.0  # that it proposes nothing
    overshoot: float = 1.0  # how much of what it is allowed past its right tokens it proposes

    def guess(self, ask: DraftAsk) -> Draft:
        """Luck goes by request and position, so drafts of any length meet the same text."""
        position = len(ask.tokens)
        if _luck(-ask.number, position) < self.misses:
            return Draft(drafted=0, accepted=0)
        right = 0
        while right < ask.most and _luck(ask.number, position + right) < self.acceptance:
            right += 1
        wrong = round(self.overshoot * (ask.most - right))
        return Draft(drafted=max(1, right + wrong), accepted=right)


def mixed(acceptances: Sequence[float], misses: float) -> Guess:
    """Each request has one of the acceptances, by chance, so that none goes with a class."""
    kinds = [Chances(acceptance, misses) for acceptance in acceptances]
    return lambda ask: kinds[int(_luck(ask.number, 0) * len(kinds))].guess(ask)


class SimulatedDrafter:
    def __init__(self, model: TimedModel, most_tokens: int, keeps_kv: bool, guess: Guess) -> None:
        self.most_tokens = most_tokens
        self.keeps_kv = keeps_kv
        self.tokens_read = 0
        self._model = model
        self._guess = guess

    def propose(self, asks: Sequence[DraftAsk]) -> list[list[int]]:
        drafts = [self._draft(ask) for ask in asks]
        passes = passes_made([ask.most for ask in asks], list(map(len, drafts)), self.keeps_kv)
        tokens = sum(passes)
        if self.keeps_kv:
            unread = sum(len(ask.tokens) - ask.read for ask in asks)
            self.tokens_read += unread
            tokens += unread - len(asks)  # a request's last token is part of the first pass
        self._model.spend_on_drafts(passes=max(passes), tokens=tokens)
        return drafts

    def forget(self, number: int) -> None:
        """It keeps nothing."""

    def _draft(self, ask: DraftAsk) -> list[int]:
        drafted, accepted = self._guess(ask)
        drafted = min(drafted, ask.most)
        positions = range(len(ask.tokens), len(ask.tokens) + min(accepted, drafted))
        right = [self._model.token(ask.sampling, position) for position in positions]
        return right + [_WRONG] * (drafted - len(right))


def _luck(number: int, position: int) -> float:
    """Even between 0 and 1, by SplitMix64's finaliser."""
    bits = ((number << 32) + position) * 0x9E3779B97F4A7C15 & _64_BITS
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _64_BITS
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _64_BITS
    return ((bits ^ bits >> 31) >> 11) / 2**53
