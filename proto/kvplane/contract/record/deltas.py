"""Each decision of a segment as its changes to the one before, which it mostly repeats.

Encoding runs between a step and its tokens, so it works on whole columns.
"""

from collections.abc import Sequence
from operator import itemgetter, sub

import numpy as np

from kvplane.common.errors import MalformedError
from kvplane.contract import schema, wire
from kvplane.contract.footprint import Column
from kvplane.contract.plan import Plan
from kvplane.contract.snapshot import Mask, Snapshot, Table
from kvplane.v1 import decision_pb2, record_pb2


def _full_names(tables: dict[str, tuple[str, ...]]) -> list[str]:
    return [f"{table}.{column}" for table, columns in tables.items() for column in columns]


def _in_rows(columns: Sequence[str]) -> list[str]:
    """Those that `Rows` holds: the ones with a cell for each request, but for its number."""
    by_request = (name for name in columns if name.startswith(("verdicts.", "requests.")))
    return [name for name in by_request if name != "requests.number"]


FORMAT_2_COLUMNS = _full_names(schema.FROZEN)
_KNOWN = _full_names(schema.KNOWN)
COLUMNS = FORMAT_2_COLUMNS + [name for name in _KNOWN if name not in FORMAT_2_COLUMNS]
"""What this release writes. Format 2's come first, so that its readers can stop after them."""

_FORMAT_2_WIDTH = len(_in_rows(FORMAT_2_COLUMNS))
_in_stored_order = itemgetter(*map(_KNOWN.index, _in_rows(COLUMNS)))
_NONE = np.zeros(0, np.int64)


class Deltas:
    """The `Rows` of record.proto. It encodes COLUMNS, and decodes those that a header lists."""

    def __init__(self, columns: Sequence[str] = COLUMNS) -> None:
        self._columns = _in_rows(columns)
        self._numbers = _NONE
        self._table = np.zeros((len(self._columns), 0), np.int64)
        self._settings: tuple[object, ...] = ()
        self._encoded_settings = b""

    def encode(self, snapshot: Snapshot, plan: Plan, into: record_pb2.Decision) -> None:
        self._encode_rest(snapshot, plan, into)
        numbers = snapshot.requests.number
        columns = _in_stored_order((*plan.rows, *snapshot.requests))
        table = np.concatenate(columns).reshape(len(columns), -1)
        expected = self._table
        new = _NONE
        oldest = 0
        if numbers.tobytes() != self._numbers.tobytes():
            expected, places, is_new = self._aligned(numbers)
            new = is_new.nonzero()[0]
            oldest = int(is_new.argmin())
            left = np.ones(len(self._numbers), np.bool_)
            left[places[~is_new]] = False
            into.rows.gone.extend(self._numbers[left].tolist())
            into.rows.added.extend(_gaps(numbers[new]))
        # Most requests move on as the oldest one does.
        changes = table - expected
        shifts = changes[:, oldest : oldest + 1].copy()
        changes -= shifts
        if len(new):
            changes[:, new] = table[:, new]
        _write_changes(shifts.ravel().tolist(), changes, into.rows)
        self._numbers = numbers
        self._table = table

    def decode(self, decision: record_pb2.Decision) -> tuple[Snapshot, Plan]:
        try:
            self._apply(decision.rows)
        except (ValueError, IndexError) as error:
            raise MalformedError(f"a decision's rows do not fit together: {error}") from None
        tables: dict[str, Table] = {"requests": {"number": self._numbers}, "verdicts": {}}
        for name, cells in zip(self._columns, self._table, strict=True):
            table, _, column = name.partition(".")
            tables[table][column] = cells
        snapshot = wire.decode_snapshot(decision.snapshot, tables["requests"])
        return snapshot, wire.decode_plan(decision.plan, tables["verdicts"])

    def _apply(self, rows: record_pb2.Rows) -> None:
        numbers = self._numbers
        table = self._table
        new = _NONE
        if rows.gone or rows.added:
            added = np.cumsum(rows.added[:], dtype=np.int64)
            numbers = np.union1d(np.setdiff1d(numbers, rows.gone[:]), added)
            table, _, is_new = self._aligned(numbers)
            new = is_new.nonzero()[0]
        shifts = np.array(rows.shifts[:] + rows.more_shifts[:], np.int64)
        table = table + shifts.reshape(len(table), 1)
        table[:, new] = 0
        cells = np.cumsum(rows.gaps[:] + rows.more_gaps[:], dtype=np.int64)
        table.flat[cells] += np.array(rows.values[:] + rows.more_values[:], np.int64)
        self._numbers = numbers
        self._table = table

    def _aligned(self, numbers: Column) -> tuple[Column, Column, Mask]:
        """For each number: its row of the last table, that row's index, and whether it is new."""
        places = self._numbers[:-1].searchsorted(numbers)
        if not len(self._numbers):
            zeros = np.zeros((len(self._table), len(numbers)), np.int64)
            return zeros, places, np.ones(len(numbers), bool)
        return self._table.take(places, axis=1), places, self._numbers[places] != numbers

    def _encode_rest(self, snapshot: Snapshot, plan: Plan, into: record_pb2.Decision) -> None:
        """All but `Rows`. What seldom changes is encoded only when it does."""
        node = snapshot.limits, snapshot.footprint, snapshot.cost
        settings = (*node, plan.policy, plan.policy_version)
        if settings != self._settings:
            full = wire.encode_snapshot(snapshot)
            self._settings = settings
            self._encoded_settings = record_pb2.Decision(
                snapshot=decision_pb2.Snapshot(limits=full.limits, cost=full.cost),
                plan=decision_pb2.Plan(policy=wire.encode_plan(plan).policy),
            ).SerializeToString()
        into.MergeFromString(self._encoded_settings)
        stated = into.snapshot
        stated.step = snapshot.step
        stated.now_ns = snapshot.now_ns
        stated.free_blocks = snapshot.free_blocks
        stated.free_swap_blocks = snapshot.free_swap_blocks
        if len(snapshot.runs.parent):
            stated.runs.MergeFrom(decision_pb2.Runs(**wire.pack("runs", snapshot.table("runs"))))
        if len(snapshot.backlog.first):
            backlog = wire.pack("backlog", snapshot.table("backlog"))
            stated.backlog.MergeFrom(decision_pb2.Backlog(**backlog))
        if snapshot.has_images:
            images = wire.pack("images", snapshot.table("images"))
            stated.images.MergeFrom(decision_pb2.Images(**images))
        answered = into.plan
        answered.step = plan.step
        answered.lease = plan.lease
        if plan.unknown:  # the header cannot list them: a scheduler may be upgraded at any step
            answered.MergeFrom(decision_pb2.Plan(**wire.pack("verdicts", plan.unknown)))


class Format1Deltas:
    def __init__(self) -> None:
        self._numbers = _NONE
        self._table = _NONE

    def decode(self, decision: record_pb2.Decision) -> tuple[Snapshot, Plan]:
        names = schema.FROZEN["requests"]
        stored = wire.unpack("requests", decision.snapshot.requests)
        numbers, *differences = schema.select("requests", stored, names)
        table = np.array(differences)
        if len(self._numbers):
            places = self._numbers[:-1].searchsorted(numbers)
            table += self._table[:, places] * (self._numbers[places] == numbers)
        self._numbers = numbers
        self._table = table
        requests = dict(zip(names, (numbers, *table), strict=True))
        return wire.decode_snapshot(decision.snapshot, requests), wire.decode_plan(decision.plan)


def _write_changes(shifts: list[int], changes: Column, into: record_pb2.Rows) -> None:
    """Each list is cut where format 2's columns end, and goes on in a field of its own."""
    cells = (changes.ravel() != 0).nonzero()[0]
    gaps = _gaps(cells)
    values = changes.take(cells).tolist()
    if len(shifts) > _FORMAT_2_WIDTH:
        cut = np.count_nonzero(changes[:_FORMAT_2_WIDTH])
        into.more_shifts.extend(shifts[_FORMAT_2_WIDTH:])
        into.more_gaps.extend(gaps[cut:])
        into.more_values.extend(values[cut:])
        del shifts[_FORMAT_2_WIDTH:], gaps[cut:], values[cut:]
    into.shifts.extend(shifts)
    into.gaps.extend(gaps)
    into.values.extend(values)


def _gaps(rising: Column) -> list[int]:
    values: list[int] = rising.tolist()
    return list(map(sub, values, [0, *values]))
