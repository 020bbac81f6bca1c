"""The one place where a request is checked and settled, whichever API it came through."""

import asyncio
import hashlib
import secrets
import time
from array import array
from collections.abc import Sequence
from typing import TypeVar

from msgspec.structs import replace

from kvplane.dataplane.frontend import validation
from kvplane.dataplane.frontend.constraints import grammar_of
from kvplane.dataplane.frontend.errors import invalid
from kvplane.dataplane.frontend.prompts import Prompts
from kvplane.dataplane.frontend.request import Chat, GenerationRequest
from kvplane.dataplane.frontend.settings import ApiSettings
from kvplane.dataplane.protocol.messages import Ready
from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.protocol.submission import Submission
from kvplane.dataplane.text.tokenizer import Tokenizer

MAX_BODY_BYTES = 16 << 20

Value = TypeVar("Value")


class SubmissionBuilder:
    def __init__(
        self, model_names: Sequence[str], tokenizer: Tokenizer, engine: Ready, settings: ApiSettings
    ) -> None:
        self.prompts = Prompts(tokenizer, engine, settings.template_kwargs)
        self._model_names = model_names
        self._engine, self._settings = engine, settings
        self._eos_token_ids = engine.eos_token_ids | tokenizer.eos_token_ids

    async def settle(self, request: GenerationRequest) -> Submission:
        arrived_ns = time.monotonic_ns()
        validation.check_model(request.model, self._model_names)
        standing = request.caller.settle(request.claims, request.cache_salt)
        validation.check_labels(request, standing)
        validation.check_sampling(request, self._engine.vocab_size, self._settings.max_logprobs)
        constraint = request.constraint
        grammar = await asyncio.to_thread(grammar_of, constraint) if constraint else ""
        prompt = await self._prompt(request)
        timeout_ms = request.timeout_ms
        return Submission(
            id=("chatcmpl-" if isinstance(request.prompt, Chat) else "cmpl-")
            + secrets.token_hex(12),
            prompt=array("i", prompt).tobytes(),
            max_tokens=self._max_tokens(request, len(prompt)),
            arrived_ns=arrived_ns,
            sampling=self._sampling(request, grammar),
            stop_token_ids=self._stop_token_ids(request),
            stop=request.stop,
            skip_special_tokens=request.skip_special_tokens,
            deadline_ns=None if timeout_ms is None else arrived_ns + timeout_ms * 1_000_000,
            alias=request.alias,
            **vars(standing),
        )

    async def _prompt(self, request: GenerationRequest) -> list[int]:
        keep = request.truncate_prompt_tokens
        if keep == 0:
            message = "truncate_prompt_tokens is 0. Give at least 1, or -1 for all that fit."
            raise invalid("truncate_prompt_tokens", message)
        if keep == -1:
            keep = max(1, self._engine.max_model_len - (request.max_tokens or 1))
        return await self.prompts.tokens(request.prompt, request.add_special_tokens, keep)

    def _stop_token_ids(self, request: GenerationRequest) -> frozenset[int]:
        stops = frozenset(request.stop_token_ids).union(
            () if request.ignore_eos else self._eos_token_ids
        )
        if request.min_tokens and len(stops) >= self._engine.vocab_size:
            raise invalid("min_tokens", "Every token is a stop token. Leave out min_tokens.")
        return stops

    def _max_tokens(self, request: GenerationRequest, prompt_tokens: int) -> int:
        room = max(1, self._engine.max_model_len - prompt_tokens)
        most = request.max_tokens or min(room, self._settings.defaults.max_new_tokens or room)
        most = min(most, self._settings.most_new_tokens or most)
        if request.min_tokens > most:
            message = f"min_tokens is {request.min_tokens}, but max_tokens is {most}. Lower it."
            raise invalid("min_tokens", message)
        return most

    def _sampling(self, request: GenerationRequest, grammar: str) -> SamplingParams:
        defaults = self._settings.defaults
        return SamplingParams(
            temperature=_given(request.temperature, defaults.temperature),
            top_k=max(0, _given(request.top_k, defaults.top_k)),
            top_p=_given(request.top_p, defaults.top_p),
            min_p=_given(request.min_p, defaults.min_p),
            seed=secrets.randbits(64) if request.seed is None else request.seed % 2**64,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            repetition_penalty=_given(request.repetition_penalty, defaults.repetition_penalty),
            logit_bias=tuple(request.logit_bias.items()),
            min_tokens=request.min_tokens,
            grammar=grammar,
            logprobs=request.logprobs,
            prompt_logprobs=request.prompt_logprobs,
        )


def as_choice(submission: Submission, response_id: str, index: int, draw: int) -> Submission:
    """Make choice `index` of a response, which is number `draw` of those for its prompt.

    The first choice has the response's id, and the others that id, a hyphen and their index.
    """
    sampling = submission.sampling
    if draw:  # hashed, or seed 1's second choice would be seed 2's first
        digest = hashlib.blake2b(f"{sampling.seed} {draw}".encode(), digest_size=8).digest()
        sampling = replace(sampling, seed=int.from_bytes(digest))
    return replace(
        submission, id=f"{response_id}-{index}" if index else response_id, sampling=sampling
    )


def _given(value: Value | None, default: Value) -> Value:
    return default if value is None else value
