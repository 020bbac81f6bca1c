"""A request as the engine tracks it."""

from array import array
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from kvplane.dataplane.kv.account import Account
from kvplane.dataplane.protocol.sampling import Logprobs, SamplingParams
from kvplane.dataplane.protocol.submission import Outcome, Rejection, Submission
from kvplane.dataplane.runner.interface import RowImage, SamplerState

BAD_GRAMMAR = "The schema or pattern cannot be enforced. Correct or simplify it."


class Phase(Enum):
    """WAITING -> RUNNING <-> PREEMPTED, and RUNNING -> FINISHING. Any of them can end."""

    WAITING = auto()  # it has never held KV
    RUNNING = auto()  # it holds KV and a slot
    PREEMPTED = auto()  # it waits again
    FINISHING = auto()  # it has given all back, and its last token is being computed
    ENDED = auto()


class _AnyToken:
    def __contains__(self, token: object) -> bool:
        return True


ANY_TOKEN = _AnyToken()


@dataclass(eq=False, slots=True, kw_only=True)
class Request:
    submission: Submission
    account: Account
    # Each step reads these of every request, so they are copied out of the two above.
    id: str = field(init=False)
    tokens: "array[int]" = field(init=False)
    sampling: SamplingParams = field(init=False)
    images: tuple[RowImage, ...] = field(init=False)

    phase: Phase = Phase.WAITING
    number: int = 0  # order of submission; 0 if it was turned away
    class_priority: int = 0  # what its priority counted as when it arrived
    index: int = 0  # in the request table
    share: int = 0  # the index of its tenant's fair share
    late: bool = False
    image_bytes: int = 0  # 0 for a twin, which shares them
    choices: Sequence["Request"] = ()  # all of its response, while it has several and none has run

    notable: Container[int] = ANY_TOKEN  # the next tokens that call for a closer look
    hits_stop_string: Callable[[int], bool] | None = None
    sampler_state: SamplerState | None = None
    prompt_logprobs: list[Logprobs] | None = None  # so far; None unless they are still due

    changes: int = 0  # of verdict

    admitted_ns: int | None = None
    first_token_ns: int | None = None  # on this node
    cached_tokens: int = 0  # the hit at its first admission; a resumed victim's does not count
    brought_tokens: int = 0  # whose KV had come from another node when it arrived
    furthest: int = 0  # the most tokens that it had in KV when it was evicted
    recomputed_tokens: int = 0
    preemptions: int = 0
    swaps: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    encoded_tokens: int = 0  # of image spans, each time that one was encoded for it

    outcome: Outcome | None = None
    rejection: Rejection | None = None
    detail: str = ""
    quote: str = ""  # more detail, which may hold the client's text and so goes to it alone
    ended_ns: int | None = None

    def __post_init__(self) -> None:
        self.id = self.submission.id
        self.tokens = self.account.tokens
        self.sampling = self.submission.sampling
        scope = self.submission.scope
        self.images = tuple(
            RowImage((scope, span.digest, span.length), span) for span in self.submission.images
        )

    @property
    def prompt_tokens(self) -> int:
        return self.submission.prompt_tokens

    @property
    def waits(self) -> bool:
        return self.phase in (Phase.WAITING, Phase.PREEMPTED)

    @property
    def output_tokens(self) -> int:
        return max(0, len(self.tokens) - self.prompt_tokens)

    def take(self, token: int) -> Outcome | None:
        """Follow the newest of its tokens. Return how the request ends, if it does."""
        stops = token in self.submission.stop_token_ids
        grammar = self.sampler_state.grammar if self.sampler_state else None
        if grammar and not stops:
            grammar.take(token)
            stops = grammar.complete
        if grammar and grammar.fault:
            self.quote = grammar.fault
            return Outcome.REFUSED
        if stops or (self.hits_stop_string and self.hits_stop_string(token)):
            return Outcome.STOP
        return Outcome.LENGTH if self.output_tokens >= self.submission.max_tokens else None

    def take_earlier_output(self) -> Outcome | None:
        """Bring its grammar and stop strings to where another node left them."""
        outcome = None
        for token in array("i", self.submission.output):
            self.tokens.append(token)
            if outcome := self.take(token):
                break
        return outcome
