"""The one request type behind every API.

To add a sampling parameter, declare it in `protocol.sampling.SamplingParams`, and its bounds in
`validation.RANGES`. Then give the same name to a field of `http.openai.requests.SamplingBody`,
and of `GenerateRequest` in inference.proto. Everything between copies it by that name.
"""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec
from numpy.typing import NDArray

from kvplane.dataplane.frontend.auth.caller import Caller, Claims
from kvplane.dataplane.frontend.images.attachments import Attached, Attachments
from kvplane.dataplane.protocol.images import ImageSpan
from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.text.tool_formats import ToolFormat

Json = dict[str, Any]
Tensors = Mapping[str, NDArray[Any]]

# The APIs spell these differently, so each is a field of GenerationRequest.
_CONVERTED = (
    "logit_bias",
    "allowed_token_ids",
    "bad_words",
    "grammar",
    "logprobs",
    "prompt_logprobs",
    "thinking_budget",
)
SAMPLING_NAMES = tuple(name for name in SamplingParams.__struct_fields__ if name not in _CONVERTED)


@dataclass(frozen=True)
class Chat:
    messages: list[Json]
    tools: list[Json] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: Json = field(default_factory=dict)
    attachments: Attachments | None = None  # if the messages have images


@dataclass(frozen=True)
class TokensAndImages:
    """From a gateway that has left one token in the place of each image."""

    tokens: list[int]
    images: list[Attached]


@dataclass(frozen=True)
class TokensAndTensors:
    """From a gateway that has processed the images, and written all of their tokens."""

    tokens: list[int]
    tensors: Tensors


Prompt = str | list[int] | Chat | TokensAndImages | TokensAndTensors


class Encoded(NamedTuple):
    """A prompt as the engine takes it."""

    tokens: "array[int]"
    images: tuple[ImageSpan, ...] = ()

    def last(self, count: int | None) -> "Encoded":
        """At most so many of its last tokens. A span that the cut would split is left out."""
        cut = len(self.tokens) - count if count else 0
        if cut <= 0:
            return self
        cut = max([cut, *(span.end for span in self.images if span.start < cut)])
        kept = (span for span in self.images if span.start >= cut)
        moved = (msgspec.structs.replace(span, start=span.start - cut) for span in kept)
        return Encoded(self.tokens[cut:], tuple(moved))


@dataclass(frozen=True)
class Constraint:
    """What the output must match. A schema is JSON text, and a grammar is Lark or GBNF."""

    kind: Literal["json_schema", "json_object", "regex", "choice", "grammar", "structural_tag"]
    text: str = ""
    choices: tuple[str, ...] = ()
    param: str = "structured_outputs"  # what an error names

    @property
    def size(self) -> int:
        return len(self.text) + sum(map(len, self.choices)) + len(self.choices)


@dataclass(frozen=True)
class Calls:
    """The tool calls that a turn may have."""

    format: ToolFormat
    schemas: Mapping[str, Json]  # of the arguments, for each function that may be called
    required: bool = False
    strict: bool = False  # a call, if one comes, must be of these and match its schema
    several: bool = True


@dataclass(frozen=True)
class Turn:
    """Has the output read as an assistant's turn, and so gives each delta its pieces."""

    calls: Calls | None = None
    thinking_budget: int | None = None  # the most tokens that the thought may have
    show_thought: bool = True


class GenerationRequest(msgspec.Struct, frozen=True, kw_only=True):
    """None asks for the default."""

    prompt: Prompt
    caller: Caller
    model: str | None = None
    add_special_tokens: bool | None = None  # to a string, but not to a chat: its template has them
    truncate_prompt_tokens: int | None = None  # keep the last so many; -1 for as many as fit
    max_tokens: int | None = None  # all that max_model_len leaves
    sampling: Mapping[str, Any] = {}  # values for any of SAMPLING_NAMES
    logit_bias: Mapping[int, float] = {}
    allowed_token_ids: tuple[int, ...] = ()  # none allows all
    bad_words: tuple[str, ...] = ()
    constraint: Constraint | None = None  # on the answer, and not on a thought or a call
    turn: Turn | None = None
    logprobs: int | None = None  # how many alternatives to report with each output token
    prompt_logprobs: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True  # False leaves the deltas without text
    stream: bool = True  # False lets deltas wait for many tokens, which costs far less
    cache_salt: str = ""
    timeout_ms: int | None = None
    alias: str = ""
    claims: Claims = Claims()  # of the body
