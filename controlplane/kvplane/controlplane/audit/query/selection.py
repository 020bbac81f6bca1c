"""The part of the audit that a command looks at."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from kvplane.common.errors import MalformedError, UserError
from kvplane.contract.record import epoch as epoch_name
from kvplane.contract.record.segment import NewerFormatError, Segment
from kvplane.controlplane.audit.query.sql import part_of
from kvplane.controlplane.audit.store.tables import PAYLOAD, epochs, requests, segments

Conditions = list[sa.ColumnElement[bool]]


def on_node(table: sa.Table, name: str) -> sa.ColumnElement[bool]:
    """The rows of the node of this name, or of all nodes on the host of this name."""
    on_host = part_of(table.c.epoch, epoch_name.HOST) == epoch_name.tag(name)
    return (table.c.node == name) | on_host


@dataclass(frozen=True)
class Selection:
    node: str | None = None  # or a host
    epoch: str | None = None
    since: datetime | None = None
    until: datetime | None = None

    def __post_init__(self) -> None:
        if self.since and self.until and self.since > self.until:
            raise UserError("--since is later than --until. Swap them.")

    def of_epochs(self) -> Conditions:
        return self._where(epochs, epochs.c.started_at, epochs.c.last_at)

    def of_segments(self) -> Conditions:
        return self._where(segments, segments.c.opened_at, segments.c.closed_at)

    def of_requests(self) -> Conditions:
        """Those that were live at any of its time."""
        conditions = self._where(requests, requests.c.arrived_at, None)
        if self.since:
            lively = sa.select(epochs.c.epoch).where(epochs.c.last_at >= self.since)
            unfinished = requests.c.ended_at.is_(None) & requests.c.epoch.in_(lively)
            conditions.append((requests.c.ended_at >= self.since) | unfinished)
        return conditions

    def epochs(self, connection: sa.Connection) -> list[sa.RowMapping]:
        query = sa.select(epochs).where(*self.of_epochs()).order_by("started_at", "epoch")
        return list(connection.execute(query).mappings())

    def segments(self, connection: sa.Connection, epoch: sa.RowMapping) -> Iterator[Segment]:
        query = sa.select(segments.c.sequence, PAYLOAD).where(*self.of_segments())
        query = query.filter_by(node=epoch["node"], epoch=epoch["epoch"]).order_by("sequence")
        for sequence, payload in connection.execute(query.execution_options(yield_per=16)):
            try:
                yield Segment.from_payload(payload)
            except (MalformedError, NewerFormatError) as error:
                cause = str(error).rstrip(".")
                raise UserError(
                    f"Cannot use segment {sequence} of epoch {epoch['epoch']}: {cause}. "
                    "Run `kvplane audit verify`, and leave the segment out with --since."
                ) from None

    def _where(
        self, table: sa.Table, start: sa.Column[datetime], end: sa.Column[datetime] | None
    ) -> Conditions:
        conditions = []
        if self.node is not None:
            conditions.append(on_node(table, self.node))
        if self.epoch is not None:
            conditions.append(table.c.epoch == self.epoch)
        if self.until:
            conditions.append(start <= self.until)
        if self.since and end is not None:
            conditions.append(end >= self.since)
        return conditions
