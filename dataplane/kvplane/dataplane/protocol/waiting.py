"""How a wait ends early. It is the same in the queue and before it, in both processes."""

from typing import NamedTuple

from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.dataplane.protocol.submission import Outcome, Rejection, Submission

DISPLACED = "The queue is full, and a request with a better claim came. Try again later."
PAST_DEADLINE = "The request's deadline has passed."
QUEUE_TIMED_OUT = "The request has waited for as long as --queue-timeout allows. Try again later."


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
