"""Each decision of a segment as its changes to the one before, which it mostly repeats.

Encoding runs between a step and its tokens, so it works on whole columns.
"""

from dataclasses import replace
from operator import sub

import numpy as np

from kvplane.common.errors import MalformedError
from kvplane.contract import wire
from kvplane.contract.footprint import Column
from kvplane.contract.plan import Plan, Verdicts
from kvplane.contract.snapshot import Mask, Requests, Snapshot
from kvplane.v1 import decision_pb2, record_pb2

_PLAN_WIDTH = len(Verdicts._fields)
_WIDTH = _PLAN_WIDTH + len(Requests._fields) - 1
_NONE = np.zeros(0, np.int64)
_NO_REQUESTS = Requests(*[_NONE] * len(Requests._fields))


class Deltas:
    """The `Rows` of record.proto."""

    def __init__(self) -> None:
        self._numbers, self._table = _NONE, np.zeros((_WIDTH, 0), np.int64)
        self._settings: tuple[object, ...] = ()
        self._encoded_settings = b""

    def encode(self, snapshot: Snapshot, plan: Plan, into: record_pb2.Decision) -> None:
        self._encode_rest(snapshot, plan, into)
        numbers, rows, before = snapshot.requests.number, into.rows, self._numbers
        table = np.concatenate((*plan.rows, *snapshot.requests[1:])).reshape(_WIDTH, -1)
        expected, new, oldest = self._table, _NONE, 0
        if numbers.tobytes() != before.tobytes():
            expected, places, is_new = self._aligned(numbers)
            new, oldest = is_new.nonzero()[0], int(is_new.argmin())
            left = np.ones(len(before), np.bool_)
            left[places[~is_new]] = False
            rows.gone.extend(before[left].tolist())
            rows.added.extend(_gaps(numbers[new]))
        # Most requests move on as the oldest one does.
        changes = table - expected
        shifts = changes[:, oldest : oldest + 1].copy()
        changes -= shifts
        if len(new):
            changes[:, new] = table[:, new]
        cells = (changes.ravel() != 0).nonzero()[0]
        rows.shifts.extend(shifts.ravel().tolist())
        rows.gaps.extend(_gaps(cells))
        rows.values.extend(changes.take(cells).tolist())
        self._numbers, self._table = numbers, table

    def decode(self, decision: record_pb2.Decision) -> tuple[Snapshot, Plan]:
        rows, numbers, table, is_new = decision.rows, self._numbers, self._table, _NONE != 0
        try:
            if rows.gone or rows.added:
                added = np.cumsum(rows.added[:], dtype=np.int64)
                numbers = np.union1d(np.setdiff1d(numbers, rows.gone[:]), added)
                table, _, is_new = self._aligned(numbers)
            table = table + np.array(rows.shifts[:], np.int64)[:, None]
            table[:, is_new.nonzero()[0]] = 0
            cells = np.cumsum(rows.gaps[:], dtype=np.int64)
            table.flat[cells] += np.array(rows.values[:], np.int64)
        except (ValueError, IndexError) as error:
            raise MalformedError(f"a decision's rows do not fit together: {error}") from None
        self._numbers, self._table = numbers, table
        snapshot = _whole(decision.snapshot, Requests(numbers, *table[_PLAN_WIDTH:]))
        plan = replace(wire.decode_plan(decision.plan), rows=Verdicts(*table[:_PLAN_WIDTH]))
        return snapshot, plan

    def _aligned(self, numbers: Column) -> tuple[Column, Column, Mask]:
        """For each number: its row of the last table, that row's index, and whether it is new."""
        places = self._numbers[:-1].searchsorted(numbers)
        if not len(self._numbers):
            return np.zeros((_WIDTH, len(numbers)), np.int64), places, np.ones(len(numbers), bool)
        return self._table.take(places, axis=1), places, self._numbers[places] != numbers

    def _encode_rest(self, snapshot: Snapshot, plan: Plan, into: record_pb2.Decision) -> None:
        """All but the table. What seldom changes is encoded only when it does."""
        node = snapshot.limits, snapshot.footprint, snapshot.cost
        if (settings := (*node, plan.policy, plan.policy_version)) != self._settings:
            full, policy = wire.encode_snapshot(snapshot), wire.encode_plan(plan).policy
            self._settings = settings
            self._encoded_settings = record_pb2.Decision(
                snapshot=decision_pb2.Snapshot(limits=full.limits, cost=full.cost),
                plan=decision_pb2.Plan(policy=policy),
            ).SerializeToString()
        into.MergeFromString(self._encoded_settings)
        stated, answered = into.snapshot, into.plan
        stated.step, stated.now_ns = snapshot.step, snapshot.now_ns
        stated.free_blocks, stated.free_swap_blocks = (
            snapshot.free_blocks,
            snapshot.free_swap_blocks,
        )
        answered.step, answered.lease = plan.step, plan.lease
        for message, table in ((stated.runs, snapshot.runs), (stated.backlog, snapshot.backlog)):
            for name, column in wire.pack(table).items() if len(table[0]) else ():
                setattr(message, name, column)


class Format1Deltas:
    def __init__(self) -> None:
        self._previous = _NO_REQUESTS

    def decode(self, decision: record_pb2.Decision) -> tuple[Snapshot, Plan]:
        previous = self._previous
        requests = Requests(*wire.unpack(decision.snapshot.requests, Requests._fields))
        if len(previous.number):
            rows = previous.number[:-1].searchsorted(requests.number)
            carried = np.array(previous[1:])[:, rows] * (previous.number[rows] == requests.number)
            requests = Requests(requests.number, *(np.array(requests[1:]) + carried))
        self._previous = requests
        return _whole(decision.snapshot, requests), wire.decode_plan(decision.plan)


def _gaps(rising: Column) -> list[int]:
    values: list[int] = rising.tolist()
    return list(map(sub, values, [0, *values]))


def _whole(message: decision_pb2.Snapshot, requests: Requests) -> Snapshot:
    whole = decision_pb2.Snapshot()
    whole.CopyFrom(message)
    whole.requests.CopyFrom(decision_pb2.Requests(**wire.pack(requests)))
    return wire.decode_snapshot(whole)
