"""A request as the front end submits it, and the ways in which it can end."""

from enum import StrEnum

import msgspec

from kvplane.dataplane.protocol.images import ImageSpan
from kvplane.dataplane.protocol.sampling import SamplingParams

DEFAULT_TENANT = "default"


class Outcome(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    ABORTED = "aborted"  # the client left
    EXPIRED = "expired"  # its deadline passed
    REFUSED = "refused"  # it could never run
    SHED = "shed"  # the node was overloaded
    INTERRUPTED = "interrupted"  # the node shut down
    MOVED = "moved"  # its router has taken it to another node
    ERROR = "error"


class Rejection(StrEnum):
    """The bound that a request met, or what else kept the node from taking it."""

    QUEUED_REQUESTS = "max_num_queued_reqs"
    QUEUED_TOKENS = "max_num_queued_tokens"
    QUEUED_PER_TENANT = "max_num_queued_reqs_per_tenant"
    QUEUED_TEXT = "queued_text"  # too much waits to be parsed, tokenised, decoded or compiled
    IMAGE_MEMORY = "image_memory"  # a front end's bound on the images of those in flight
    QUEUED_IMAGES = "queued_images"  # their pixels take too much memory
    DISPLACED = "displaced"
    QUEUE_TIMEOUT = "queue_timeout"
    OVERLOADED = "overloaded"  # under `slo`, it would not be served in time
    AUDIT_REQUIRED = "audit_required"


class Submission(msgspec.Struct, frozen=True):
    id: str
    prompt: bytes  # int32 token ids in this machine's byte order
    max_tokens: int
    arrived_ns: int
    sampling: SamplingParams = SamplingParams()
    stop_token_ids: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    skip_special_tokens: bool = True  # in the text that `stop` is looked for in
    priority: int = 0
    tenant: str = DEFAULT_TENANT
    deadline_ns: int | None = None
    alias: str = ""
    service_tier: str = ""  # the engine turns it into a priority, since it knows the classes
    ttft_target_ns: int | None = None  # these two choose a class as well
    tpot_target_ns: int | None = None
    objective: str = ""  # llm-d's name for a class; it counts only if there is such a class
    best_class: str = ""  # the best that the caller may have: a class's name, or a priority
    asked_priority: int | None = None  # set by the engine, if `best_class` made `priority` worse
    cache_scope: str | None = None  # only equal scopes share blocks; by default the tenant
    trace_id: str = ""  # 32 hex digits
    prepared_ns: dict[str, int] = {}  # its time before the queue, by part of docs/explain.md
    images: tuple[ImageSpan, ...] = ()  # in the prompt's order

    # A request that another node has begun goes on with the tokens that it would have had there.
    attempt: int = 0  # how many times it has been resumed or moved
    output: bytes = b""  # what its client has been given, like `prompt`. It counts in `max_tokens`.
    first_token_ns: int | None = None  # of that output
    cached_tokens: int = 0  # its cache hit on the node that began that output
    admitted_ns: int | None = None  # when an earlier attempt first got KV
    resumed_ns: int | None = None  # when this attempt came to its node, unless it is the first

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt) // 4

    @property
    def output_tokens(self) -> int:
        return len(self.output) // 4

    @property
    def image_bytes(self) -> int:
        return sum(span.input_bytes for span in self.images)

    def has_prompt_of(self, other: "Submission") -> bool:
        """Two pictures of one size have the same tokens."""
        return self.prompt == other.prompt and self.images == other.images

    @property
    def scope(self) -> str:
        return self.tenant if self.cache_scope is None else self.cache_scope
