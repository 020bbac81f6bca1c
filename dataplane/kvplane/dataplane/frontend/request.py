"""The one request type behind every API."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from kvplane.dataplane.frontend.auth.caller import Caller, Claims

Json = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    messages: list[Json]
    tools: list[Json] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: Json = field(default_factory=dict)


Prompt = str | list[int] | Chat


@dataclass(frozen=True)
class Constraint:
    """What the output must match. A schema is JSON text, and a grammar is Lark or GBNF."""

    kind: Literal["json_schema", "json_object", "regex", "choice", "grammar"]
    text: str = ""
    choices: tuple[str, ...] = ()
    param: str = "structured_outputs"  # what an error names


class GenerationRequest(msgspec.Struct, frozen=True):
    """None asks for the default."""

    prompt: Prompt
    model: str | None = None
    add_special_tokens: bool | None = None  # to a string, but not to a chat: its template has them
    truncate_prompt_tokens: int | None = None  # keep the last so many; -1 for as many as fit
    max_tokens: int | None = None  # all that max_model_len leaves
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = {}
    seed: int | None = None
    constraint: Constraint | None = None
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
    claims: Claims = Claims()
    caller: Caller = Caller()
