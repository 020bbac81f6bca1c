"""A request's drafted and image tokens, which only the segment of its end holds.

The tables have no columns for them, so that schedulers of earlier releases make the same rows.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import sqlalchemy as sa

from kvplane.common.errors import MalformedError
from kvplane.contract.record.segment import NewerFormatError, Segment
from kvplane.controlplane.audit.query.decisions import decisions
from kvplane.controlplane.audit.store.tables import PAYLOAD
from kvplane.v1.record_pb2 import RequestRecord

Counts = dict[str, int | None]


def counts_of(end: RequestRecord) -> Counts:
    return {
        "drafted_tokens": end.drafted_tokens,
        "accepted_tokens": end.accepted_tokens,
        "image_spans": len(end.images),
        "image_tokens": sum(span.length for span in end.images),
        "encoded_tokens": end.encoded_tokens,
    }


_UNKNOWN: Counts = dict.fromkeys(counts_of(RequestRecord()))


def read_counts(connection: sa.Connection, rows: Sequence[Mapping[Any, Any]]) -> list[Counts]:
    """For rows of requests or earlier attempts.

    All are None without an end, once its segment is pruned, and on a node that counts none.
    """
    is_plain = cache(partial(_is_plain, connection))
    found = [_UNKNOWN] * len(rows)
    by_segment = defaultdict(list)
    for place, row in enumerate(rows):
        if row["output_tokens"] is not None and not is_plain(row["node"], row["epoch"]):
            by_segment[row["node"], row["epoch"], row["sequence"]].append(place)
    for key, places in by_segment.items():
        ends = _ends(connection, *key)
        for place in places:
            found[place] = ends.get((rows[place]["id"], rows[place]["attempt"]), _UNKNOWN)
    return found


def _is_plain(connection: sa.Connection, node: str, epoch: str) -> bool:
    """Whether it had neither drafter nor encoder, so that its segments need not be read."""
    for snapshot, _ in decisions(connection, node, epoch):
        return not (snapshot.limits.num_speculative_tokens or snapshot.limits.encoder_budget)
    return False


def _ends(
    connection: sa.Connection, node: str, epoch: str, sequence: int | None
) -> dict[tuple[str, int], Counts]:
    query = sa.select(PAYLOAD).filter_by(node=node, epoch=epoch, sequence=sequence)
    if payload := connection.scalar(query):
        with suppress(MalformedError, NewerFormatError):  # `verify` names it
            entries = Segment.from_payload(payload).entries
            return {(e.id, e.attempt): counts_of(e) for entry in entries for e in entry.ends}
    return {}
