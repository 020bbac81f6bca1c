"""`verify`: walks each epoch's chain of segments, and compares the tables with what it finds.

`redecide` judges the plans in each segment, and `stored_rows` reads rows that may be damaged.

A fault is something that an intact audit cannot hold. What a node could not record, or has not
yet shipped, or shipped to another database, is reported apart.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import sqlalchemy as sa

from kvplane.common.errors import MalformedError
from kvplane.contract.fleet import Why
from kvplane.contract.plan import Outlook, Reason
from kvplane.contract.record.segment import NewerFormatError, Segment
from kvplane.controlplane.audit.query.selection import Selection
from kvplane.controlplane.audit.store.commit import fitted
from kvplane.controlplane.audit.store.database import Database
from kvplane.controlplane.audit.store.projection import Projection, Row, checksum, is_final
from kvplane.controlplane.audit.store.tables import (
    ATTEMPTS,
    DERIVED,
    PROJECTED,
    earlier_attempts,
    epochs,
    requests,
    segments,
)
from kvplane.controlplane.audit.verify import stored_rows as stored
from kvplane.controlplane.audit.verify.placings import placing_faults
from kvplane.controlplane.audit.verify.redecide import Kind, Scrutiny, Steps

_CODES: dict[str, type[IntEnum]] = {"reason": Reason, "outlook": Outlook, "why": Why}


class Head(NamedTuple):
    """The end of an epoch's chain, as it once was."""

    epoch: str
    segments: int
    head: bytes


@dataclass
class Findings:
    faults: list[str] = field(default_factory=list)
    gaps: list[Row] = field(default_factory=list)
    unsealed: list[Row] = field(default_factory=list)
    begun_elsewhere: list[Row] = field(default_factory=list)
    checked: Counter[str] = field(default_factory=Counter)
    decisions: Counter[Kind] = field(default_factory=Counter)
    unknown_columns: Counter[str] = field(default_factory=Counter)  # decisions, by TABLE.COLUMN

    def checked_by(self, *scrutinies: Scrutiny) -> Counter[Kind]:
        found = sorted(each for each in self.decisions if each.scrutiny in scrutinies)
        return Counter({kind: self.decisions[kind] for kind in found})


def verify(
    database: Database,
    selection: Selection,
    heads: Sequence[Head] = (),
    on_segment: Callable[[], object] = lambda: None,
) -> Findings:
    findings = Findings()
    with database.transaction() as connection:
        stored.tolerate_bad_text(connection)
        for epoch in list(stored.read(connection, epochs, *selection.of_epochs())):
            findings.faults += _Epoch(connection, epoch, findings).faults(selection, on_segment)
        if selection == Selection():
            findings.faults += _strays(connection)
        for head in heads:
            findings.faults += _head_faults(connection, head)
    findings.checked["replayed"] = findings.checked_by(Scrutiny.REPLAY).total()
    findings.checked["safety_only"] = findings.checked_by(Scrutiny.SAFETY).total()
    return findings


class _Epoch:
    def __init__(self, connection: sa.Connection, row: Row, findings: Findings) -> None:
        self._connection = connection
        self._row = row
        self._findings = findings
        self._steps = Steps()
        self._previous_hash: bytes | None = None  # None if the segment before is not to be had
        self._unfinished: dict[object, Row] = {}  # by key; a later segment may replace them

    def faults(self, selection: Selection, on_segment: Callable[[], object]) -> Iterator[str]:
        row = self._row
        findings = self._findings
        if not all(type(row[name]) is int for name in ("pruned", "segments", "kept_rows")):
            yield f"{stored.name(epochs, row)} is damaged"
            return
        if not 0 <= row["pruned"] <= row["segments"]:
            yield f"{stored.name(epochs, row)} cannot have {row['pruned']} pruned segments"
        if not selection.since:
            self._previous_hash = row["pruned_head"]
            yield from self._kept_rows()
        yield from self._chain(selection, on_segment)
        if self._previous_hash not in (None, row["head"]):
            yield f"{stored.name(epochs, row)} has a head that is not its last segment's hash"
        yield from self._never_ended()
        yield from self._not_displaced()
        findings.checked["epochs"] += 1
        findings.decisions += self._steps.decisions
        findings.unknown_columns += self._steps.unknown_columns
        if not row["sealed"]:
            findings.unsealed.append({name: row[name] for name in ("node", "epoch", "last_at")})

    def _chain(self, selection: Selection, on_segment: Callable[[], object]) -> Iterator[str]:
        expected = self._row["pruned"]
        end = self._row["segments"]
        own = (segments.c.node == self._row["node"]) & (segments.c.epoch == self._row["epoch"])
        query = sa.select(stored.unchecked(segments.c.sequence)).where(own)
        if selection.since:  # all from there on, since a node's clock may have been set back
            first = sa.select(sa.func.min(segments.c.sequence)).where(own, *selection.of_segments())
            query = query.where(segments.c.sequence >= first.correlate(None).scalar_subquery())
        found = self._connection.scalars(query)
        present = sorted(each for each in found if type(each) is int and expected <= each < end)
        if present and (self._began_elsewhere(own, present[0]) or selection.since):
            expected = present[0]
        for sequence in present:
            if sequence > expected:
                yield from self._missing(expected, sequence - 1)
            [row] = stored.read(self._connection, segments, own, segments.c.sequence == sequence)
            yield from self._segment(row)
            on_segment()
            expected = sequence + 1
        if expected < end:
            yield from self._missing(expected, end - 1)

    def _began_elsewhere(self, own: sa.ColumnElement[bool], first: int) -> bool:
        """Whether this database never had the segments before `first`. If so, note that.

        A deletion leaves the epoch's row naming another start, and may leave the segments' rows.
        """
        epoch = self._row
        if epoch["pruned"] or not epoch["pruned_head"] or not first:
            return False
        [segment] = stored.read(self._connection, segments, own, segments.c.sequence == first)
        earlier = (
            sa.exists().where(table.c.epoch == epoch["epoch"], table.c.sequence < first)
            for table in DERIVED
        )
        has_earlier_rows = self._connection.scalar(sa.select(sa.or_(*earlier)))
        if segment["previous_hash"] != epoch["pruned_head"] or has_earlier_rows:
            return False
        where = {name: segment[name] for name in ("node", "epoch", "sequence", "previous_hash")}
        self._findings.begun_elsewhere.append(where)
        return True

    def _missing(self, first: int, last: int) -> Iterator[str]:
        name = stored.name(segments, self._row | {"sequence": first})
        yield f"{name} is missing" + (f", and so are all up to {last}" if last > first else "")
        self._lose_track()

    def _lose_track(self) -> None:
        self._previous_hash = None
        self._unfinished.clear()  # their ends may be in what is lost
        self._steps.lose_track()

    def _segment(self, row: Row) -> Iterator[str]:
        name = stored.name(segments, row)
        try:
            if not isinstance(row["payload"], bytes):
                raise MalformedError("the payload is not binary")
            segment = Segment.from_payload(row["payload"])
            projection = Projection(segment, row["payload"])
            if row["checksum"] is None:
                yield f"{name} has no checksum. After an upgrade, run `kvplane db upgrade`"
            elif wrong := stored.differences(row, _as_stored(projection.segment, row)):
                yield f"{name}: {wrong}"
            if self._previous_hash not in (None, segment.header.previous_hash):
                yield f"{name} does not continue the chain: it or the one before was replaced"
            self._previous_hash = segment.hash
            yield from (f"{name}, {fault}" for fault in self._steps.faults(segment))
            counts = self._findings.checked, self._findings.unknown_columns
            yield from (f"{name}, {fault}" for fault in placing_faults(segment, *counts))
        except (MalformedError, NewerFormatError) as error:
            yield f"{name}: {error}"
            self._lose_track()
            return
        yield from self._epoch_cells(projection.epoch)
        for table in PROJECTED:
            yield from self._rows(table, row["sequence"], projection.rows[table])
        self._findings.checked.update(segments=1, decisions=projection.segment["decisions"])
        if lost := projection.segment["lost_entries"]:
            where = {name: projection.segment[name] for name in ("node", "epoch", "sequence")}
            self._findings.gaps.append(where | {"lost_entries": lost})

    def _epoch_cells(self, seen: Row) -> Iterator[str]:
        names = ["format", "started_at"] if seen["segments"] == 1 else []
        names += ["last_at", "sealed"] if seen["segments"] == self._row["segments"] else []
        if wrong := stored.differences(self._row, {name: seen[name] for name in names}):
            yield f"{stored.name(epochs, self._row)}: {wrong}"

    def _rows(self, table: sa.Table, sequence: int, recorded: list[Row]) -> Iterator[str]:
        found = {}
        for home in _homes(table):
            where = home.c.epoch == self._row["epoch"], home.c.sequence == sequence
            for row in stored.read(self._connection, home, *where):
                found[stored.key(table, row)] = row
                self._findings.checked[home.name] += 1
        for row in recorded:
            key = stored.key(table, row)
            match = found.pop(key, None)
            row = _as_stored(row, match)
            if table is requests:
                self._unfinished.pop(key, None)
            if match is None and not is_final(row):
                self._unfinished[key] = row
            else:
                yield from self._compare(table, match, row)
        for row in found.values():
            yield f"{stored.name(table, row)} is not in the record of segment {sequence}"

    def _compare(self, table: sa.Table, row: Row | None, recorded: Row) -> Iterator[str]:
        for home in _homes(table):  # it may only have been moved to another segment
            if row is None:
                own = (home.c[name] == recorded[name] for name in stored.key_names(table))
                row = next(stored.read(self._connection, home, *own), None)
        if row is None:
            yield f"{stored.name(table, recorded)} is missing"
        elif wrong := stored.differences(row, recorded):
            yield f"{stored.name(table, recorded)}: {wrong}"

    def _never_ended(self) -> Iterator[str]:
        for row in self._unfinished.values():
            yield from self._compare(requests, None, row)

    def _not_displaced(self) -> Iterator[str]:
        """Among the earlier attempts, a request's last one would be hidden from every total."""
        cell = earlier_attempts.c
        has_later = sa.exists().where(requests.c.id == cell.id, requests.c.attempt > cell.attempt)
        own = cell.epoch == self._row["epoch"]
        for row in stored.read(self._connection, earlier_attempts, own, ~has_later):
            yield f"{stored.name(earlier_attempts, row)} has no later attempt in requests"

    def _kept_rows(self) -> Iterator[str]:
        """Rows that have outlived their segments answer to their checksums and to a count."""
        epoch = self._row
        final = 0
        for table in DERIVED:
            kept = table.c.epoch == epoch["epoch"], table.c.sequence < epoch["pruned"]
            for row in stored.read(self._connection, table, *kept, many=True):
                final += is_final(row)
                self._findings.checked["kept_rows"] += 1
                if row["checksum"] != checksum(row):
                    yield f"{stored.name(table, row)} does not match its checksum"
        if final != epoch["kept_rows"]:
            yield (
                f"{stored.name(epochs, epoch)} should have {epoch['kept_rows']} rows of requests, "
                f"events and the like from its pruned segments, and has {final}"
            )


def _homes(table: sa.Table) -> Sequence[sa.Table]:
    """Where a segment's rows for this table may be."""
    return ATTEMPTS if table is requests else [table]


def _as_stored(recorded: Row, found: Row | None) -> Row:
    """A row that its database refused was stored in a form that fits."""
    if found and found["checksum"] == recorded["checksum"]:
        return recorded
    return fitted(_with_numbers(recorded, found) if found else recorded)


def _with_numbers(recorded: Row, found: Row) -> Row:
    """A scheduler of an earlier release stores a code that it has no name for as `code_N`."""
    numbered = {
        cell: f"code_{code.value}"
        for cell, kind in _CODES.items()
        for code in kind
        if recorded.get(cell) == code.name.lower() and found[cell] == f"code_{code.value}"
    }
    row = recorded | numbered
    return row | {"checksum": checksum(row)}


def _strays(connection: sa.Connection) -> Iterator[str]:
    """Rows that no epoch's walk has met."""
    for table in (segments, *DERIVED):
        sequence = table.c.sequence
        first = epochs.c.pruned if table is segments else 0
        placed = [epochs.c.epoch == table.c.epoch, sequence.between(first, epochs.c.segments - 1)]
        placed.append(sa.cast(sequence, sa.BigInteger) == sequence)
        if table is segments:
            placed.append(epochs.c.node == segments.c.node)
        for row in stored.read(connection, table, ~sa.exists().where(*placed)):
            yield f"{stored.name(table, row)} belongs to no epoch's chain"


def _head_faults(connection: sa.Connection, head: Head) -> Iterator[str]:
    epoch = next(stored.read(connection, epochs, epochs.c.epoch == head.epoch), None)
    name = stored.name(epochs, head._asdict())
    if epoch is None:
        yield f"{name} is among the exported heads, and not in the database"
    elif type(epoch["segments"]) is not int or epoch["segments"] < head.segments:
        yield f"{name} had {head.segments} segments at the export, and has {epoch['segments']}"
    else:
        where = {"node": epoch["node"], "epoch": head.epoch, "sequence": head.segments - 1}
        rows = stored.read(connection, segments, *(segments.c[k] == v for k, v in where.items()))
        found = next((row["hash"] for row in rows), None)
        if epoch["pruned"] == head.segments:
            found = epoch["pruned_head"]
        elif found is None:  # the head may be the last that another database got
            after = (segments.c[k] == v for k, v in (where | {"sequence": head.segments}).items())
            rows = stored.read(connection, segments, *after)
            found = next((row["previous_hash"] for row in rows), None)
        if found not in (None, head.head):
            yield f"{stored.name(segments, where)} is not the one whose hash was exported"
