"""The door: what can never run is refused here, so the scheduler has no such case."""

from collections.abc import Sequence

import msgspec

from kvplane.contract.errors import SettingsError
from kvplane.contract.footprint import Footprint
from kvplane.contract.settings import Limits, ServiceClass
from kvplane.dataplane.engine.request import Submission

# One token of prompt and one of output.
SHORTEST_REQUEST = 2

# OpenAI's clients send these to mean no preference.
_ANY_TIER = ("", "auto", "default")


def fit_max_model_len(
    footprint: Footprint, limits: Limits, model_limit: int, asked: int | None
) -> int:
    """Settle the longest request. It always fits an empty pool."""
    if asked is not None and asked > model_limit:
        raise SettingsError(
            f"--max-model-len is {asked}, but the model's context is {model_limit} tokens. "
            f"Lower it to {model_limit} or leave it out."
        )
    chunk = limits.max_num_batched_tokens
    fitted = footprint.most_tokens(limits.kv_blocks, chunk, up_to=asked or model_limit)
    wanted = asked or SHORTEST_REQUEST
    if fitted < wanted:
        needed = footprint.blocks(wanted, chunk)
        lower = f"Lower --max-model-len to {fitted} or raise" if asked else "Raise"
        raise SettingsError(
            f"A request of {wanted} tokens needs {needed} KV blocks, but the pool has "
            f"{limits.kv_blocks}. {lower} --kv-blocks to {needed}."
        )
    return fitted


def with_class(submission: Submission, classes: Sequence[ServiceClass]) -> Submission | str:
    """Give a request the priority of the class that it names, or say why not."""
    tier = submission.service_tier
    for service_class in classes:
        if service_class.name.casefold() == tier.casefold():
            return msgspec.structs.replace(submission, priority=service_class.priority)
    if tier in _ANY_TIER:
        return submission
    names = ", ".join(service_class.name for service_class in classes)
    return f"There is no service_tier {tier!r}. Choose from {names}."


def refusal(prompt_tokens: int, max_tokens: int, max_model_len: int) -> str | None:
    """Say why a request can never run, or None."""
    if prompt_tokens < 1:
        return "The prompt is empty. Send at least one token."
    if max_tokens < 1:
        return f"max_tokens is {max_tokens}. Ask for at least one token."
    if prompt_tokens + max_tokens <= max_model_len:
        return None
    room = max_model_len - prompt_tokens
    cure = f"Shorten the prompt or lower max_tokens to {room}" if room > 0 else "Shorten the prompt"
    return (
        f"This model's maximum context length is {max_model_len} tokens, but the request needs "
        f"{prompt_tokens + max_tokens}: {prompt_tokens} for the prompt and {max_tokens} for the "
        f"output. {cure}."
    )
