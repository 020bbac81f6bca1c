"""The bounds on a request's parameters. Checking them takes no tokenizer and no engine."""

from collections.abc import Collection, Iterable, Sequence

from kvplane.dataplane.frontend.auth.caller import Claims
from kvplane.dataplane.frontend.errors import ApiError, Failure, invalid
from kvplane.dataplane.frontend.request import SAMPLING_NAMES, Constraint, GenerationRequest
from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.dataplane.protocol.submission import Submission

MAX_BODY_BYTES = 16 << 20
MAX_BODY_BYTES_WITH_IMAGES = 64 << 20
MAX_GRPC_BYTES_WITH_IMAGES = 128 << 20  # a gateway may send a photo's pixels, and not its file
MAX_JSON_VALUES = 2_000_000
MAX_JSON_OBJECTS = 200_000  # strings, keys and lists count too
MAX_CHOICES = 256
MAX_CONSTRAINT_CHARS = 256 << 10
MAX_LOGPROBS_HELD = 4_000_000
MAX_MESSAGES = 10_000
MAX_TOOLS = 1024
MAX_NAME_CHARS = 256
MAX_SALT_CHARS = 1024
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_BAD_WORDS = 128
MAX_BAD_WORD_CHARS = 64
MAX_LISTED_TOKENS = 1024
MAX_TIMEOUT_MS = 30 * 24 * 3600 * 1000
MOST_BIAS = 100

_INT32 = -(2**31), 2**31 - 1

RANGES: dict[str, tuple[float, float]] = {
    "max_tokens": (1, _INT32[1]),
    "min_tokens": (0, _INT32[1]),
    "truncate_prompt_tokens": (-1, _INT32[1]),
    "temperature": (0, 100),
    "top_k": (-1, _INT32[1]),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "seed": (-(2**63), 2**64 - 1),
    "timeout_ms": (0, MAX_TIMEOUT_MS),
}


def check_model(name: str | None, served: Collection[str]) -> None:
    if name and name not in served:
        message = f"This node serves {' and '.join(map(repr, served))}, not {name[:200]!r}."
        raise ApiError(Failure.NOT_FOUND, message, param="model")


def check_range(name: str, value: float | None, least: float, most: float) -> None:
    if value is not None and not least <= value <= most:  # NaN fails this too
        raise invalid(name, f"{name} is {value}. Give a value from {least} to {most}.")


def check_choices(prompts: int, n: int) -> None:
    check_range("n", n, 1, MAX_CHOICES)
    if not 0 < prompts * n <= MAX_CHOICES:
        message = f"{prompts} prompts with n = {n} make {prompts * n} choices."
        raise invalid("prompt", f"{message} A request may have from 1 to {MAX_CHOICES}.")


def check_logprobs_held(submissions: Iterable[Submission], n: int) -> None:
    """Each takes about 70 bytes until the client has read the whole response."""
    held = n * sum(
        tokens * (alternatives + 1)
        for one in submissions
        for tokens, alternatives in (
            (one.prompt_tokens, one.sampling.prompt_logprobs),
            (one.max_tokens, one.sampling.logprobs),
        )
        if alternatives is not None
    )
    if held > MAX_LOGPROBS_HELD:
        raise invalid(
            "logprobs",
            f"The response could have {held} logprobs, and the limit is {MAX_LOGPROBS_HELD}. "
            "Lower max_tokens, or ask for fewer alternatives or choices.",
        )


def check_fits_queue(submissions: Sequence[Submission], n: int, bounds: QueueBounds) -> None:
    """Choices queue together. If an empty queue is too small for them, no retry would help."""
    choices = n * len(submissions)
    tokens = n * sum(one.prompt_tokens for one in submissions)
    for needed, unit, most, flag in (
        (choices, "places", bounds.max_num_queued_reqs, "reqs"),
        (choices, "places", bounds.max_num_queued_reqs_per_tenant, "reqs-per-tenant"),
        (tokens, "tokens", bounds.max_num_queued_tokens, "tokens"),
    ):
        if choices > 1 and most and needed > most:
            raise invalid(
                "n" if n > 1 else "prompt",
                f"These {choices} choices need {needed} {unit} in the queue, but "
                f"--max-num-queued-{flag} is {most}. Ask for fewer at a time.",
            )


def check_sampling(request: GenerationRequest, vocab_size: int, max_logprobs: int) -> None:
    for name, bounds in RANGES.items():
        value = request.sampling.get(name) if name in SAMPLING_NAMES else getattr(request, name)
        check_range(name, value, *bounds)
    if request.sampling.get("top_p") == 0:
        raise invalid("top_p", "top_p is 0, which keeps no token. Use temperature 0 for greedy.")
    most = min(max_logprobs, vocab_size)
    for name in ("logprobs", "prompt_logprobs"):
        check_range(name, getattr(request, name), 0, most)
    for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
        listed = getattr(request, name)
        if len(listed) > MAX_LISTED_TOKENS:
            raise invalid(name, f"{name} has {len(listed)} tokens. Give up to {MAX_LISTED_TOKENS}.")
        check_token_ids(name, listed, vocab_size)
    for bias in request.logit_bias.values():
        check_range("logit_bias", bias, -MOST_BIAS, MOST_BIAS)
    for name, texts, what, most, longest in (
        ("stop", request.stop, "stop strings", MAX_STOP_STRINGS, MAX_STOP_CHARS),
        ("bad_words", request.bad_words, "bad_words", MAX_BAD_WORDS, MAX_BAD_WORD_CHARS),
    ):
        if len(texts) > most or not all(0 < len(text) <= longest for text in texts):
            raise invalid(name, f"Give up to {most} {what} of 1 to {longest} characters.")


def check_constraint(constraint: Constraint) -> None:
    size = constraint.size
    if size > MAX_CONSTRAINT_CHARS:
        message = f"{constraint.param} has {size} characters. The limit is {MAX_CONSTRAINT_CHARS}."
        raise invalid(constraint.param, message)


def check_token_ids(param: str, tokens: Collection[int], vocab_size: int) -> None:
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocab_size:
        at, token = next(pair for pair in enumerate(tokens) if not 0 <= pair[1] < vocab_size)
        raise invalid(
            param,
            f"In {param}, token id {token} at position {at} is outside the model's vocabulary. "
            f"Use ids from 0 to {vocab_size - 1}.",
        )


def check_labels(request: GenerationRequest, claims: Claims) -> None:
    check_range("priority", claims.priority, *_INT32)
    if len(request.cache_salt) > MAX_SALT_CHARS:
        raise invalid("cache_salt", f"A cache_salt may have up to {MAX_SALT_CHARS} characters.")
    names = {
        "request_id": request.alias,
        "tenant": claims.tenant,
        "service_tier": claims.service_tier,
    }
    for name, text in names.items():
        if len(text) > MAX_NAME_CHARS or not text.isprintable():
            raise invalid(name, f"A {name} may have up to {MAX_NAME_CHARS} printable characters.")
