"""From a request of any API to the engine's `Submission`: checked, tokenized and with defaults.

What depends on the engine's state, such as the classes and the queue, is checked by the engine.
"""

import asyncio
import hashlib
import secrets
import time
from array import array
from collections.abc import Sequence
from dataclasses import asdict

from msgspec.structs import replace

from kvplane.dataplane.frontend import validation
from kvplane.dataplane.frontend.errors import invalid
from kvplane.dataplane.frontend.grammars import grammar_of
from kvplane.dataplane.frontend.prompts import PromptEncoder
from kvplane.dataplane.frontend.request import Chat, GenerationRequest
from kvplane.dataplane.frontend.settings import ApiSettings
from kvplane.dataplane.protocol.messages import Ready
from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.protocol.submission import Submission
from kvplane.dataplane.text.tokenizer import Tokenizer


class SubmissionBuilder:
    def __init__(
        self, model_names: Sequence[str], tokenizer: Tokenizer, ready: Ready, settings: ApiSettings
    ) -> None:
        self.prompts = PromptEncoder(tokenizer, ready, settings.template_kwargs)
        self._model_names = model_names
        self.ready = ready
        self._settings = settings
        self._sampling_defaults = asdict(settings.defaults)
        del self._sampling_defaults["max_new_tokens"]
        self._eos_token_ids = ready.eos_token_ids | tokenizer.eos_token_ids

    async def build(self, request: GenerationRequest) -> Submission:
        arrived_ns = time.monotonic_ns()
        validation.check_model(request.model, self._model_names)
        claims = request.caller.with_body(request.claims)
        validation.check_labels(request, claims)
        validation.check_sampling(request, self.ready.vocab_size, self._settings.max_logprobs)
        constraint = request.constraint
        grammar = await asyncio.to_thread(grammar_of, constraint) if constraint else ""
        prompt = await self._prompt(request)
        sampling = self._sampling(request, grammar)
        timeout_ms = request.timeout_ms
        id_prefix = "chatcmpl-" if isinstance(request.prompt, Chat) else "cmpl-"
        cache_owner = "" if self._settings.share_prefix_cache else claims.tenant
        return Submission(
            id=id_prefix + secrets.token_hex(12),
            prompt=array("i", prompt).tobytes(),
            max_tokens=self._max_tokens(request, len(prompt), sampling.min_tokens),
            arrived_ns=arrived_ns,
            sampling=sampling,
            stop_token_ids=self._stop_token_ids(request, sampling.min_tokens),
            stop=request.stop,
            skip_special_tokens=request.skip_special_tokens,
            deadline_ns=None if timeout_ms is None else arrived_ns + timeout_ms * 1_000_000,
            alias=request.alias,
            tenant=claims.tenant,
            priority=claims.priority or 0,
            service_tier=claims.service_tier,
            objective=claims.objective,
            ttft_target_ns=claims.ttft_target_ns,
            tpot_target_ns=claims.tpot_target_ns,
            best_class=request.caller.rights.best_class,
            # Quoted, so that no two pairs spell the same scope.
            cache_scope=ascii((cache_owner, request.cache_salt)),
        )

    async def _prompt(self, request: GenerationRequest) -> list[int]:
        keep = request.truncate_prompt_tokens
        if keep == 0:
            message = "truncate_prompt_tokens is 0. Give at least 1, or -1 for all that fit."
            raise invalid("truncate_prompt_tokens", message)
        if keep == -1:
            keep = max(1, self.ready.max_model_len - (request.max_tokens or 1))
        return await self.prompts.tokens(request.prompt, request.add_special_tokens, keep)

    def _stop_token_ids(self, request: GenerationRequest, min_tokens: int) -> frozenset[int]:
        stops = frozenset(request.stop_token_ids).union(
            () if request.ignore_eos else self._eos_token_ids
        )
        if min_tokens and len(stops) >= self.ready.vocab_size:
            raise invalid("min_tokens", "Every token is a stop token. Leave out min_tokens.")
        return stops

    def _max_tokens(self, request: GenerationRequest, prompt_tokens: int, min_tokens: int) -> int:
        room = max(1, self.ready.max_model_len - prompt_tokens)
        most = request.max_tokens or min(room, self._settings.defaults.max_new_tokens or room)
        most = min(most, self._settings.most_new_tokens or most)
        if min_tokens > most:
            message = f"min_tokens is {min_tokens}, but max_tokens is {most}. Lower it."
            raise invalid("min_tokens", message)
        return most

    def _sampling(self, request: GenerationRequest, grammar: str) -> SamplingParams:
        values = self._sampling_defaults | {
            name: value for name, value in request.sampling.items() if value is not None
        }
        values["top_k"] = max(0, values["top_k"])
        values["seed"] = values["seed"] % 2**64 if "seed" in values else secrets.randbits(64)
        return SamplingParams(
            **values,
            logit_bias=tuple(request.logit_bias.items()),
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
