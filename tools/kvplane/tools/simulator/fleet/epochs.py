"""The records of several epochs as one workload, for a fleet of like nodes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from kvplane.tools.simulator.traffic import Recorded, Traffic, came_ns
from kvplane.v1.record_pb2 import RequestRecord

_TIMES = ("deadline_ns", "admitted_ns", "first_token_ns", "ended_ns")
_OF_LATER_ATTEMPTS = ("attempt", "resumed_ns", "earlier_tokens", "brought_tokens")


def merged(epochs: Sequence[Traffic]) -> Traffic:
    """On the clock of the busiest epoch, and with its node. A request that several had is one."""
    busiest = max(epochs, key=lambda each: len(each.requests))
    requests: dict[str, Recorded] = {}
    ended_ns = 0
    for traffic in epochs:
        shift_ns = traffic.utc_offset_ns - busiest.utc_offset_ns
        ended_ns = max(ended_ns, traffic.ended_ns + shift_ns)
        for each in traffic.requests:
            shifted = replace(each, record=_shifted(each.record, shift_ns))
            other = requests.get(each.record.id)
            requests[each.record.id] = max(shifted, other or shifted, key=_attempt)
    for each in requests.values():
        for name in _OF_LATER_ATTEMPTS:
            each.record.ClearField(name)  # type: ignore[arg-type]
    return replace(
        busiest,
        requests=sorted(requests.values(), key=lambda each: came_ns(each.record)),
        preemptions=sum((traffic.preemptions for traffic in epochs), Counter[str]()),
        ended_ns=ended_ns,
    )


def _shifted(record: RequestRecord, by_ns: int) -> RequestRecord:
    copy = RequestRecord()
    copy.CopyFrom(record)
    copy.arrived_ns += by_ns
    for name in _TIMES:
        if copy.HasField(name):  # type: ignore[arg-type]
            setattr(copy, name, getattr(copy, name) + by_ns)
    return copy


def _attempt(each: Recorded) -> int:
    """The last one's record has the arrival, first token and output of the whole request."""
    return each.record.attempt
