"""`kvplane simulate`"""

import gc
import json
from dataclasses import replace
from functools import cache
from typing import Never

from tqdm import tqdm

from kvplane.app.cli.simulated_parts import require_encoding_cost, with_drafter, with_encoder
from kvplane.app.settings.tools import (
    POOL_TOKENS,
    SWAP_BLOCKS,
    SimulatedFleet,
    SimulatedImages,
    SimulateSettings,
)
from kvplane.common.errors import SettingsError
from kvplane.common.words import counted
from kvplane.contract.footprint import Footprint
from kvplane.contract.settings import LARGEST_SETTING, Limits
from kvplane.controlplane.plugins.deciding import as_installed
from kvplane.dataplane.engine.requests import classify
from kvplane.dataplane.runner.encoder_room import LEAST_CACHE, LEAST_GPU_BUDGET
from kvplane.tools.simulator import plot, summary
from kvplane.tools.simulator.cost_file import DEFAULT_COST_FILE, read_cost_file
from kvplane.tools.simulator.fleet import size as fleet_size
from kvplane.tools.simulator.fleet.site import FleetShape
from kvplane.tools.simulator.saturation import saturation_rate
from kvplane.tools.simulator.simulator import NewSite, Run, SimulatedNode, one_node, simulate
from kvplane.tools.simulator.sizing import Capacity, lasting_capacity
from kvplane.tools.traces.source import Hints
from kvplane.tools.traces.trace import Trace, at_rate, repeated, scalable_rate, with_images
from kvplane.tools.traces.trace_file import read_trace

_MOST_REPEATED_REQUESTS = 10_000_000  # about 3 GB


def run(settings: SimulateSettings) -> int:
    node = simulated_node(settings)
    if settings.plot:
        plot.check_plot(settings.plot)
    trace = _trace(settings)
    gc.freeze()  # or each full collection walks the trace
    fleet = settings.fleet
    nodes = fleet.nodes
    capacity = None
    if settings.find_capacity:
        capacity, trace, result = _run_at_capacity(trace, node, fleet, settings.rate)
    else:
        trace = at_rate(trace, settings.rate) if settings.rate else trace
        if fleet.find_nodes:
            nodes, result = _run_on_fewest_nodes(trace, node, fleet)
        else:
            result = _simulate(trace, node, site_of(fleet, nodes), "Simulating")

    if settings.json:
        facts = summary.as_json(trace, result)
        if fleet.is_wanted:
            facts["nodes"] = nodes
        if capacity is not None:
            facts["capacity"] = capacity.rate
            facts["saturation_rate"] = capacity.saturation_rate
            facts["plays"] = capacity.plays
        print(json.dumps(facts))
    else:
        if capacity is not None:
            print(_capacity_in_words(capacity, "fleet" if nodes else "node"))
        if fleet.find_nodes:
            print(fleet_size.in_words(nodes))
        print(summary.in_words(trace, result))
    if settings.plot:
        headline = summary.in_words(trace, result).partition("\n")[0]
        title = f"{settings.trace.name} under {node.policy.scheduling_policy}\n{headline}"
        plot.draw(result.scoreboard, title, settings.plot)
    return 0


def simulated_node(settings: SimulateSettings) -> SimulatedNode:
    """A flag overrides the cost file, and that overrides the defaults."""
    file = read_cost_file(settings.cost) if settings.cost else DEFAULT_COST_FILE
    pool_tokens = file.pool_tokens or POOL_TOKENS
    given = settings.limits
    limits = given.for_pool(given.kv_blocks or max(1, pool_tokens // given.block_size))
    if given.swap_blocks and not file.swap_ps:
        raise SettingsError(
            f"{settings.cost} has no swap_ps, so swapping would take no time. "
            "Add it, or leave out --swap-blocks."
        )
    default_swap_blocks = SWAP_BLOCKS if file.swap_ps else 0
    windows = tuple(sorted(file.layer_windows))
    state_blocks = -(-file.state_tokens // given.block_size)
    footprint = Footprint(given.block_size, windows, state_blocks)
    model_limit = file.max_model_len or LARGEST_SETTING
    if settings.images.images:
        require_encoding_cost(file.cost, settings.cost)
        limits = _with_usual_encoder(limits, settings.images)
    node = SimulatedNode(
        policy=as_installed(settings.policy),
        limits=limits,
        block_size=given.block_size,
        max_model_len=classify.fit_max_model_len(
            footprint, limits, model_limit, given.max_model_len
        ),
        swap_blocks=default_swap_blocks if given.swap_blocks is None else given.swap_blocks,
        prefix_caching=given.enable_prefix_caching,
        bounds=settings.queue,
        cost=file.cost,
        windows=windows,
        state_blocks=state_blocks,
        request_ns=file.request_ns,
    )
    return with_drafter(node, settings.drafts)


def _with_usual_encoder(limits: Limits, flags: SimulatedImages) -> Limits:
    budget = max(flags.image_tokens, LEAST_GPU_BUDGET)
    cache = max(2 * budget, LEAST_CACHE)
    usual = replace(
        limits, encoder_budget=budget, encoder_cache=cache, whole_spans=flags.whole_images
    )
    return with_encoder(usual, flags)


def site_of(fleet: SimulatedFleet, nodes: int | None) -> NewSite:
    return FleetShape(nodes, fleet.prefill_nodes, fleet.moves).new_site if nodes else one_node


def _trace(settings: SimulateSettings) -> Trace:
    trace = read_trace(settings.trace, Hints(**vars(settings.trace_format)), settings.part)
    if images := settings.images.images:
        trace = with_images(
            trace, images, settings.images.image_tokens, settings.images.image_share
        )
    most_plays = max(1, _MOST_REPEATED_REQUESTS // len(trace))
    if settings.repeat > most_plays:
        raise SettingsError(
            f"{settings.repeat:,} plays of {counted(len(trace), 'request')} are too many to hold. "
            f"Lower --repeat to {most_plays}."
        )
    return repeated(trace, settings.repeat)


def _progress(label: str, requests: int | None = None) -> "tqdm[Never]":
    return tqdm(desc=label, total=requests, unit=" requests", leave=False, disable=None)


def _simulate(
    trace: Trace, node: SimulatedNode, new_site: NewSite, label: str, stop_when_lost: bool = False
) -> Run:
    with _progress(label, len(trace)) as bar:
        return simulate(
            trace, node, new_site=new_site, stop_when_lost=stop_when_lost, on_ends=bar.update
        )


def _run_on_fewest_nodes(
    trace: Trace, node: SimulatedNode, fleet: SimulatedFleet
) -> tuple[int | None, Run]:
    """If no number is enough, a run of the most that were tried."""
    runs: dict[int, Run] = {}

    def sustains(nodes: int) -> bool:
        label = f"Trying {counted(nodes, 'node')}"
        runs[nodes] = _simulate(trace, node, site_of(fleet, nodes), label, stop_when_lost=True)
        return runs[nodes].scoreboard.sustained

    if nodes := fleet_size.fewest_nodes(sustains, fleet.nodes or 1, len(trace)):
        return nodes, runs[nodes]
    return None, _simulate(trace, node, site_of(fleet, max(runs)), "Simulating")


def _run_at_capacity(
    trace: Trace, node: SimulatedNode, fleet: SimulatedFleet, guess: float | None
) -> tuple[Capacity, Trace, Run]:
    """The capacity, with one play at that rate. If there is none, a run that shows why."""
    own_rate = scalable_rate(trace)
    new_site = site_of(fleet, fleet.nodes)
    with _progress("Saturating") as bar:
        saturation = saturation_rate(trace, node, bar.update, new_site, fleet.nodes or 1)

    @cache
    def play(plays: int, rate: float) -> Run:
        label = f"Trying {counted(plays, 'play')} at {rate:g} a second"
        return _simulate(
            at_rate(repeated(trace, plays), rate), node, new_site, label, stop_when_lost=True
        )

    capacity = lasting_capacity(trace, saturation, play, guess)
    if capacity.rate:
        return capacity, at_rate(trace, capacity.rate), play(1, capacity.rate)
    failing = at_rate(repeated(trace, capacity.plays), guess or saturation / 2 or own_rate)
    return capacity, failing, _simulate(failing, node, new_site, "Simulating")


def _capacity_in_words(capacity: Capacity, site: str) -> str:
    saturation = f"The {site} saturates at {capacity.saturation_rate:g} requests a second."
    if not capacity.rate:
        return f"Capacity: 0. No rate is sustained. {saturation} This run shows what falls short."
    return (
        f"Capacity: {capacity.rate:g} requests a second, sustained with 2% to spare when the trace "
        f"is played {capacity.plays:,} times over.\n{saturation}\n"
    )
