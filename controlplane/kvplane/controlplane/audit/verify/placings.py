"""Checks of a router's placements: is each safe, and would the rule give it again?"""

from collections import Counter
from collections.abc import Iterator

from kvplane.common.errors import MalformedError
from kvplane.contract.choice import placement_fault
from kvplane.contract.fleet import NO_ROW, FleetSnapshot, Placement
from kvplane.contract.fleet_wire import require_placeable
from kvplane.contract.record.segment import Segment
from kvplane.controlplane.placement import VERSION, place
from kvplane.v1 import record_pb2


def placing_faults(
    segment: Segment, checked: Counter[str], unknown_columns: Counter[str]
) -> Iterator[str]:
    for placing, snapshot, placement in segment.placings():
        unknown_columns.update(
            f"fleet.{table}.{name}"
            for table, columns in snapshot.unknown.items()
            for name, cells in columns.items()
            if cells.any()
        )
        is_ours = placement.version == VERSION
        checked["placements_replayed"] += len(placing.assignments) * is_ours
        fault = placement_fault(snapshot, placement) or _not_chosen(placing, snapshot, placement)
        if is_ours and not fault:
            fault = _difference(placing, snapshot, placement)
        if fault:
            whose = ", ".join(each.request for each in placing.assignments[:1])
            yield f"the placement of {whose}: {fault}"


def _not_chosen(
    placing: record_pb2.Placing, snapshot: FleetSnapshot, placement: Placement
) -> str | None:
    for each in placing.assignments:
        if placement.rows.node[each.row] in (NO_ROW, snapshot.requests.source[each.row]):
            return f"it gives {each.request} no new node, and yet the router did"
    return None


def _difference(
    placing: record_pb2.Placing, snapshot: FleetSnapshot, placement: Placement
) -> str | None:
    try:
        require_placeable(snapshot)
    except MalformedError as error:
        return str(error)
    again = place(snapshot, placement.policy).rows
    for name, then, now in zip(again._fields, placement.rows, again, strict=True):
        # A router drops the columns that it does not know.
        if name in placing.placement.choices.columns and (then != now).any():
            row = (then != now).argmax()
            return f"deciding again gives request {row} the {name} {now[row]}, not {then[row]}"
    return None
