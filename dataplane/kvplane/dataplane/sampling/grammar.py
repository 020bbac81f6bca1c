"""Structured output through llguidance. This module needs no torch."""

import threading
from collections import OrderedDict
from functools import partial

from llguidance import LLMatcher, LLTokenizer

from kvplane.dataplane.protocol.sampling import ThinkingBudget
from kvplane.dataplane.runner.interface import Grammar, GrammarError
from kvplane.dataplane.sampling.added_tokens import with_ids_for_names
from kvplane.dataplane.sampling.grammar_trials import Tokens, Trials, compile_grammar, fault_of
from kvplane.dataplane.sampling.lenient import loosened
from kvplane.dataplane.sampling.thinking_budget import BudgetedGrammar

__all__ = ["Grammars", "Matcher", "Tokens"]

_GRAMMARS_KEPT = 32


class Matcher:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    @property
    def fault(self) -> str:
        return fault_of(self._matcher)

    def allowed(self) -> bytes:
        return self._matcher.compute_bitmask()

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy())

    def ahead(self) -> "Matcher":
        """Not every grammar can be rolled back, and none can once it has a fault."""
        return self.copy()


class Grammars:
    def __init__(self, tokens: Tokens) -> None:
        """This holds the interpreter lock for long, so it belongs before the first request."""
        self._lock = threading.Lock()
        self._compiled: OrderedDict[str, LLMatcher | str] = OrderedDict()  # or its fault
        self._trials = Trials(tokens)
        self._tags = tokens.tags()
        self._tokenizer: LLTokenizer | str
        try:
            self._tokenizer = tokens.load()
        except ValueError as error:
            self._tokenizer = f"this model's tokenizer allows no structured output ({error})"

    def known(self, grammar: str) -> Matcher | None:
        """A matcher at once, if the grammar has been compiled."""
        with self._lock:
            compiled = self._compiled.get(grammar)
            if compiled is None:
                return None
            self._compiled.move_to_end(grammar)
        if isinstance(compiled, str):
            raise GrammarError(compiled)
        return Matcher(compiled.deep_copy())

    def matcher(self, grammar: str, abandoned: threading.Event | None = None) -> Matcher:
        """It may take seconds, without the interpreter lock. Several threads may call it.

        It raises OSError if the machine fails it, and CancelledError soon after `abandoned` is set.
        """
        while (matcher := self.known(grammar)) is None:
            compiled = self._compile(grammar, abandoned or threading.Event())
            with self._lock:
                self._compiled[grammar] = compiled
                if len(self._compiled) > _GRAMMARS_KEPT:
                    self._compiled.popitem(last=False)
        return matcher

    def budgeted(self, grammar: Grammar | None, budget: ThinkingBudget) -> Grammar | None:
        """One choice's grammar, or none, with a limit on its thought."""
        if isinstance(self._tokenizer, str):
            return grammar
        return BudgetedGrammar(budget, grammar, self._tokenizer)

    def _compile(self, grammar: str, abandoned: threading.Event) -> LLMatcher | str:
        if isinstance(self._tokenizer, str):
            return self._tokenizer
        grammar = with_ids_for_names(grammar, self._tags)
        fault = partial(self._trials.fault, abandoned=abandoned)
        if not (complaint := fault(grammar)):
            return compile_grammar(self._tokenizer, grammar)
        for looser in loosened(grammar, fault):
            if not (complaint := fault(looser)):
                return compile_grammar(self._tokenizer, looser)
        return complaint
