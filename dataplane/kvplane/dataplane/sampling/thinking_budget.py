"""Closes a thought that has spent its budget, by allowing no token but its closing."""

import math

from llguidance import LLTokenizer

from kvplane.dataplane.protocol.sampling import ThinkingBudget
from kvplane.dataplane.runner.interface import Grammar
from kvplane.dataplane.sampling.lookahead import allows
from kvplane.dataplane.text.pieces import Thought
from kvplane.dataplane.text.thought_formats import REASONING_PARSERS
from kvplane.dataplane.text.turn_parser import TurnParser


class BudgetedGrammar:
    """It counts with the front end's parser, so `reasoning_tokens` agrees with the budget."""

    def __init__(
        self, budget: ThinkingBudget, grammar: Grammar | None, tokenizer: LLTokenizer
    ) -> None:
        self._budget = budget
        self._grammar = grammar
        self._tokenizer = tokenizer
        self._parser = TurnParser(REASONING_PARSERS[budget.parser], opened=budget.opened)
        self._answering = False
        self._closed = 0  # how much of the closing the latest tokens are

    @property
    def complete(self) -> bool:
        return self._grammar.complete if self._grammar else False

    @property
    def fault(self) -> str:
        return self._grammar.fault if self._grammar else ""

    def allowed(self) -> bytes:
        mask = self._grammar.allowed() if self._grammar else b""
        if self._answering or not self._parser.thinking or self._tokens_left > 0:
            return mask
        token = self._budget.closing[self._closed]
        if not allows(mask, token):
            return mask  # as in the middle of a character
        return (1 << token).to_bytes(self._tokenizer.vocab_size // 8 + 1, "little")

    def take(self, token: int) -> None:
        if self._grammar:
            self._grammar.take(token)
        if self._answering:
            return
        pieces = self._parser.push(self._tokenizer.decode_str([token]))
        self._answering = not all(isinstance(piece, Thought) for piece in pieces)
        closing = self._budget.closing
        follows = self._closed + 1 if token == closing[self._closed] else int(token == closing[0])
        self._closed = follows % len(closing)

    def ahead(self) -> Grammar:
        grammar = self._grammar.ahead() if self._grammar else None
        return _WithinBudget(grammar, math.inf if self._answering else self._tokens_left)

    @property
    def _tokens_left(self) -> int:
        return self._budget.tokens - self._parser.thought_tokens - self._parser.doubtful_tokens


class _WithinBudget:
    """Looks ahead for as long as the budget cannot run out, whatever the tokens are.

    To go further it would need a copy of the parser, which is a generator.
    """

    def __init__(self, grammar: Grammar | None, tokens_left: float) -> None:
        self._grammar = grammar
        self._tokens_left = tokens_left

    @property
    def complete(self) -> bool:
        return self._grammar.complete if self._grammar else False

    @property
    def fault(self) -> str:
        if self._tokens_left <= 0:
            return "the thinking budget may be spent"
        return self._grammar.fault if self._grammar else ""

    def allowed(self) -> bytes:
        return self._grammar.allowed() if self._grammar else b""

    def take(self, token: int) -> None:
        self._tokens_left -= 1
        if self._grammar:
            self._grammar.take(token)

    def ahead(self) -> Grammar:
        return _WithinBudget(self._grammar.ahead() if self._grammar else None, self._tokens_left)
