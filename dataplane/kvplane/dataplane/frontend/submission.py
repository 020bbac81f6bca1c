"""From a request of any API to the engine's `Submission`: checked, tokenized and with defaults.

What depends on the engine's state, such as the classes and the queue, is checked by the engine.
"""

import secrets
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from kvplane.dataplane.frontend import validation
from kvplane.dataplane.frontend.errors import invalid
from kvplane.dataplane.frontend.grammars.answer import grammar_of
from kvplane.dataplane.frontend.grammars.structural_tags import structural_grammar
from kvplane.dataplane.frontend.grammars.turn import turn_grammar
from kvplane.dataplane.frontend.preparing import Preparer, Ticket, ticket_for
from kvplane.dataplane.frontend.prompts import PromptEncoder
from kvplane.dataplane.frontend.request import Chat, Constraint, GenerationRequest
from kvplane.dataplane.frontend.settings import ApiSettings
from kvplane.dataplane.frontend.turns import Start, covers_thought, special_markup, start_of
from kvplane.dataplane.protocol.messages import Ready
from kvplane.dataplane.protocol.sampling import SamplingParams, ThinkingBudget
from kvplane.dataplane.protocol.submission import Submission
from kvplane.dataplane.protocol.waiting import time_limit
from kvplane.dataplane.text.thought_formats import UNKNOWN_THINKING, Thinking
from kvplane.dataplane.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from kvplane.dataplane.frontend.images.reader import ImageReader


class SubmissionBuilder:
    def __init__(
        self,
        model_names: Sequence[str],
        tokenizer: Tokenizer,
        ready: Ready,
        settings: ApiSettings,
        preparer: Preparer,
        thinking: Thinking = UNKNOWN_THINKING,
        images: "ImageReader | None" = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._thinking = thinking
        self.prompts = PromptEncoder(tokenizer, ready, settings, preparer, images)
        self._preparer = preparer
        self._model_names = model_names
        self.ready = ready
        self._settings = settings
        self._sampling_defaults = asdict(settings.defaults)
        del self._sampling_defaults["max_new_tokens"]
        self._eos_token_ids = ready.eos_token_ids | tokenizer.eos_token_ids

    def check(self, request: GenerationRequest, arrived_ns: int | None = None) -> Ticket:
        """Do all the checks that are quick, and give the request its id."""
        validation.check_model(request.model, self._model_names)
        validation.check_labels(request, request.caller.with_body(request.claims))
        validation.check_sampling(request, self.ready.vocab_size, self._settings.max_logprobs)
        id_prefix = "chatcmpl-" if isinstance(request.prompt, Chat) else "cmpl-"
        ticket = ticket_for(
            request.caller,
            request.claims,
            request_id=id_prefix + secrets.token_hex(12),
            arrived_ns=arrived_ns,
            timeout_ms=request.timeout_ms,
            alias=request.alias,
        )
        ticket.limit = time_limit(ticket.submission, self._settings.queue)
        return ticket

    async def build(
        self, requests: Sequence[GenerationRequest], ticket: Ticket
    ) -> list[Submission]:
        """The requests differ only in their prompts."""
        request = requests[0]
        prompts = await self.prompts.encode(
            ticket,
            [each.prompt for each in requests],
            request.add_special_tokens,
            self._kept(request),
        )
        start = self._start(request, [prompt.tokens for prompt in prompts])
        grammar = await self._grammar(request, start, ticket)
        markup = special_markup(request, self._thinking, self._tokenizer)
        cache_owner = "" if self._settings.share_prefix_cache else ticket.submission.tenant
        min_tokens = request.sampling.get("min_tokens") or 0
        stop_token_ids = self._stop_token_ids(request, min_tokens)
        sampling = self._sampling(request, grammar, start)
        return [
            replace(
                ticket.so_far,
                prompt=prompt.tokens.tobytes(),
                images=prompt.images,
                max_tokens=self._max_tokens(request, len(prompt.tokens), min_tokens),
                sampling=replace(sampling, seed=_seed(request)),
                stop_token_ids=stop_token_ids,
                stop=request.stop,
                skip_special_tokens=request.skip_special_tokens and not markup,
                # Quoted, so that no two pairs spell the same scope.
                cache_scope=ascii((cache_owner, request.cache_salt)),
            )
            for prompt in prompts
        ]

    def _start(self, request: GenerationRequest, prompts: Sequence[Sequence[int]]) -> Start:
        if not (request.turn or request.constraint):
            return Start.IN_ANSWER
        starts = {start_of(request, one, self._thinking, self._tokenizer) for one in prompts}
        if len(starts) > 1:
            message = "Only some prompts end in an open thought, which a constraint must wait for."
            raise invalid("prompt", f"{message} Send those in a request of their own.")
        return starts.pop()

    async def _grammar(self, request: GenerationRequest, start: Start, ticket: Ticket) -> str:
        """Calls need a grammar unless both they and the answer are left to the model."""
        answer = request.constraint
        calls = request.turn.calls if request.turn else None
        if not (answer or (calls and (calls.required or calls.strict))):
            return ""
        parts = [answer] if answer else []
        if calls:
            schemas = msgspec.json.encode(calls.schemas).decode()
            parts.append(Constraint("json_schema", schemas, param="tools"))
        for part in parts:
            validation.check_constraint(part)
        form = self._thinking.format
        start = Start.IN_ANSWER if covers_thought(answer, form) else start

        def write() -> str:
            if answer and answer.kind == "structural_tag":
                own = structural_grammar(answer.text, self._tokenizer)
            else:
                own = grammar_of(answer) if answer else ""
            return turn_grammar(own, calls, form, start, self._tokenizer)

        return await self._preparer.run(ticket, "grammar", sum(p.size for p in parts), write)

    def _kept(self, request: GenerationRequest) -> int | None:
        """How many of a prompt's last tokens to keep."""
        keep = request.truncate_prompt_tokens
        if keep == 0:
            message = "truncate_prompt_tokens is 0. Give at least 1, or -1 for all that fit."
            raise invalid("truncate_prompt_tokens", message)
        if keep == -1:
            return max(1, self.ready.max_model_len - (request.max_tokens or 1))
        return keep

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

    def _sampling(self, request: GenerationRequest, grammar: str, start: Start) -> SamplingParams:
        values = self._sampling_defaults | {
            name: value for name, value in request.sampling.items() if value is not None
        }
        values["top_k"] = max(0, values["top_k"])
        return SamplingParams(
            **values,
            logit_bias=tuple(request.logit_bias.items()),
            allowed_token_ids=request.allowed_token_ids,
            bad_words=self._spellings(request.bad_words),
            grammar=grammar,
            logprobs=request.logprobs,
            prompt_logprobs=request.prompt_logprobs,
            thinking_budget=self._thinking_budget(request, start),
        )

    def _spellings(self, words: Sequence[str]) -> tuple[tuple[int, ...], ...]:
        """Most vocabularies spell a word differently after a space."""
        texts = {text for word in words for text in (word.lstrip(" ") or word, " " + word)}
        runs = (self._tokenizer.encode(text, add_special_tokens=False) for text in sorted(texts))
        return tuple(tuple(run) for run in runs if run)

    def _thinking_budget(self, request: GenerationRequest, start: Start) -> ThinkingBudget | None:
        tokens = request.turn.thinking_budget if request.turn else None
        unlikely = start is Start.BEFORE_THOUGHT and not self._thinking.expected
        if tokens is None or start is Start.IN_ANSWER or unlikely:
            return None
        form = self._thinking.format
        return ThinkingBudget(
            tokens=min(tokens, self.ready.max_model_len),
            parser=form.parsers[0],
            opened=start is Start.IN_THOUGHT,
            closing=tuple(self._tokenizer.encode(form.closing, add_special_tokens=False)),
        )


def _seed(request: GenerationRequest) -> int:
    given: int | None = request.sampling.get("seed")
    return secrets.randbits(64) if given is None else given % 2**64
