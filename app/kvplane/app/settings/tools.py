"""The settings of `simulate`, `replay`, `scenario`, `calibrate` and `bench`."""

import math
import re
from fractions import Fraction
from pathlib import Path
from typing import Any

from kvplane.app.settings.audit import SelectionSettings
from kvplane.app.settings.engine import EngineLimits, queue_bounds
from kvplane.app.settings.flags import Changes, argument, changes, flag, group, settings, switch
from kvplane.app.settings.kinds import (
    COUNT,
    FILE,
    JSON_OBJECT,
    SECONDS,
    TEMPERATURE,
    Kind,
    http_url,
    text,
    whole_number,
)
from kvplane.app.settings.model import ModelSettings
from kvplane.app.settings.policy import CLASS_FILE, policy_settings
from kvplane.app.settings.traces import TraceFormat
from kvplane.common.errors import SettingsError
from kvplane.contract.settings import DEFAULT_CLASSES, PolicySettings, ServiceClass
from kvplane.dataplane.protocol.limits import QueueBounds

POOL_TOKENS = 450_000
SWAP_BLOCKS = 8192
SYNTHETIC_REQUESTS = 60
SYNTHETIC_PROMPT_TOKENS = 128
SYNTHETIC_OUTPUT_TOKENS = 64

_PERCENT = r"(\d{1,3}(?:\.\d{1,9})?)?%?"


def _part(text: str) -> tuple[Fraction, Fraction]:
    if match := re.fullmatch(f"{_PERCENT}:{_PERCENT}", text):
        start = Fraction(match[1] or 0) / 100
        stop = Fraction(match[2] or 100) / 100
        if start < stop <= 1:
            return start, stop
    raise ValueError(text)


def _api_url(text: str) -> str:
    url = http_url(text)
    path = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return f"{url.scheme}://{url.netloc}{path.removesuffix('/v1')}/v1"


_MULTIPLE = Kind(
    "X",
    lambda text: float(text.removesuffix("x")),
    "a number between 0.001 and a million, like 1.5",
    lambda it: 0.001 < it < 1_000_000,
)


@settings
class _Workload:
    rate: float | None = flag(
        Kind("R", float, "a rate above 0, like 2.5", lambda it: 0 < it < math.inf),
        "scale all times to a mean of R requests a second (default: as in the trace)",
    )
    part: tuple[Fraction, Fraction] = flag(
        Kind("FROM:TO", _part, "FROM:TO in percent, such as 0:50 or 50:100"),
        "take only these percent of the requests; 0:50 is the first half",
        default="0:100",
    )
    json: bool = switch("print one JSON object")
    trace_format: TraceFormat = group(TraceFormat, "reading a trace (default: as the file shows)")


@settings
class SimulatedLimits(EngineLimits):
    swap_blocks: int | None = flag(
        whole_number(0),
        f"blocks of swap space (default: {SWAP_BLOCKS}, or 0 if swapping has no cost)",
    )


@settings
class SimulatedFleet:
    nodes: int | None = flag(
        whole_number(1, 10_000), "run N such nodes behind two routers (default: one, and no router)"
    )
    find_nodes: bool = switch(
        "find the fewest nodes that sustain the traffic; --nodes is then the first guess"
    )
    prefill_nodes: int = flag(
        whole_number(0), "give N of --nodes the prefill role, and the others decode", default=0
    )
    moves: bool = switch("move requests off nodes that lack room", default=True)

    def __post_init__(self) -> None:
        if self.prefill_nodes and self.find_nodes:
            raise SettingsError("--find-nodes cannot choose roles. Leave out --prefill-nodes.")
        if self.prefill_nodes and not self.moves:
            raise SettingsError("A prefill node moves its requests. Leave out --no-moves.")
        if self.prefill_nodes >= (self.nodes or 1):
            raise SettingsError(
                f"--prefill-nodes {self.prefill_nodes} leaves no node to decode. "
                f"Give --nodes {self.prefill_nodes + 1} or more."
            )

    @property
    def is_wanted(self) -> bool:
        return bool(self.nodes) or self.find_nodes


@settings
class SimulateSettings(_Workload):
    trace: Path = argument(
        Kind("TRACE", Path),
        "requests as Azure, BurstGPT, Mooncake, Qwen-Bailian or `kvplane audit export` give them",
    )
    find_capacity: bool = switch(
        "find the highest rate that is sustained if the traffic lasts, and the rate at which the "
        "node saturates; --rate is then the first guess"
    )
    repeat: int = flag(
        COUNT,
        "play the trace N times back to back; no play shares a prefix with another",
        default=1,
    )
    cost: Path | None = flag(
        FILE,
        "from `kvplane calibrate` (default: estimates for an 8B model on an H100, "
        f"with a pool of {POOL_TOKENS:,} tokens)",
    )
    plot: Path | None = flag(FILE, "draw the latencies, as .png, .svg or .pdf")
    fleet: SimulatedFleet = group(SimulatedFleet, "a fleet")
    limits: SimulatedLimits = group(SimulatedLimits, "limits")
    queue: QueueBounds = queue_bounds()
    policy: PolicySettings = policy_settings()

    def __post_init__(self) -> None:
        if self.find_capacity and self.fleet.find_nodes:
            raise SettingsError(
                "--find-capacity finds a rate for --nodes, and --find-nodes the nodes for a rate. "
                "Give only one of them."
            )


@settings
class ReplaySettings(SelectionSettings):
    request: str | None = flag(
        text("ID"), "replay the 10 minutes on either side of this request, and show it too"
    )
    rate_multiple: float = flag(_MULTIPLE, "bring the arrivals X times as fast", default=1)
    cost: Path | None = flag(
        FILE, "from `kvplane calibrate` (default: fitted to the recorded steps)"
    )
    json: bool = switch("print one JSON object")
    fleet: SimulatedFleet = group(SimulatedFleet, "a fleet, for the traffic of all epochs together")
    limits: Changes[SimulatedLimits] = changes(group(SimulatedLimits, "limits"))
    queue: Changes[QueueBounds] = changes(queue_bounds())
    policy: Changes[PolicySettings] = changes(policy_settings())


@settings
class ScenarioSettings:
    file: Path = argument(FILE, "a scenario in JSON")
    json: bool = switch("print one JSON object for each step")


@settings
class CalibrateSettings:
    model: ModelSettings = group(ModelSettings, "model")
    output: Path = flag(
        FILE, "where to write the cost for `kvplane simulate --cost`", default="cost.json"
    )
    duration: float = flag(
        SECONDS, "about how long to measure; more reaches larger batches", default=60
    )
    temperature: float = flag(
        TEMPERATURE, "what clients will ask for, since a draw takes time; 0 is greedy", default=0.0
    )


@settings
class BenchSettings(_Workload):
    url: str = argument(
        Kind("URL", _api_url, "a URL like http://127.0.0.1:8000"), "of a server with OpenAI's API"
    )
    model: str | None = flag(text("NAME"), "(default: the first that the server lists)")
    # Not --api-key, or a node's own key in the environment would go to any server under load.
    bearer: str | None = flag(text("KEY"), "an API key to send")
    chat: bool = switch("use /v1/chat/completions, not /v1/completions")
    extra_body: dict[str, Any] | None = flag(
        JSON_OBJECT, 'fields for every request; {"priority": null} leaves that one out'
    )
    timeout: float = flag(SECONDS, "for a request", default=600)
    classes: tuple[ServiceClass, ...] = flag(
        CLASS_FILE,
        "classes and their latency targets; requests take turns",
        default=DEFAULT_CLASSES,
    )
    trace: str | None = flag(
        text("FILE"), "as for `simulate` (default: made-up requests, all at once or at --rate)"
    )
    requests: int | None = flag(COUNT, f"(default with no trace: {SYNTHETIC_REQUESTS})")
    prompt_tokens: int | None = flag(COUNT, f"(default with no trace: {SYNTHETIC_PROMPT_TOKENS})")
    output_tokens: int | None = flag(COUNT, f"(default with no trace: {SYNTHETIC_OUTPUT_TOKENS})")
    concurrency: int | None = flag(COUNT, "the most requests in flight")
