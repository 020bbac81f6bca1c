"""`kvplane simulate`"""

import gc
import json
import math

from tqdm import tqdm

from kvplane.app.settings.tools import POOL_TOKENS, SWAP_BLOCKS, SimulateSettings
from kvplane.common.errors import SettingsError
from kvplane.contract.footprint import Footprint
from kvplane.contract.settings import LARGEST_SETTING
from kvplane.dataplane.engine.requests import classify
from kvplane.tools.simulator import plot, summary
from kvplane.tools.simulator.attainment import GOAL
from kvplane.tools.simulator.capacity import find_capacity, saturation_rate
from kvplane.tools.simulator.cost_file import DEFAULT_COST_FILE, read_cost_file
from kvplane.tools.simulator.simulator import Run, SimulatedNode, simulate
from kvplane.tools.traces.source import Hints
from kvplane.tools.traces.trace import Trace, at_rate
from kvplane.tools.traces.trace_file import read_trace

_FIRST_STRIDE = 8  # rungs, or about a sixth of the rate


def run(settings: SimulateSettings) -> int:
    node = simulated_node(settings)
    if settings.plot:
        plot.check_plot(settings.plot)
    trace = read_trace(settings.trace, Hints(**vars(settings.trace_format)), settings.part)
    gc.freeze()  # or each full collection walks the trace
    capacity = None
    if settings.find_capacity:
        capacity, trace, result = _run_at_capacity(trace, node, settings.rate)
    else:
        trace = at_rate(trace, settings.rate) if settings.rate else trace
        result = _run_with_progress(trace, node, "Simulating")

    if settings.json:
        facts = summary.as_json(trace, result)
        if capacity is not None:
            facts["capacity"] = capacity if math.isfinite(capacity) else None
        print(json.dumps(facts))
    else:
        if capacity is not None:
            print(_capacity_in_words(capacity))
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
    model_limit = file.max_model_len or LARGEST_SETTING
    return SimulatedNode(
        policy=settings.policy,
        limits=limits,
        block_size=given.block_size,
        max_model_len=classify.fit_max_model_len(
            Footprint(given.block_size, windows), limits, model_limit, given.max_model_len
        ),
        swap_blocks=default_swap_blocks if given.swap_blocks is None else given.swap_blocks,
        prefix_caching=given.enable_prefix_caching,
        bounds=settings.queue,
        cost=file.cost,
        windows=windows,
    )


def _run_with_progress(
    trace: Trace, node: SimulatedNode, label: str, stop_when_lost: bool = False
) -> Run:
    with tqdm(desc=label, total=len(trace), unit=" requests", leave=False, disable=None) as bar:
        return simulate(trace, node, stop_when_lost=stop_when_lost, on_ends=bar.update)


def _run_at_capacity(
    trace: Trace, node: SimulatedNode, guess: float | None
) -> tuple[float, Trace, Run]:
    """The capacity, with the run at that rate. If there is none, the run is at the guess."""
    guess = guess or saturation_rate(trace, node.cost) / 2
    sustained: dict[float, Run] = {}

    def sustains(rate: float) -> bool:
        label = f"Trying {rate:g} a second"
        result = _run_with_progress(at_rate(trace, rate), node, label, stop_when_lost=True)
        if result.scoreboard.sustained:
            sustained[rate] = result
        return result.scoreboard.sustained

    capacity = find_capacity(sustains, guess, _FIRST_STRIDE)
    if capacity in sustained:
        return capacity, at_rate(trace, capacity), sustained[capacity]
    trace = at_rate(trace, guess)
    return capacity, trace, _run_with_progress(trace, node, "Simulating")


def _capacity_in_words(capacity: float) -> str:
    goal = f"every request completes and every class attains {float(GOAL):.0%}"
    if capacity == 0:
        return f"Capacity: 0. There is no rate at which {goal}. This run shows what falls short."
    if math.isinf(capacity):
        return f"The trace is too short to show a capacity: at any rate, {goal}."
    return f"Capacity: {capacity:g} requests a second, the most at which {goal}."
