"""`kvplane replay`"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from functools import cache, partial
from typing import Any

import sqlalchemy as sa
from tqdm import tqdm

from kvplane.app.cli.commands.simulate import site_of
from kvplane.app.cli.simulated_parts import require_encoding_cost, with_drafter, with_encoder
from kvplane.app.settings.tools import ReplaySettings, SimulatedLimits
from kvplane.common.errors import UserError
from kvplane.common.terminal import aligned, print_json, print_lines
from kvplane.common.words import counted, duration
from kvplane.contract.footprint import Footprint
from kvplane.contract.record.segment import Segment
from kvplane.contract.settings import PolicySettings
from kvplane.controlplane.audit.query.lookup import require
from kvplane.controlplane.audit.query.outcomes import LOST
from kvplane.controlplane.audit.query.selection import Selection
from kvplane.controlplane.audit.store.database import Database, reading
from kvplane.controlplane.plugins.deciding import as_installed, obstacle
from kvplane.controlplane.plugins.installed import PolicyError
from kvplane.dataplane.engine.requests import classify
from kvplane.tools.simulator import replay
from kvplane.tools.simulator.attainment import as_percent
from kvplane.tools.simulator.cost_file import read_cost_file
from kvplane.tools.simulator.fleet import size as fleet_size
from kvplane.tools.simulator.fleet.epochs import merged
from kvplane.tools.simulator.fleet.site import FleetShape
from kvplane.tools.simulator.replay import Result
from kvplane.tools.simulator.retrace import DivergedError, retrace
from kvplane.tools.simulator.simulator import SimulatedNode, one_node
from kvplane.tools.simulator.traffic import Traffic, read_traffic
from kvplane.tools.traces.trace import NS_PER_S

_SIDES = ("before", "control", "after")
_AROUND_A_REQUEST = timedelta(minutes=10)
_MOST_TENANTS = 10
_HEADINGS = ["requests", "completed", "attained", "TTFT p50", "p99", "TPOT p50", "p99"]
_HEADINGS += ["preemptions", "recomputed", "cached"]


@dataclass
class _Comparison:
    before: list[Result] = field(default_factory=list)
    control: list[Result] = field(default_factory=list)  # as `after`, but with nothing changed
    after: list[Result] = field(default_factory=list)
    epochs: list[dict[str, Any]] = field(default_factory=list)
    nodes: int | None = None  # of the fleet that `after` ran on, if any was enough


def run(settings: ReplaySettings) -> int:
    as_installed(settings.policy.apply(PolicySettings()))  # nothing stands in for one that is named
    comparison = _Comparison()
    together: list[tuple[sa.RowMapping, Traffic]] = []
    with reading(settings.db) as database:
        selection, row = _selection(database, settings)
        followed = row["id"] if row else None
        with database.transaction() as connection:
            for epoch in selection.epochs(connection):
                segments = partial(_with_progress, selection, connection, epoch)
                traffic = read_traffic(segments())
                if traffic and settings.fleet.is_wanted:
                    together.append((epoch, traffic))
                elif traffic:
                    _replay(epoch, segments, traffic, settings, comparison)
        if together:
            comparison = _replay_on_a_fleet(together, settings)
        if not any(followed in (None, result.id) for result in comparison.before):
            whose = followed or "any request"
            raise UserError(
                f"The audit in {database} has no segments of {whose} to replay. "
                "Check --db, --since and --until; segments stay for --audit-retention."
            )
    sides = {side: _side(replay.last_attempts(getattr(comparison, side)), row) for side in _SIDES}
    if settings.json:
        fleet = {"nodes": comparison.nodes} if together else {}
        print_json({"epochs": comparison.epochs, **fleet, **sides})
    else:
        if settings.fleet.find_nodes:
            print_lines([fleet_size.in_words(comparison.nodes)])
        print_lines(_in_words(comparison.epochs, sides))
    return 0


def _selection(
    database: Database, settings: ReplaySettings
) -> tuple[Selection, sa.RowMapping | None]:
    """What to replay, and the row of the request to follow."""
    if settings.request is None:
        return settings.to_selection(), None
    with database.transaction() as connection:
        found = require(database, connection, settings.request)
    row = next((each for each in found if each["id"] == settings.request), found[-1])
    since = settings.since or row["arrived_at"] - _AROUND_A_REQUEST
    until = settings.until or (row["ended_at"] and row["ended_at"] + _AROUND_A_REQUEST)
    epoch = settings.epoch if settings.fleet.is_wanted else row["epoch"]
    around = Selection(node=settings.node, epoch=epoch, since=since, until=until)
    return around, row


def _with_progress(
    selection: Selection, connection: sa.Connection, epoch: sa.RowMapping
) -> Iterator[Segment]:
    segments = selection.segments(connection, epoch)
    yield from tqdm(segments, desc=epoch["epoch"], unit=" segments", leave=False, disable=None)


def _replay(
    epoch: sa.RowMapping,
    segments: Callable[[], Iterator[Segment]],
    traffic: Traffic,
    settings: ReplaySettings,
    comparison: _Comparison,
) -> None:
    node = _changed(traffic.node, settings)
    before = replay.as_recorded(traffic, node.policy.classes)
    after = None
    differs_at = None
    if _can_retrace(traffic.node, node, settings):
        try:
            run = retrace(segments, traffic, node, lambda it: _runnable(settings.policy.apply(it)))
            after = [replay.recounted(r, run[r.name]) if r.name in run else r for r in before]
        except DivergedError as error:
            differs_at = error.step
    differences = _differences(traffic.node, node, settings)
    retracing = {"retraced": after is not None, "differs_at_step": differs_at}
    comparison.epochs.append(_epoch(epoch, traffic, differences, settings) | retracing)
    control = after
    if control is None:
        unchanged = replace(traffic.node, policy=_runnable(traffic.node.policy))
        control = replay.simulated(traffic, unchanged, 1, before)
        if differences or settings.cost:
            after = replay.simulated(traffic, node, settings.rate_multiple, before)
    comparison.before += before
    comparison.control += control
    comparison.after += after or control


def _replay_on_a_fleet(
    epochs: list[tuple[sa.RowMapping, Traffic]], settings: ReplaySettings
) -> _Comparison:
    if len({(traffic.model, traffic.node.block_size) for _, traffic in epochs}) > 1:
        raise UserError(
            "These epochs differ in their model or block size, so one fleet cannot replay them. "
            "Choose among them with --node, --epoch, --since or --until."
        )
    traffic = merged([traffic for _, traffic in epochs])
    node = _changed(traffic.node, settings)
    before = replay.as_recorded(traffic, node.policy.classes)
    runs: dict[int, list[Result]] = {}

    def sustains(nodes: int) -> bool:
        new_site = site_of(settings.fleet, nodes)
        runs[nodes] = replay.simulated(traffic, node, settings.rate_multiple, before, new_site)
        return replay.is_sustained(runs[nodes], node.policy.classes)

    recorded = len({epoch["node"] for epoch, _ in epochs})
    given = settings.fleet.nodes or recorded
    nodes: int | None = given
    if settings.fleet.find_nodes:
        nodes = fleet_size.fewest_nodes(sustains, given, len(before))
    else:
        sustains(given)
    shown = nodes or max(runs)

    unchanged = replace(traffic.node, policy=_runnable(traffic.node.policy))
    as_it_was = FleetShape(recorded).new_site if recorded > 1 else one_node
    changes = _differences(traffic.node, node, settings)
    if shown != recorded:
        changes["nodes"] = [recorded, shown]
    if settings.fleet.prefill_nodes:
        changes["prefill_nodes"] = [0, settings.fleet.prefill_nodes]
    return _Comparison(
        before=before,
        control=replay.simulated(traffic, unchanged, 1, before, as_it_was),
        after=runs[shown],
        epochs=[_epoch(epoch, own, changes, settings) for epoch, own in epochs],
        nodes=nodes,
    )


def _epoch(
    epoch: sa.RowMapping, traffic: Traffic, changes: dict[str, Any], settings: ReplaySettings
) -> dict[str, Any]:
    return {
        "epoch": epoch["epoch"],
        "node": epoch["node"],
        "requests": len(traffic.requests),
        "changes": changes,
        "stand_in": _stand_in(traffic.node.policy),
        "retraced": False,
        "differs_at_step": None,
        "cost_error": None if settings.cost else traffic.cost_error,
    }


@cache
def _runnable(policy: PolicySettings) -> PolicySettings:
    """Where a recorded policy cannot run, the one that a node would fall back on stands in."""
    try:
        return as_installed(policy)
    except PolicyError:
        return policy.with_default_policy()


def _stand_in(recorded: PolicySettings) -> dict[str, str] | None:
    """What runs in place of the code that made the plans, and why."""
    used = _runnable(recorded)
    is_same = used.scheduling_policy == recorded.scheduling_policy
    if is_same and recorded.package in ("", used.package):
        return None
    return {
        "recorded": recorded.scheduling_policy,
        "used": used.package or used.scheduling_policy,
        "why": obstacle(recorded.scheduling_policy, recorded.package) or "",
    }


def _changed(node: SimulatedNode, settings: ReplaySettings) -> SimulatedNode:
    recorded = SimulatedLimits(
        block_size=node.block_size,
        swap_blocks=node.swap_blocks,
        enable_prefix_caching=node.prefix_caching,
        kv_blocks=node.limits.kv_blocks,
        max_num_seqs=node.limits.max_num_seqs,
        max_num_batched_tokens=node.limits.max_num_batched_tokens,
        waiting_window=node.limits.waiting_window,
    )
    if recorded.waiting_window == recorded.max_num_seqs:  # it was left to its default
        recorded = replace(recorded, waiting_window=None)
    wanted = settings.limits.apply(recorded)
    limits = replace(
        with_encoder(node.limits, settings.encoder),
        kv_blocks=wanted.kv_blocks or node.limits.kv_blocks,
        max_num_seqs=wanted.max_num_seqs,
        max_num_batched_tokens=wanted.max_num_batched_tokens,
        waiting_window=wanted.waiting_window or wanted.max_num_seqs,
        num_speculative_tokens=node.limits.num_speculative_tokens * settings.speculation,
    )
    state_blocks = -(-node.state_blocks * node.block_size // wanted.block_size)  # as many bytes
    footprint = Footprint(wanted.block_size, node.windows, state_blocks)
    longest = max(node.max_model_len, wanted.max_model_len or 0)
    changed = replace(
        node,
        policy=_runnable(settings.policy.apply(node.policy)),
        limits=limits,
        block_size=wanted.block_size,
        state_blocks=state_blocks,
        max_model_len=classify.fit_max_model_len(footprint, limits, longest, wanted.max_model_len),
        swap_blocks=wanted.swap_blocks or 0,
        prefix_caching=wanted.enable_prefix_caching,
        bounds=settings.queue.apply(node.bounds),
        cost=read_cost_file(settings.cost).cost if settings.cost else node.cost,
    )
    if node.cost.encode_ps:
        require_encoding_cost(changed.cost, settings.cost)
    return with_drafter(changed, settings.drafts)


def _can_retrace(old: SimulatedNode, new: SimulatedNode, settings: ReplaySettings) -> bool:
    """Retracing takes times, shedding and drafts from the record, so it cannot change those."""
    names = "bounds", "drafter_keeps_kv", "draft_acceptance", "draft_misses"
    is_same = all(getattr(old, name) == getattr(new, name) for name in names)
    is_timed_alike = not settings.cost and settings.drafts.draft_cost is None
    return is_same and is_timed_alike and settings.rate_multiple == 1


def _differences(
    old: SimulatedNode, new: SimulatedNode, settings: ReplaySettings
) -> dict[str, Any]:
    def flat(node: SimulatedNode) -> dict[str, Any]:
        cells = asdict(node)
        del cells["cost"], cells["policy"]["package"]
        return {**cells.pop("policy"), **cells.pop("limits"), **cells.pop("bounds"), **cells}

    before = flat(old) | {"rate_multiple": 1, "draft_cost": None}
    after = flat(new) | {"rate_multiple": settings.rate_multiple}
    after["draft_cost"] = settings.drafts.draft_cost
    return {name: [before[name], after[name]] for name in before if before[name] != after[name]}


def _side(results: list[Result], followed: sa.RowMapping | None) -> dict[str, Any]:
    by_class = defaultdict(list)
    for result in sorted(results, key=lambda each: each.service_class.priority):
        by_class[result.service_class.name].append(result)
    side = replay.totals(results)
    side["classes"] = {name: replay.totals(members) for name, members in by_class.items()}
    by_tenant = defaultdict(list)
    for result in results:
        by_tenant[result.tenant].append(result)
    busiest_first = sorted(by_tenant, key=lambda name: (-len(by_tenant[name]), name))
    side["tenants"] = {name: replay.totals(by_tenant[name]) for name in busiest_first}
    if followed is None:
        return side
    for result in (each for each in results if each.id == followed["id"]):
        side["request"] = {
            "id": result.id,
            "tenant": result.tenant,
            "outcome": LOST if followed["outcome"] == LOST else result.outcome,
            "ttft_s": result.ttft_ns and result.ttft_ns / NS_PER_S,
            "latency_s": result.latency_ns and result.latency_ns / NS_PER_S,
            "preemptions": result.preemptions,
        }
    return side


def _in_words(epochs: list[dict[str, Any]], sides: dict[str, dict[str, Any]]) -> Iterator[str]:
    for epoch in epochs:
        yield from _about(epoch)
    rows = [["class", "", *_HEADINGS]]
    controlled = any(
        not each["retraced"] and (each["changes"] or each["cost_error"] is None) for each in epochs
    )
    shown = [side for side in _SIDES if controlled or side != "control"]
    for name in sides["before"]["classes"]:
        rows += (_row(name, side, sides[side]["classes"][name]) for side in shown)
    rows += (_row("all", side, sides[side]) for side in shown)
    yield from ("", *aligned(rows, left=(0, 1)))
    yield from _by_tenant(sides, shown)
    if any(sides[side]["drafted_tokens"] for side in shown):
        form = "{side} {accepted_tokens:,} of {drafted_tokens:,}"
        counts = ", ".join(form.format(side=side, **sides[side]) for side in shown)
        yield from ("", f"Drafted tokens that were accepted: {counts}.")
    if controlled:
        yield from ("", "The control is simulated with nothing changed. Judge a change against it.")
    for side in shown:
        if one := sides[side].get("request"):
            yield from [""] * (side == "before")
            end = f" after {duration(one['latency_s'])}" * (one["latency_s"] is not None)
            first = f", first token after {duration(one['ttft_s'])}" * (one["ttft_s"] is not None)
            evictions = counted(one["preemptions"], "eviction")
            yield f"{one['id']} {side}: {one['outcome']}{end}{first}, {evictions}."


def _by_tenant(sides: dict[str, dict[str, Any]], shown: list[str]) -> Iterator[str]:
    """The busiest tenants, those that the change moves most, and that of the request followed."""
    tenants = list(sides["before"]["tenants"])
    if len(tenants) < 2:
        return

    def moved(name: str) -> float:
        old, new = (sides[side]["tenants"][name]["ttft_s"]["p99"] or 0.0 for side in shown[-2:])
        return abs(new - old)

    chosen = {*tenants[:_MOST_TENANTS], *sorted(tenants, key=moved, reverse=True)[:_MOST_TENANTS]}
    if followed := sides["before"].get("request"):
        chosen.add(followed["tenant"])
    rows = [["tenant", "", *_HEADINGS]]
    for name in filter(chosen.__contains__, tenants):
        rows += (_row(name, side, sides[side]["tenants"][name]) for side in shown)
    yield from ("", *aligned(rows, left=(0, 1)))
    if more := len(tenants) - len(chosen):
        yield f"--json has {counted(more, 'more tenant')}."


def _about(epoch: dict[str, Any]) -> Iterator[str]:
    changes = ", ".join(
        f"other {name}"
        if isinstance(new, tuple) or name == "draft_cost"
        else f"{name} from {old} to {new}"
        for name, (old, new) in epoch["changes"].items()
    )
    what = f"{counted(epoch['requests'], 'request')}, {changes or 'no setting changed'}"
    yield f"Epoch {epoch['epoch']} on {epoch['node']}: {what}."
    if stand_in := epoch["stand_in"]:
        yield "  The policy {recorded} cannot run as recorded. {why}".format_map(stand_in)
        yield f"  {stand_in['used']} stands in for it, in the control too."
    if epoch["retraced"]:
        yield "  Every step ran as recorded."
        return
    step = epoch["differs_at_step"]
    error = epoch["cost_error"]
    cost = "from --cost" if error is None else f"fitted to the record (median error {error:.0%})"
    yield (
        "  " + f"Step {step} runs otherwise. " * bool(step) + f"Simulated with a step cost {cost}."
    )


def _row(name: str, side: str, totals: dict[str, Any]) -> list[str]:
    return [
        name if side == "before" else "",
        side,
        *(f"{totals[count]:,}" for count in ("requests", "completed")),
        as_percent(totals["attainment"]),
        *(duration(totals[time][p]) for time in ("ttft_s", "tpot_s") for p in ("p50", "p99")),
        *(f"{totals[count]:,}" for count in ("preemptions", "recomputed_tokens", "cached_tokens")),
    ]
