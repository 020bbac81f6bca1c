"""A request: as it is submitted, and as the engine tracks it."""

from collections.abc import Callable
from dataclasses import dataclass

from kvplane.dataplane.kv.account import Account
from kvplane.dataplane.protocol.submission import Outcome, Rejection, Submission
from kvplane.dataplane.runner.interface import SamplerState

BAD_GRAMMAR = "The schema or pattern cannot be enforced. Correct or simplify it."


@dataclass(eq=False, slots=True)
class Request:
    submission: Submission
    account: Account
    prompt_tokens: int
    number: int = 0  # order of submission; 0 if it was turned away
    level: int = 0  # what its priority counted as when it arrived
    slot: int = 0  # its place on the board
    late: bool = False
    hits_stop_string: Callable[[int], bool] | None = None
    steering: SamplerState | None = None

    changes: int = 0  # of verdict

    admitted_ns: int | None = None
    first_token_ns: int | None = None
    cached_tokens: int = 0  # the hit at its first admission; a resumed victim's does not count
    furthest: int = 0  # the most tokens that it had in KV when it was evicted
    recomputed_tokens: int = 0
    preemptions: int = 0
    swaps: int = 0

    outcome: Outcome | None = None
    rejection: Rejection | None = None
    detail: str = ""
    quote: str = ""  # more detail, which may hold the client's text and so goes to it alone
    ended_ns: int | None = None

    @property
    def id(self) -> str:
        return self.submission.id

    @property
    def output_tokens(self) -> int:
        return max(0, len(self.account.tokens) - self.prompt_tokens)

    def take(self, token: int) -> Outcome | None:
        """Follow the newest of its tokens. Return how the request ends, if it does."""
        stops = token in self.submission.stop_token_ids
        if steering := self.steering:
            if steering.grammar and not stops:
                steering.grammar.take(token)
                stops = steering.grammar.complete
            if steering.grammar and (fault := steering.grammar.fault):
                self.quote = fault
                return Outcome.REFUSED
        if stops or (self.hits_stop_string and self.hits_stop_string(token)):
            return Outcome.STOP
        return Outcome.LENGTH if self.output_tokens == self.submission.max_tokens else None
