"""A step's drafts in the record: about three bytes for each."""

from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from kvplane.common.errors import MalformedError
from kvplane.v1 import record_pb2


class Draft(NamedTuple):
    drafted: int
    accepted: int


def write_drafts(drafts: Iterable[tuple[int, int, int]], into: record_pb2.Step) -> None:
    """Each is a request's number, and its drafted and accepted tokens."""
    stored = into.drafts
    last = 0
    for number, drafted, accepted in drafts:
        if drafted:
            stored.gaps.append(number - last)
            stored.drafted.append(drafted)
            stored.accepted.append(accepted)
            last = number


def read_drafts(step: record_pb2.Step) -> dict[int, Draft]:
    """By the request's number."""
    stored = step.drafts
    if not len(stored.gaps) == len(stored.drafted) == len(stored.accepted):
        raise MalformedError(f"the drafts of step {step.number} do not have one length")
    drafts = map(Draft, stored.drafted, stored.accepted)
    return dict(zip(accumulate(stored.gaps), drafts, strict=True))
