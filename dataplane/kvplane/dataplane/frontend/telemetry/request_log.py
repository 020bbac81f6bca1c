"""A line of the log for each request that ends, with the ids that find its audit and its trace."""

import logging
import time

from kvplane.dataplane.frontend.streams import Observer, TokenStream
from kvplane.dataplane.protocol.messages import Ended
from kvplane.dataplane.protocol.submission import Outcome

log = logging.getLogger("kvplane.requests")

_LEVELS = {Outcome.ERROR: logging.ERROR, Outcome.INTERRUPTED: logging.WARNING}


class RequestLog(Observer):
    def note_end(self, end: Ended, stream: TokenStream) -> None:
        level = _LEVELS.get(end.outcome, logging.INFO)
        if not log.isEnabledFor(level):
            return
        submission = stream.submission

        def since_arrival(moment_ns: int | None) -> float | None:
            return round((moment_ns - submission.arrived_ns) / 1e9, 6) if moment_ns else None

        fields = {
            "request_id": end.id,
            "trace_id": submission.trace_id or None,
            "alias": submission.alias or None,
            "tenant": submission.tenant,
            "priority": end.priority,
            "outcome": end.outcome.value,
            "prompt_tokens": len(stream.prompt),
            "output_tokens": len(stream.tokens),
            "preemptions": end.preemptions,
            "queue_s": since_arrival(end.admitted_ns),
            "ttft_s": since_arrival(end.first_token_ns),
            "e2e_s": since_arrival(end.ended_ns or time.monotonic_ns()),
            "detail": end.detail or None,
        }
        log.log(level, "A request ended", extra={"fields": fields})
