"""Snapshots and plans to protobuf and back. Decoding trusts nothing."""

from collections.abc import Collection
from dataclasses import asdict
from functools import lru_cache
from typing import Any

import numpy as np

from kvplane.common.errors import MalformedError, SettingsError
from kvplane.contract import schema
from kvplane.contract.cost import PERMILLE, StepCost
from kvplane.contract.footprint import Footprint
from kvplane.contract.plan import Plan, Verdicts
from kvplane.contract.settings import (
    LARGEST_SETTING,
    Limits,
    PolicySettings,
    ServiceClass,
    TenantWeight,
    require_range,
)
from kvplane.contract.snapshot import (
    NO_IMAGES,
    NO_RUN,
    TABLES,
    Backlog,
    Images,
    Requests,
    Runs,
    Snapshot,
    Table,
)
from kvplane.v1 import decision_pb2 as pb

MAX_MESSAGE_BYTES = 64 << 20

MAX_ROWS = 1 << 16
"""Of each table. A larger snapshot would keep a scheduler from its other nodes for seconds."""

_MOST_LAYER_GROUPS = 1024
_DEAREST_PS = 1 << 56  # 20 hours, and sums of it fit an int64
_CELL = np.dtype("<i8")
_TableMessage = pb.Requests | pb.Runs | pb.Backlog | pb.Images | pb.Plan
_TEXT_TABLES = tuple(name for name in TABLES if name != "images")


def pack(table: str, columns: Table) -> dict[str, Any]:
    """The fields of the table's message. An added column that is all 0 is left out."""
    frozen = schema.FROZEN.get(table, ())
    added = {
        name: cells.astype(_CELL, copy=False).tobytes()
        for name, cells in columns.items()
        if name in frozen or np.count_nonzero(cells)
    }
    fields = {name: added.pop(name) for name in frozen if name in added}
    return {**fields, "added": added} if added else fields


def unpack(table: str, message: _TableMessage) -> Table:
    """The columns that the message holds."""
    packed = {name: getattr(message, name) for name in schema.FROZEN.get(table, ())}
    if message.added:
        packed = dict(message.added) | packed
    try:
        return {name: np.frombuffer(cells, _CELL) for name, cells in packed.items() if cells}
    except ValueError:
        raise MalformedError(f"the columns of the {table} do not have one whole length") from None


def encode_snapshot(snapshot: Snapshot) -> pb.Snapshot:
    names = TABLES if snapshot.has_images else _TEXT_TABLES
    tables: dict[str, Any] = {name: pack(name, snapshot.table(name)) for name in names}
    return pb.Snapshot(
        step=snapshot.step,
        now_ns=snapshot.now_ns,
        limits=_encode_limits(snapshot.limits, snapshot.footprint),
        free_blocks=snapshot.free_blocks,
        free_swap_blocks=snapshot.free_swap_blocks,
        cost=_encode_cost(snapshot.cost),
        **tables,
    )


def require_size(message: pb.Snapshot) -> None:
    """Apart from decoding, since the audit must keep whatever a node decided on by itself."""
    firsts = message.requests.number, message.runs.parent, message.backlog.priority
    rows = max(map(len, firsts)) // _CELL.itemsize
    if rows > MAX_ROWS:
        raise MalformedError(
            f"the snapshot has {rows} rows, and a scheduler takes {MAX_ROWS}. "
            "Lower the node's --waiting-window or --max-num-queued-reqs"
        )


def decode_snapshot(message: pb.Snapshot, requests: Table | None = None) -> Snapshot:
    """`requests` stands in for the message's own, which a record stores apart."""
    stated = message.limits
    try:
        limits = Limits(**_values(stated, Limits))
        require_range("block_size", stated.block_size, 1)
        require_range("state_blocks", stated.state_blocks, 0)
    except SettingsError as error:
        raise MalformedError(f"the snapshot's limits are unsound: {error}") from None
    names = TABLES if message.HasField("images") else _TEXT_TABLES
    tables = {name: unpack(name, getattr(message, name)) for name in names}
    images = NO_IMAGES
    if "images" in tables:
        images = Images(*schema.select("images", tables["images"], Images._fields))
    if requests is not None:
        tables["requests"] = requests
    snapshot = Snapshot(
        step=message.step,
        now_ns=message.now_ns,
        limits=limits,
        footprint=Footprint(stated.block_size, tuple(stated.layer_windows), stated.state_blocks),
        free_blocks=message.free_blocks,
        requests=Requests(*schema.select("requests", tables["requests"], Requests._fields)),
        runs=Runs(*schema.select("runs", tables["runs"], Runs._fields)),
        backlog=Backlog(*schema.select("backlog", tables["backlog"], Backlog._fields)),
        free_swap_blocks=message.free_swap_blocks,
        cost=StepCost(**_values(message.cost, StepCost)),
        images=images,
        unknown={name: schema.unknown(name, table) for name, table in tables.items()},
    )
    if fault := _snapshot_fault(snapshot) or _draft_fault(snapshot) or _image_fault(snapshot):
        raise MalformedError(f"the snapshot is unsound: {fault}")
    return snapshot


def encode_plan(plan: Plan) -> pb.Plan:
    policy = encode_policy(plan.policy, plan.policy_version)
    return pb.Plan(
        step=plan.step, lease=plan.lease, policy=policy, **pack("verdicts", plan.table())
    )


def decode_plan(message: pb.Plan, verdicts: Table | None = None) -> Plan:
    """`verdicts` are further columns, which a record stores apart."""
    try:
        policy = decode_policy(message.policy)
    except SettingsError as error:
        raise MalformedError(f"the plan's policy is unsound: {error}") from None
    table = unpack("verdicts", message) | (verdicts or {})
    return Plan(
        step=message.step,
        lease=message.lease,
        policy=policy,
        policy_version=message.policy.version,
        rows=Verdicts(*schema.select("verdicts", table, Verdicts._fields)),
        unknown=schema.unknown("verdicts", table),
    )


@lru_cache(maxsize=8)
def _encode_limits(limits: Limits, footprint: Footprint) -> pb.Limits:
    return pb.Limits(
        block_size=footprint.block_size,
        layer_windows=footprint.windows,
        state_blocks=footprint.state_blocks,
        **asdict(limits),
    )


@lru_cache(maxsize=8)
def encode_policy(policy: PolicySettings, version: int) -> pb.Policy:
    return pb.Policy(version=version, **asdict(policy))


def decode_policy(message: pb.Policy) -> PolicySettings:
    return _decode_policy(message.SerializeToString())


@lru_cache(maxsize=8)
def _decode_policy(serialized: bytes) -> PolicySettings:
    stated = _values(pb.Policy.FromString(serialized), PolicySettings)
    for name, kind in (("classes", ServiceClass), ("tenant_weights", TenantWeight)):
        stated[name] = tuple(kind(**_values(item, kind)) for item in stated[name])
    return PolicySettings(**stated)


@lru_cache(maxsize=8)
def _encode_cost(cost: StepCost) -> pb.StepCost:
    return pb.StepCost(**asdict(cost))


def _values(message: object, kind: Any) -> dict[str, Any]:
    """A message's fields, for the dataclass that has fields of the same names."""
    return {name: getattr(message, name) for name in kind.__dataclass_fields__}


def _snapshot_fault(snapshot: Snapshot) -> str | None:
    requests = snapshot.requests
    runs = snapshot.runs
    windows = snapshot.footprint.windows
    if not 0 < len(windows) <= _MOST_LAYER_GROUPS or not _within(windows, LARGEST_SETTING):
        return f"it needs 1 to {_MOST_LAYER_GROUPS} layer groups, each with a window of 0 or more"
    counts = requests.prompt, requests.known, requests.computed, requests.private_blocks
    cells = np.concatenate((*counts, requests.swapped, runs.blocks, runs.holders))
    # Read without its sign, a negative count is a huge one.
    if np.count_nonzero(cells.view("<u8") > LARGEST_SETTING):
        return "a count of tokens, blocks or holders is out of range"
    # count_nonzero is much quicker than `any` on short columns, and this runs for every decision.
    if np.count_nonzero(requests.number[1:] <= requests.number[:-1]):
        return "its requests are not in order of submission"
    if np.count_nonzero(requests.computed >= requests.known):
        return "a request is owed no tokens"
    if np.count_nonzero((requests.leaf < NO_RUN) | (requests.leaf >= len(runs.parent))):
        return "a request names a run that is not there"
    if np.count_nonzero((runs.parent < NO_RUN) | (runs.parent >= np.arange(len(runs.parent)))):
        return "a run comes before its parent"
    costs = _values(snapshot.cost, StepCost).values()
    if np.count_nonzero(requests.weight < 1) or not _within(costs, _DEAREST_PS):
        return "a weight or a cost is out of range"
    if snapshot.cost.expert_permille > PERMILLE:
        return "a token reads more than all the experts"
    held = requests.private_blocks @ snapshot.resident + runs.blocks @ (runs.holders > 0)
    if snapshot.free_blocks < 0 or int(held) + snapshot.free_blocks != snapshot.limits.kv_blocks:
        return "its held and free blocks do not add up to the pool"
    if np.count_nonzero(requests.resident) > snapshot.limits.max_num_seqs:
        return "it has more residents than slots"
    return None


def _draft_fault(snapshot: Snapshot) -> str | None:
    if not snapshot.limits.num_speculative_tokens:  # nothing reads the columns
        return None
    requests = snapshot.requests
    bounds = (
        (requests.draft_room, LARGEST_SETTING),
        (requests.acceptance, PERMILLE),
        (requests.draft_misses, PERMILLE),
        (requests.draft_lag, LARGEST_SETTING),
    )
    if any(np.count_nonzero(cells.view("<u8") > most) for cells, most in bounds):
        return "a request's room for a draft, its chances or its lag are out of range"
    return None


def _image_fault(snapshot: Snapshot) -> str | None:
    if not snapshot.has_images:
        return None
    images = snapshot.images
    requests = snapshot.requests
    if not np.isin(images.number, requests.number).all():
        return "a span names a request that is not there"
    if (np.append(images.start, images.length).view("<u8") > LARGEST_SETTING).any():
        return "a span's start or length is out of range"
    rows = requests.number.searchsorted(images.number)
    ends = images.start + images.length
    if ((ends <= requests.computed[rows]) | (ends > requests.known[rows])).any():
        return "a span does not end among the tokens that its request is owed"
    overlaps = (rows[1:] == rows[:-1]) & (images.start[1:] < ends[:-1])
    if (rows[1:] < rows[:-1]).any() or overlaps.any() or not images.length.all():
        return "its spans are empty, overlap or are out of order"
    return None


def _within(values: Collection[int], most: int) -> bool:
    return min(values) >= 0 and max(values) <= most
