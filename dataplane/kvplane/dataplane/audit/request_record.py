"""What a submission puts on record, on a node and on a router alike."""

from collections.abc import Sequence
from typing import Any

from kvplane.contract.settings import ServiceClass, class_of
from kvplane.dataplane.protocol.submission import Submission


def submitted(submission: Submission, classes: Sequence[ServiceClass]) -> dict[str, Any]:
    """Fields of a RequestRecord."""
    return {
        "id": submission.id,
        "alias": submission.alias,
        "trace_id": submission.trace_id,
        "tenant": submission.tenant,
        "priority": submission.priority,
        "asked_priority": submission.asked_priority,
        "service_class": class_of(submission.priority, classes).name,
        "skips_cache": submission.sampling.prompt_logprobs is not None and not submission.output,
        "prompt_tokens": submission.prompt_tokens,
        "max_tokens": submission.max_tokens,
        "arrived_ns": submission.arrived_ns,
        "deadline_ns": submission.deadline_ns,
        "attempt": submission.attempt,
        "resumed_ns": submission.resumed_ns,
        "earlier_tokens": submission.output_tokens,
    }
