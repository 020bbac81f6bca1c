"""Structured output through llguidance. This module needs no torch.

Some grammars overflow llguidance's stack, or take it minutes and gigabytes. So each is compiled
first in a process that may die of it, and only then in the engine's.
"""

import os
import resource
import signal
import threading
from collections import OrderedDict
from contextlib import suppress
from multiprocessing.connection import Connection
from subprocess import DEVNULL
from typing import NamedTuple

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from kvplane.common.child import Child
from kvplane.dataplane.runner.interface import GrammarError

TRIAL_CPU_S = 3.0
_TRIAL_BYTES = 1 << 30
_TRIAL_STACK_BYTES = 1 << 20  # well below the engine's, so that what passes has room to spare

_GRAMMARS_KEPT = 32
_LONGEST_MESSAGE = 500


class Tokens(NamedTuple):
    tokenizer_json: str
    vocab_size: int  # no less than the tokenizer's
    eos_token_ids: list[int]

    def load(self) -> LLTokenizer:
        return LLTokenizer(self.tokenizer_json, self.vocab_size, self.eos_token_ids or None)


class Matcher:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    @property
    def fault(self) -> str:
        return " ".join(self._matcher.get_error().split())[:_LONGEST_MESSAGE]

    def allowed(self) -> bytes:
        return self._matcher.compute_bitmask()

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)


class Grammars:
    def __init__(self, tokens: Tokens) -> None:
        """This holds the interpreter lock for long, so it belongs before the first request."""
        self._tokens = tokens
        self._lock = threading.Lock()
        self._compiled: OrderedDict[str, LLMatcher | str] = OrderedDict()  # or its fault
        self._trials: Child | None = None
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

    def matcher(self, grammar: str) -> Matcher:
        """It may take seconds, without the interpreter lock. Call it from one thread only."""
        while (matcher := self.known(grammar)) is None:
            compiled = self._compile(grammar)
            with self._lock:
                self._compiled[grammar] = compiled
                if len(self._compiled) > _GRAMMARS_KEPT:
                    self._compiled.popitem(last=False)
        return matcher

    def _compile(self, grammar: str) -> LLMatcher | str:
        if isinstance(self._tokenizer, str):
            return self._tokenizer
        if not self._survives_trial(grammar):
            return f"it nests too deeply, or takes over {TRIAL_CPU_S:g} s or 1 GiB to compile"
        compiled = _compile(self._tokenizer, grammar)
        return Matcher(compiled).fault or compiled

    def _survives_trial(self, grammar: str) -> bool:
        if self._trials is None or self._trials.process.poll() is not None:
            self._trials = Child(f"{__name__}:hold_trials", self._tokens, output=DEVNULL)
        try:
            self._trials.connection.send(grammar)
            return bool(self._trials.connection.recv())
        except (EOFError, ConnectionError):
            self._trials.stop()
            raise GrammarError("the process that compiles it was stopped, so try again") from None


def _compile(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    limits = LLParserLimits(verbose_errors=False)  # or they would quote the output
    compiled = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    compiled.compute_bitmask()  # the first is the slowest, and may show that it is too complex
    return compiled


def hold_trials(engine: Connection, tokens: Tokens) -> None:
    """Fork for each grammar, so that a death costs no new tokenizer."""
    tokenizer = tokens.load()
    limits = {
        resource.RLIMIT_AS: psutil.Process().memory_info().vms + _TRIAL_BYTES,
        resource.RLIMIT_STACK: _TRIAL_STACK_BYTES,
        resource.RLIMIT_CORE: 0,
    }
    with suppress(EOFError):
        while True:
            grammar = engine.recv()
            pid = os.fork()
            if pid == 0:
                for kind, limit in limits.items():
                    with suppress(ValueError):  # it is lower already
                        resource.setrlimit(kind, (limit, limit))
                signal.setitimer(signal.ITIMER_PROF, TRIAL_CPU_S)
                _compile(tokenizer, grammar)
                os._exit(0)
            engine.send(os.waitpid(pid, 0)[1] == 0)
