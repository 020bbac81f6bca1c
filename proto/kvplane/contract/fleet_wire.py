"""Fleet snapshots and placements to protobuf and back. Decoding trusts nothing.

Columns go by name. One that a peer or a record lacks is all 0.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kvplane.common.errors import MalformedError, SettingsError
from kvplane.contract import wire
from kvplane.contract.cost import PERMILLE
from kvplane.contract.fleet import NO_ROW, TABLES, Choices, FleetSnapshot, Placement, State
from kvplane.contract.footprint import Column
from kvplane.contract.snapshot import Table
from kvplane.v1 import placement_pb2 as pb

_CELL = np.dtype("<i8")
_MOST_QUEUES = 1 << 20  # to look at: each candidate costs a look at all of its node's
_SIGNED = ("priority", "source", "twin")
_POSITIVE = (
    *("kv_blocks", "max_num_seqs", "max_num_batched_tokens", "block_size"),
    *("prompt_tokens", "choices"),
)


def encode_snapshot(snapshot: FleetSnapshot, asked_ns: int = 0) -> pb.FleetSnapshot:
    message = pb.FleetSnapshot(
        node_names=snapshot.node_names, typical_output=snapshot.typical_output, asked_ns=asked_ns
    )
    for name in (*TABLES, *(snapshot.unknown.keys() - TABLES)):
        _pack(
            snapshot.table(name) if name in TABLES else snapshot.unknown[name], message.tables[name]
        )
    return message


def decode_snapshot(message: pb.FleetSnapshot) -> FleetSnapshot:
    """Its rows refer to rows that are there. `require_placeable` checks its amounts."""
    given = {name: _unpack(name, table) for name, table in message.tables.items()}
    known: dict[str, Any] = {
        name: kind(*_select(given.get(name, {}), kind._fields)) for name, kind in TABLES.items()
    }
    unknown = {
        name: {key: cells for key, cells in table.items() if key not in _fields(name)}
        for name, table in given.items()
    }
    snapshot = FleetSnapshot(
        node_names=list(message.node_names),
        typical_output=message.typical_output,
        unknown=unknown,
        **known,
    )
    if fault := _reference_fault(snapshot):
        raise MalformedError(f"the fleet's snapshot is unsound: {fault}")
    return snapshot


def require_placeable(snapshot: FleetSnapshot) -> None:
    """Apart from decoding, since the audit must keep whatever a router decided on by itself."""
    if fault := _amount_fault(snapshot):
        raise MalformedError(f"the fleet's snapshot is unsound: {fault}")


def require_size(snapshot: FleetSnapshot) -> None:
    """A larger one would keep a scheduler from its nodes for seconds."""
    queues = np.bincount(snapshot.queues.node, minlength=len(snapshot.node_names))
    rows = max(len(getattr(snapshot, name)[0]) for name in TABLES)
    if rows > wire.MAX_ROWS or queues[snapshot.candidates.node].sum() > _MOST_QUEUES:
        raise MalformedError("the fleet's snapshot is larger than a scheduler takes")


def encode_placement(placement: Placement) -> pb.Placement:
    message = pb.Placement(policy=wire.encode_policy(placement.policy, placement.version))
    _pack(placement.rows._asdict(), message.choices)
    return message


def decode_placement(message: pb.Placement, snapshot: FleetSnapshot) -> Placement:
    """It has a row for each of the snapshot's requests, and names only the snapshot's nodes."""
    try:
        policy = wire.decode_policy(message.policy)
    except SettingsError as error:
        raise MalformedError(f"the placement's policy is unsound: {error}") from None
    rows = Choices(*_select(_unpack("choices", message.choices), Choices._fields))
    if len(rows.node) != len(snapshot):
        raise MalformedError(f"the placement has {len(rows.node)} rows, not {len(snapshot)}")
    if not _within(np.append(rows.node, rows.runner_up), NO_ROW, len(snapshot.node_names)):
        raise MalformedError("the placement names a node that is not there")
    return Placement(policy=policy, version=message.policy.version, rows=rows)


def _fields(table: str) -> Sequence[str]:
    return TABLES[table]._fields if table in TABLES else ()


def _pack(columns: Table, into: pb.Table) -> None:
    for name, cells in columns.items():
        into.columns[name] = cells.astype(_CELL, copy=False).tobytes()


def _unpack(name: str, message: pb.Table) -> Table:
    packed = dict(message.columns)
    lengths = set(map(len, packed.values()))
    if len(lengths) > 1 or sum(lengths) % _CELL.itemsize:
        raise MalformedError(f"the columns of the {name[:80]} do not have one whole length")
    return {column: np.frombuffer(cells, _CELL) for column, cells in packed.items()}


def _select(given: Table, names: Sequence[str]) -> list[Column]:
    rows = max(map(len, given.values()), default=0)
    return [given[name] if name in given else np.zeros(rows, np.int64) for name in names]


def _within(cells: Column, least: int, end: int | Column) -> bool:
    return not ((cells < least) | (cells >= end)).any()


def _reference_fault(snapshot: FleetSnapshot) -> str | None:
    requests = snapshot.requests
    candidates = snapshot.candidates
    nodes = len(snapshot.nodes.role)
    if len(snapshot.node_names) != nodes:
        return "it does not have one name for each node"
    if not _within(np.append(candidates.node, snapshot.queues.node), 0, nodes):
        return "a candidate or a queue names a node that is not there"
    if not _within(candidates.request, 0, len(snapshot)):
        return "a candidate names a request that is not there"
    if not _within(requests.twin, NO_ROW, np.arange(len(snapshot))):
        return "a request comes before its twin"
    at_source = candidates.request[candidates.node == requests.source[candidates.request]]
    has_source = np.bincount(at_source, minlength=len(snapshot)) > 0
    is_unplaced = requests.state == State.UNPLACED.value
    if not np.where(is_unplaced, requests.source == NO_ROW, has_source).all():
        return "a request's source does not fit its state, or is none of its candidates"
    return None


def _amount_fault(snapshot: FleetSnapshot) -> str | None:
    for name, kind in TABLES.items():
        cells = np.array(getattr(snapshot, name))
        for column, least in zip(kind._fields, cells.min(axis=1, initial=1).tolist(), strict=True):
            if column not in _SIGNED and least < (column in _POSITIVE):
                return f"{name}.{column} cannot be {least}"
    if (experts := snapshot.nodes.expert_permille.max(initial=0)) > PERMILLE:
        return f"nodes.expert_permille cannot be {experts}"
    if snapshot.typical_output < 0:
        return f"typical_output cannot be {snapshot.typical_output}"
    return None
