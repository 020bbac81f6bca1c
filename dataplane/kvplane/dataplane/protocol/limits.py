"""The limits on a request's length, on its images and on the queue, which both processes apply."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvplane.contract.settings import Limits

if TYPE_CHECKING:  # --help would wait for msgspec
    from kvplane.dataplane.protocol.submission import Submission

MOST_QUEUED_IMAGE_BYTES = 4 << 30


@dataclass(frozen=True)
class QueueBounds:
    """None sets no bound."""

    max_num_queued_reqs: int | None = None
    max_num_queued_tokens: int | None = None
    max_num_queued_reqs_per_tenant: int | None = None
    queue_timeout_ns: int | None = None
    shed_early: bool = False  # under `slo`, turn away what would not be served in time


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


def span_bounds(limits: Limits) -> dict[str, int]:
    """On the tokens of one image span, by flag."""
    bounds = {
        "--encoder-cache-size": limits.encoder_cache,
        "--max-num-encoder-input-tokens": limits.encoder_budget,
    }
    if limits.whole_spans:
        bounds["--max-num-batched-tokens"] = limits.max_num_batched_tokens
    return bounds


def span_refusal(submission: "Submission", limits: Limits) -> str | None:
    """Say why a request's images can never be encoded, or None."""
    if not submission.images:
        return None
    if not limits.encoder_budget:
        return "This node takes no images. Leave them out."
    end = 0
    for span in submission.images:
        if not end <= span.start < span.end <= submission.prompt_tokens:
            return "The images overlap, or lie outside the prompt. Give each its own tokens."
        end = span.end
    longest = max(span.length for span in submission.images)
    short = {flag: tokens for flag, tokens in span_bounds(limits).items() if tokens < longest}
    if not short:
        return None
    return (
        f"An image needs {longest} tokens at once, but this node can take {min(short.values())}. "
        f"Send a smaller one, or raise {' and '.join(short)} to {longest}."
    )


def image_refusal(span_tokens: int, most_span_tokens: int) -> str | None:
    """The same, as a front end can tell it from `Ready`."""
    if span_tokens <= most_span_tokens:
        return None
    return (
        f"An image has {span_tokens} tokens, but the encoder takes {most_span_tokens} at once. "
        "Send a smaller one, or raise the node's --max-num-encoder-input-tokens."
    )
