"""The way into the engine. A request with a grammar waits here while a thread compiles it."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from kvplane.dataplane.engine.requests.live import LiveRequests
from kvplane.dataplane.engine.requests.request import BAD_GRAMMAR
from kvplane.dataplane.protocol.submission import Outcome, Submission
from kvplane.dataplane.runner.interface import Grammar, GrammarError

MOST_COMPILING = 1024


class Compiler(Protocol):
    """Both methods raise GrammarError for a bad grammar."""

    def known(self, grammar: str) -> Grammar | None: ...

    def matcher(self, grammar: str) -> Grammar: ...


class GrammarWait:
    def __init__(
        self, requests: LiveRequests, compiler: Compiler, wake: Callable[[], None]
    ) -> None:
        """`wake` is called, from the thread, when `submit_compiled` has something to do."""
        self._requests = requests
        self._compiler = compiler
        self._wake = wake
        self._thread = ThreadPoolExecutor(1, "grammars")
        self._compiling: dict[str, tuple[Submission, Future[Grammar]]] = {}

    def submit(self, submission: Submission) -> None:
        text = submission.sampling.grammar
        try:
            grammar = self._compiler.known(text) if text else None
        except GrammarError as error:
            self._refuse(submission, error)
            return
        if grammar or not text:
            self._requests.submit(submission, grammar)
        elif len(self._compiling) >= MOST_COMPILING:
            why = f"{MOST_COMPILING} schemas are waiting to be compiled. Try again later."
            self._requests.turn_away(submission, Outcome.SHED, why)
        else:
            future = self._thread.submit(self._compiler.matcher, text)
            self._compiling[submission.id] = submission, future
            future.add_done_callback(lambda _: self._wake())

    def submit_compiled(self) -> None:
        while self._compiling:
            submission, future = next(iter(self._compiling.values()))
            if not future.done():
                return
            del self._compiling[submission.id]
            try:
                self._requests.submit(submission, future.result())
            except GrammarError as error:
                self._refuse(submission, error)

    def abort(self, request_id: str, outcome: Outcome = Outcome.ABORTED, why: str = "") -> None:
        if waiting := self._compiling.pop(request_id, None):
            submission, future = waiting
            future.cancel()
            self._requests.turn_away(submission, outcome, why)
        else:
            self._requests.abort(request_id, outcome, why)

    def abort_all(self, outcome: Outcome, why: str) -> None:
        for request_id in [*self._compiling, *self._requests.unended]:
            self.abort(request_id, outcome, why)

    def _refuse(self, submission: Submission, error: GrammarError) -> None:
        refused = self._requests.turn_away(submission, Outcome.REFUSED, BAD_GRAMMAR)
        refused.quote = str(error)
