"""What a node checks of a router's requests, since the engine trusts all that reaches it."""

import math
import re
from collections.abc import Sequence
from typing import get_args

import numpy as np

from kvplane.contract.settings import LARGEST_SETTING, LONGEST_NS
from kvplane.dataplane.frontend import validation
from kvplane.dataplane.frontend.errors import ApiError, invalid
from kvplane.dataplane.frontend.preparing import Stage
from kvplane.dataplane.frontend.request import SAMPLING_NAMES
from kvplane.dataplane.frontend.validation import check_range, check_token_ids
from kvplane.dataplane.protocol.messages import Submit
from kvplane.dataplane.protocol.router_link import LinkError
from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.protocol.submission import Submission
from kvplane.dataplane.text.thought_formats import REASONING_PARSERS

_PRIORITIES = -LARGEST_SETTING - 1, LARGEST_SETTING
_LATEST_NS = 2**62
_DIGEST_BYTES = 32


def check_shape(submit: Submit) -> None:
    """Raise LinkError unless its choices can be listed, and so answered."""
    try:
        validation.check_choices(len(submit.prompts), submit.n)
    except ApiError as error:
        raise LinkError(str(error)) from None
    if len(submit.trace_ids) not in (0, len(submit.prompts) * submit.n):
        raise LinkError("a submission does not have one trace id for each choice")


def fault_of(submit: Submit, vocab_size: int) -> str | None:
    """Why the engine must not see these requests, or None."""
    first = submit.prompts[0]
    try:
        for each in submit.prompts:
            _check_request(each, vocab_size)
            _check_sampling(each.sampling, vocab_size)
            if _claims(each) != _claims(first):
                return "The choices of a response must be of one tenant and class."
        _check_trace_ids(submit.trace_ids)
    except ApiError as error:
        return str(error)
    if any(each.output for each in submit.prompts) and len(submit.prompts) * submit.n > 1:
        return "A request that has output must come alone."
    return None


def _claims(one: Submission) -> tuple[object, ...]:
    targets = one.ttft_target_ns, one.tpot_target_ns
    return one.tenant, one.priority, one.service_tier, one.objective, one.best_class, targets


def _check_request(one: Submission, vocab_size: int) -> None:
    if not one.id:
        raise invalid("id", "The request has no id.")
    for name in ("id", "alias", "tenant", "service_tier", "best_class"):
        text = getattr(one, name)
        if len(text) > validation.MAX_NAME_CHARS or not text.isprintable():
            raise invalid(name, f"The {name} is too long, or has a control character.")
    for name in ("prompt", "output"):
        _check_tokens(name, getattr(one, name), vocab_size)
    _check_images(one)
    check_range("max_tokens", one.max_tokens, one.output_tokens + 1, LARGEST_SETTING)
    check_range("cached_tokens", one.cached_tokens, 0, one.prompt_tokens)
    check_range("attempt", one.attempt, 0, LARGEST_SETTING)
    for name in ("priority", "asked_priority"):
        check_range(name, getattr(one, name), *_PRIORITIES)
    for name in ("arrived_ns", "deadline_ns", "admitted_ns", "first_token_ns"):
        check_range(name, getattr(one, name), 0, _LATEST_NS)
    for name in ("ttft_target_ns", "tpot_target_ns"):
        check_range(name, getattr(one, name), 0, LONGEST_NS)
    for part, spent_ns in one.prepared_ns.items():
        if part.removesuffix("_queue") not in get_args(Stage):
            raise invalid("prepared_ns", f"{part[:40]!r} is no part of preparing a request.")
        check_range("prepared_ns", spent_ns, 0, LONGEST_NS)
    check_range("a stop token", min(one.stop_token_ids, default=0), 0, LARGEST_SETTING)
    check_range("a stop token", max(one.stop_token_ids, default=0), 0, LARGEST_SETTING)
    if not all(one.stop):
        raise invalid("stop", "A stop string is empty.")


def _check_tokens(name: str, data: bytes, vocab_size: int) -> None:
    if len(data) % 4:
        raise invalid(name, f"The {name} ends in the middle of a token.")
    # Unsigned, so that a negative id is too large.
    if np.frombuffer(data, np.uint32).max(initial=0) >= vocab_size:
        raise invalid(name, f"The {name} has a token outside the model's vocabulary.")


def _check_images(one: Submission) -> None:
    """The engine checks their places, and the runner that their inputs suit its encoder."""
    for span in one.images:
        if span.grid and (min(span.grid) < 1 or math.prod(span.grid) != span.length):
            raise invalid("images", "An image's grid does not hold its tokens.")
        if len(span.digest) != _DIGEST_BYTES:
            raise invalid("images", "An image has no digest.")
        if not all(array.is_whole for array in span.inputs.values()):
            raise invalid("images", "An image's inputs do not fill their shapes.")


def _check_sampling(how: SamplingParams, vocab_size: int) -> None:
    for name in SAMPLING_NAMES:
        least, most = validation.RANGES[name]
        check_range(name, getattr(how, name), 0 if name in ("seed", "top_k") else least, most)
    if not how.top_p:
        raise invalid("top_p", "top_p is 0, which keeps no token.")
    for name in ("logprobs", "prompt_logprobs"):
        check_range(name, getattr(how, name), 0, vocab_size)
    check_token_ids("allowed_token_ids", how.allowed_token_ids, vocab_size)
    for token, bias in how.logit_bias:
        check_token_ids("logit_bias", [token], vocab_size)
        check_range("logit_bias", bias, -validation.MOST_BIAS, validation.MOST_BIAS)
    for word in how.bad_words:
        _check_run("bad_words", word, vocab_size)
    if budget := how.thinking_budget:
        _check_run("thinking_budget", budget.closing, vocab_size)
        if budget.parser not in REASONING_PARSERS:
            raise invalid("thinking_budget", f"This node has no parser {budget.parser[:40]!r}.")


def _check_run(name: str, tokens: Sequence[int], vocab_size: int) -> None:
    if not tokens:
        raise invalid(name, f"A run of tokens in {name} is empty.")
    check_token_ids(name, tokens, vocab_size)


def _check_trace_ids(trace_ids: Sequence[str]) -> None:
    if not all(re.fullmatch("([0-9a-f]{32})?", each) for each in trace_ids):
        raise invalid("trace_id", "A trace id is not 32 hex digits.")
