"""The records of several epochs as one workload, for a fleet of like nodes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from kvplane.tools.simulator.traffic import Recorded, Traffic
from kvplane.v1.record_pb2 import RequestRecord

_TIMES = ("deadline_ns", "admitted_ns", "first_token_ns", "ended_ns")


def merged(epochs: Sequence[Traffic]) -> Traffic:
    """On the clock of the busiest epoch, and with its node. A request that several had is one."""
    busiest = max(epochs, key=lambda each: len(each.requests))
    requests: dict[str, Recorded] = {}
    ended_ns = 0
    for traffic in epochs:
        shift_ns = traffic.utc_offset_ns - busiest.utc_offset_ns
        ended_ns = max(ended_ns, traffic.ended_ns + shift_ns)
        for each in traffic.requests:
            shifted = Recorded(_shifted(each.record, shift_ns), each.hashes)
            other = requests.get(each.record.id)
            requests[each.record.id] = _joined(other, shifted) if other else shifted
    return replace(
        busiest,
        requests=sorted(requests.values(), key=lambda each: each.record.arrived_ns),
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


def _joined(one: Recorded, other: Recorded) -> Recorded:
    """The later end counts, and the earlier first token."""
    earlier, later = sorted(
        (one, other), key=lambda it: (bool(it.record.outcome), it.record.ended_ns)
    )
    if earlier.record.HasField("first_token_ns"):
        later.record.first_token_ns = earlier.record.first_token_ns
    later.record.preemptions += earlier.record.preemptions
    later.record.recomputed_tokens += earlier.record.recomputed_tokens
    return later
