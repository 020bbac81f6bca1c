"""`kvplane replay`"""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from functools import partial
from typing import Any

import sqlalchemy as sa
from tqdm import tqdm

from kvplane.app.settings.engine import queue_bounds
from kvplane.app.settings.simulation import policy_changes
from kvplane.common.errors import UserError
from kvplane.common.terminal import aligned, print_json, print_lines
from kvplane.common.words import counted, duration
from kvplane.contract.footprint import Footprint
from kvplane.contract.record.segment import Segment
from kvplane.contract.settings import PolicySettings
from kvplane.controlplane.audit.query.selection import Selection
from kvplane.controlplane.audit.query.story import stories
from kvplane.controlplane.audit.store.database import Database, reading
from kvplane.dataplane.engine.requests import classify
from kvplane.tools.simulator import replay
from kvplane.tools.simulator.cost_file import read_cost_file
from kvplane.tools.simulator.replay import Result
from kvplane.tools.simulator.retrace import DivergedError, retrace
from kvplane.tools.simulator.simulator import SimulatedNode
from kvplane.tools.simulator.traffic import Traffic, read_traffic
from kvplane.tools.traces.trace import NS_PER_S

_SIDES = ("before", "control", "after")
_AROUND_A_REQUEST = timedelta(minutes=10)


@dataclass
class _Comparison:
    before: list[Result] = field(default_factory=list)
    control: list[Result] = field(default_factory=list)  # as `after`, but with nothing changed
    after: list[Result] = field(default_factory=list)
    epochs: list[dict[str, Any]] = field(default_factory=list)


def run(args: Namespace) -> int:
    changes, comparison = policy_changes(args), _Comparison()
    with reading(args.db) as database:
        selection, followed = _selection(database, args)
        with database.transaction() as connection:
            for epoch in selection.epochs(connection):
                segments = partial(_with_progress, selection, connection, epoch)
                if traffic := read_traffic(segments()):
                    _replay(epoch, segments, traffic, args, changes, comparison)
        if not any(followed in (None, result.id) for result in comparison.before):
            whose = followed or "any request"
            raise UserError(
                f"The audit in {database} has no segments of {whose} to replay. "
                "Check --db, --since and --until; segments stay for --audit-retention."
            )
    sides = {side: _side(getattr(comparison, side), followed) for side in _SIDES}
    if args.json:
        print_json({"epochs": comparison.epochs, **sides})
    else:
        print_lines(_in_words(comparison.epochs, sides))
    return 0


def _selection(database: Database, args: Namespace) -> tuple[Selection, str | None]:
    if args.request is None:
        return Selection(args.node, args.epoch, args.since, args.until), None
    found = stories(database, args.request)
    story = next((each for each in found if each["id"] == args.request), found[-1])
    since = args.since or story["arrived_at"] - _AROUND_A_REQUEST
    until = args.until or (story["ended_at"] and story["ended_at"] + _AROUND_A_REQUEST)
    return Selection(args.node, story["epoch"], since, until), story["id"]


def _with_progress(
    selection: Selection, connection: sa.Connection, epoch: sa.RowMapping
) -> Iterator[Segment]:
    segments = selection.segments(connection, epoch)
    yield from tqdm(segments, desc=epoch["epoch"], unit=" segments", leave=False, disable=None)


def _replay(
    epoch: sa.RowMapping,
    segments: Callable[[], Iterator[Segment]],
    traffic: Traffic,
    args: Namespace,
    changes: dict[str, Any],
    comparison: _Comparison,
) -> None:
    def adjust(policy: PolicySettings) -> PolicySettings:
        return replace(policy, **changes)

    node = _changed(traffic.node, args, adjust(traffic.node.policy))
    before, after, differs_at = replay.as_recorded(traffic, node.policy.classes), None, None
    if args.rate_multiple == 1 and not args.cost and node.bounds == traffic.node.bounds:
        try:
            run = retrace(segments, traffic, node, adjust)
            after = [replay.recounted(r, run[r.id]) if r.id in run else r for r in before]
        except DivergedError as error:
            differs_at = error.step
    differences = _differences(traffic.node, node, args.rate_multiple)
    comparison.epochs.append(
        {
            "epoch": epoch["epoch"],
            "node": epoch["node"],
            "requests": len(before),
            "changes": differences,
            "retraced": after is not None,
            "differs_at_step": differs_at,
            "cost_error": None if args.cost else traffic.cost_error,
        }
    )
    if (control := after) is None:
        control = replay.simulated(traffic, traffic.node, 1, before)
        if differences or args.cost:
            after = replay.simulated(traffic, node, args.rate_multiple, before)
    comparison.before += before
    comparison.control += control
    comparison.after += after or control


def _changed(node: SimulatedNode, args: Namespace, policy: PolicySettings) -> SimulatedNode:
    def given(**values: Any) -> dict[str, Any]:
        return {name: value for name, value in values.items() if value is not None}

    policy.require_known_policy()
    new = given(**{name: getattr(args, name) for name in asdict(node.limits)})
    if node.limits.waiting_window == node.limits.max_num_seqs:  # it was left to its default
        new = given(waiting_window=args.max_num_seqs) | new
    limits = replace(node.limits, **new)
    footprint = Footprint(args.block_size or node.block_size, node.windows)
    longest = max(node.max_model_len, args.max_model_len or 0)
    return replace(
        node,
        policy=policy,
        limits=limits,
        block_size=footprint.block_size,
        max_model_len=classify.fit_max_model_len(footprint, limits, longest, args.max_model_len),
        bounds=replace(node.bounds, **given(**asdict(queue_bounds(args)))),
        cost=read_cost_file(args.cost).cost if args.cost else node.cost,
        **given(swap_blocks=args.swap_blocks, prefix_caching=args.enable_prefix_caching),
    )


def _differences(old: SimulatedNode, new: SimulatedNode, rate_multiple: float) -> dict[str, Any]:
    def flat(node: SimulatedNode) -> dict[str, Any]:
        cells = asdict(node)
        del cells["cost"]
        return {**cells.pop("policy"), **cells.pop("limits"), **cells.pop("bounds"), **cells}

    before, after = flat(old) | {"rate_multiple": 1}, flat(new) | {"rate_multiple": rate_multiple}
    return {name: [before[name], after[name]] for name in before if before[name] != after[name]}


def _side(results: list[Result], followed: str | None) -> dict[str, Any]:
    by_class = defaultdict(list)
    for result in sorted(results, key=lambda each: each.service_class.priority):
        by_class[result.service_class.name].append(result)
    side = replay.totals(results)
    side["classes"] = {name: replay.totals(members) for name, members in by_class.items()}
    for result in (each for each in results if each.id == followed):
        side["request"] = {
            "id": result.id,
            "outcome": result.outcome,
            "ttft_s": result.ttft_ns and result.ttft_ns / NS_PER_S,
            "latency_s": result.latency_ns and result.latency_ns / NS_PER_S,
            "preemptions": result.preemptions,
        }
    return side


def _in_words(epochs: list[dict[str, Any]], sides: dict[str, dict[str, Any]]) -> Iterator[str]:
    for epoch in epochs:
        yield from _about(epoch)
    rows = [
        ["class", "", "requests", "completed", "attained", "TTFT p50", "p99", "TPOT p50", "p99"]
    ]
    rows[0] += ["preemptions", "recomputed", "cached"]
    controlled = any(
        not each["retraced"] and (each["changes"] or each["cost_error"] is None) for each in epochs
    )
    shown = [side for side in _SIDES if controlled or side != "control"]
    for name in sides["before"]["classes"]:
        rows += (_row(name, side, sides[side]["classes"][name]) for side in shown)
    rows += (_row("all", side, sides[side]) for side in shown)
    yield from ("", *aligned(rows, left=(0, 1)))
    if controlled:
        yield from ("", "The control is simulated with nothing changed. Judge a change against it.")
    for side in shown:
        if one := sides[side].get("request"):
            yield from [""] * (side == "before")
            yield (
                f"{one['id']} {side}: {one['outcome']} after {duration(one['latency_s'])}, first "
                f"token after {duration(one['ttft_s'])}, {counted(one['preemptions'], 'eviction')}."
            )


def _about(epoch: dict[str, Any]) -> Iterator[str]:
    changes = ", ".join(
        f"other {name}" if isinstance(new, tuple) else f"{name} from {old} to {new}"
        for name, (old, new) in epoch["changes"].items()
    )
    what = f"{counted(epoch['requests'], 'request')}, {changes or 'no setting changed'}"
    yield f"Epoch {epoch['epoch']} on {epoch['node']}: {what}."
    if epoch["retraced"]:
        yield "  Every step ran as recorded."
        return
    step, error = epoch["differs_at_step"], epoch["cost_error"]
    cost = "from --cost" if error is None else f"fitted to the record (median error {error:.0%})"
    yield (
        "  " + f"Step {step} runs otherwise. " * bool(step) + f"Simulated with a step cost {cost}."
    )


def _row(name: str, side: str, totals: dict[str, Any]) -> list[str]:
    attained = totals["attainment"]
    return [
        name if side == "before" else "",
        side,
        *(f"{totals[count]:,}" for count in ("requests", "completed")),
        "-" if attained is None else f"{int(attained * 1000) / 10}%",
        *(duration(totals[time][p]) for time in ("ttft_s", "tpot_s") for p in ("p50", "p99")),
        *(f"{totals[count]:,}" for count in ("preemptions", "recomputed_tokens", "cached_tokens")),
    ]
