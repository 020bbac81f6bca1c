"""A node's settings, which only its decisions hold, and so only until they are pruned."""

from collections.abc import Iterator
from contextlib import suppress

import sqlalchemy as sa

from kvplane.common.errors import MalformedError
from kvplane.contract.footprint import Footprint
from kvplane.contract.plan import Plan
from kvplane.contract.record.segment import NewerFormatError, Segment
from kvplane.contract.snapshot import Snapshot
from kvplane.controlplane.audit.store.tables import PAYLOAD, segments

_USUAL_FOOTPRINT = Footprint(block_size=16)


def footprint_of(connection: sa.Connection, node: str, epoch: str) -> Footprint:
    known = (snapshot.footprint for snapshot, _ in decisions(connection, node, epoch))
    return next(known, _USUAL_FOOTPRINT)


def decisions(
    connection: sa.Connection, node: str, epoch: str, sequence: int = 0
) -> Iterator[tuple[Snapshot, Plan]]:
    """Those of the first segment from `sequence` on that has any."""
    query = sa.select(PAYLOAD).filter_by(node=node, epoch=epoch)
    query = query.where(segments.c.sequence >= sequence, segments.c.decisions > 0)
    if payload := connection.scalar(query.order_by(segments.c.sequence).limit(1)):
        with suppress(MalformedError, NewerFormatError):  # `verify` names it
            yield from (decided for _, decided in Segment.from_payload(payload).turns() if decided)
