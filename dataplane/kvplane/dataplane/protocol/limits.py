"""The limits on a request's length and on the queue, which both processes apply."""

from dataclasses import dataclass
from typing import NamedTuple

from kvplane.dataplane.protocol.submission import Outcome, Rejection, Submission

DISPLACED = "The queue is full, and a request with a better claim came. Try again later."
PAST_DEADLINE = "The request's deadline has passed."
QUEUE_TIMED_OUT = "The request has waited for as long as --queue-timeout allows. Try again later."


@dataclass(frozen=True)
class QueueBounds:
    """None sets no bound."""

    max_num_queued_reqs: int | None = None
    max_num_queued_tokens: int | None = None
    max_num_queued_reqs_per_tenant: int | None = None
    queue_timeout_ns: int | None = None


class TimeLimit(NamedTuple):
    at_ns: int
    outcome: Outcome
    why: str
    rejection: Rejection | None = None


def time_limit(submission: Submission, bounds: QueueBounds) -> TimeLimit | None:
    """When a request that has not started must stop waiting, and how it then ends."""
    limits = []
    if submission.deadline_ns is not None:
        limits.append(TimeLimit(submission.deadline_ns, Outcome.EXPIRED, PAST_DEADLINE))
    if bounds.queue_timeout_ns is not None:
        at_ns = submission.arrived_ns + bounds.queue_timeout_ns
        limits.append(TimeLimit(at_ns, Outcome.SHED, QUEUE_TIMED_OUT, Rejection.QUEUE_TIMEOUT))
    return min(limits, default=None)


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
