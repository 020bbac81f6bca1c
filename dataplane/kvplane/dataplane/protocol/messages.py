"""What the front end and the engine process tell each other: msgpack after a 4-byte length."""

import hashlib
import struct
from itertools import product

import msgspec
from msgspec.structs import replace

from kvplane.contract.settings import ServiceClass
from kvplane.dataplane.protocol.cache_events import CacheEvent
from kvplane.dataplane.protocol.kv_transfer import Copied, DropKv, ReadKv, WriteKv
from kvplane.dataplane.protocol.load import Load
from kvplane.dataplane.protocol.sampling import Logprobs, SamplingParams
from kvplane.dataplane.protocol.submission import Outcome, Rejection, Submission

LENGTH = struct.Struct("<I")


class Vocabulary(msgspec.Struct, tag=True):
    """The first command. It spares the engine loading transformers to read the tokenizer."""

    tokenizer_json: str
    eos_token_ids: frozenset[int]


class Submit(msgspec.Struct, tag=True):
    """The choices of one response: `n` for each prompt. What they share is sent only once."""

    prompts: list[Submission]
    n: int = 1
    trace_ids: list[str] = []  # for each choice

    @staticmethod
    def of(prompts: list[Submission], n: int) -> "Submit":
        """They all have the same grammar, which the first carries."""
        first, *others = prompts
        bare = (replace(each, sampling=replace(each.sampling, grammar="")) for each in others)
        return Submit([first, *bare], n)

    def choices(self) -> list[Submission]:
        """The first has the response's id, and the others that id, a hyphen and their index."""
        choices: list[Submission] = []
        for prompt, draw in product(self.prompts, range(self.n)):
            index = len(choices)
            sampling = replace(prompt.sampling, grammar=self.prompts[0].sampling.grammar)
            choice = replace(
                prompt,
                id=f"{self.prompts[0].id}-{index}" if index else prompt.id,
                sampling=_reseeded(sampling, draw) if draw else sampling,
                trace_id=self.trace_ids[index] if self.trace_ids else "",
            )
            choices.append(choice)
        return choices


def _reseeded(sampling: SamplingParams, draw: int) -> SamplingParams:
    """By a hash, or seed 1's second choice would be seed 2's first."""
    digest = hashlib.blake2b(f"{sampling.seed} {draw}".encode(), digest_size=8).digest()
    return replace(sampling, seed=int.from_bytes(digest))


class TurnAway(msgspec.Struct, tag=True):
    """The request has ended in the front end. The engine puts it on record."""

    submission: Submission
    outcome: Outcome
    detail: str
    rejection: Rejection | None = None


class Abort(msgspec.Struct, tag=True):
    id: str
    outcome: Outcome = Outcome.ABORTED
    detail: str = ""


class Delivered(msgspec.Struct, tag=True):
    """The client took its last token well after the request had ended."""

    id: str
    lag_ns: int


class ListCache(msgspec.Struct, tag=True):
    """Report all that the prefix cache holds, and from then on each change of it, and the load."""


class Ready(msgspec.Struct, tag=True):
    max_model_len: int
    vocab_size: int
    eos_token_ids: frozenset[int]
    block_size: int
    kv_blocks: int
    max_num_seqs: int
    classes: tuple[ServiceClass, ...]
    kv_cache_dtype: str = "auto"  # or "fp8", as vLLM reports it
    state_blocks: int = 0
    node_name: str = ""  # this and the next as the audit has them
    revision: str = ""
    kv_layout: str = ""  # a digest; nodes of one revision and layout can exchange KV
    most_span_tokens: int = 0  # the longest ImageSpan that it can encode; 0 if it takes no images
    why_no_images: str = ""  # with the cure, unless its model is simply one for text


class Failed(msgspec.Struct, tag=True):
    """The engine could not start, through a mistake of the user's."""

    message: str


class Ended(msgspec.Struct):
    """Times are on the machine's monotonic clock, which both processes read."""

    id: str
    outcome: Outcome
    detail: str = ""
    cached_tokens: int = 0
    retry_after_s: int | None = None
    priority: int = 0  # as the engine settled it
    admitted_ns: int | None = None
    first_token_ns: int | None = None
    ended_ns: int | None = None
    preemptions: int = 0
    recomputed_tokens: int = 0
    quote: str = ""  # for the client alone, since it may hold its text
    rejection: Rejection | None = None


class Changed(msgspec.Struct, array_like=True):
    """A change of verdict, as in the audit. Admissions and evictions are never left out."""

    id: str
    step: int
    at_ns: int
    verdict: int
    reason: int
    tokens: int
    other: str  # the beneficiary, or the request that this one waits for
    swap: bool
    cached_tokens: int = 0  # of its prompt, once it is admitted


class Speculated(msgspec.Struct, array_like=True):
    """A request's draft in one step."""

    id: str
    drafted: int
    accepted: int


class EncodedSpan(msgspec.Struct, array_like=True):
    id: str  # of the request that the encoder ran for
    tokens: int


class Decided(msgspec.Struct):
    step: int
    now_ns: int  # of its snapshot
    waited_ns: int
    fallback: bool
    granted: int
    deferred: dict[int, int]  # by reason, requests beyond the window included
    preempted: int
    asked_ns: int = 0
    latency_ns: int = 0


class Report(msgspec.Struct, tag=True, omit_defaults=True):
    """One turn of the engine. Its audit entry is in the spool before this is sent."""

    accepted: list[str]
    yielded: list[str]  # a request is there once for each of its tokens
    tokens: list[int]  # one for each of `yielded`
    ends: list[Ended]
    running: int
    waiting: dict[int, int]  # by priority
    waiting_tokens: int  # the prompts of those that have not started
    free_blocks: int
    prompt_tokens: int  # of the requests admitted for the first time
    cached_tokens: int  # of those prompt tokens
    recorded: bool
    compiling: dict[int, int] = {}  # by priority: those that wait for their grammar
    stepped: bool = False
    decided: Decided | None = None
    changes: list[Changed] = []
    drafts: list[Speculated] = []
    encodes: list[EncodedSpan] = []
    logprobs: dict[str, list[Logprobs]] = {}  # for those of `yielded` that asked
    prompt_logprobs: dict[str, list[Logprobs]] = {}  # with a request's first token
    classes: tuple[ServiceClass, ...] | None = None  # when the scheduler's have changed
    cache_events: list[CacheEvent] = []
    load: Load | None = None  # from `ListCache` on

    @staticmethod
    def empty() -> "Report":
        return Report(
            accepted=[],
            yielded=[],
            tokens=[],
            ends=[],
            running=0,
            waiting={},
            waiting_tokens=0,
            free_blocks=0,
            prompt_tokens=0,
            cached_tokens=0,
            recorded=True,
        )

    def without_news(self) -> "Report":
        """How the engine stands, and nothing of what has happened."""
        return replace(
            self,
            accepted=[],
            yielded=[],
            tokens=[],
            ends=[],
            prompt_tokens=0,
            cached_tokens=0,
            recorded=True,
            stepped=False,
            decided=None,
            changes=[],
            drafts=[],
            encodes=[],
            logprobs={},
            prompt_logprobs={},
            cache_events=[],
        )


Command = Vocabulary | Submit | TurnAway | Abort | Delivered | ListCache | ReadKv | WriteKv | DropKv
Notice = Ready | Failed | Report | Copied

_encoder = msgspec.msgpack.Encoder()
commands: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
notices: msgspec.msgpack.Decoder[Notice] = msgspec.msgpack.Decoder(Notice)


def framed(message: Command | Notice) -> bytes:
    body = _encoder.encode(message)
    return LENGTH.pack(len(body)) + body
