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
from kvplane.app.settings.model import SPECULATION, ModelSettings
from kvplane.app.settings.policy import CLASS_FILE, policy_settings
from kvplane.app.settings.traces import TraceFormat
from kvplane.common.errors import SettingsError
from kvplane.contract.settings import DEFAULT_CLASSES, PolicySettings, ServiceClass
from kvplane.dataplane.drafting.options import SpeculativeConfig
from kvplane.dataplane.protocol.limits import QueueBounds

POOL_TOKENS = 450_000
SWAP_BLOCKS = 8192
DRAFT_MODEL_COST = 0.15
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
_CHANCE = Kind("P", float, "a number from 0 to 1, like 0.7", lambda it: 0 <= it <= 1)
_CHANCES = Kind(
    "P,...",
    lambda text: tuple(map(_CHANCE.read, text.split(","))),
    "one or more numbers from 0 to 1, like 0.7 or 0.3,0.9",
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
class SimulatedDrafts:
    speculative_config: SpeculativeConfig | None = flag(
        SPECULATION,
        'as for `serve`, but only "method" and "num_speculative_tokens" count',
        aliases=("-sc",),
    )
    draft_acceptance: tuple[float, ...] | None = flag(
        _CHANCES,
        "the chance that a drafted token is accepted if those before it are; of several, each "
        "request gets one (default: 0.7, or as recorded)",
    )
    draft_misses: float | None = flag(
        _CHANCE, "the chance that the drafter proposes nothing (default: 0, or as recorded)"
    )
    draft_cost: float | None = flag(
        Kind("X", float, "a number from 0 to 10, like 0.1", lambda it: 0 <= it <= 10),
        "the drafter's time for a pass and for a token, as a fraction of the model's (default: by "
        f"--cost or the record, else {DRAFT_MODEL_COST} for a draft model and 0 for ngram)",
    )


@settings
class SimulatedEncoder:
    max_num_encoder_input_tokens: int | None = flag(COUNT, "image tokens that one step may encode")
    encoder_cache_size: int | None = flag(COUNT, "image tokens whose embeddings are kept")


@settings
class SimulatedImages(SimulatedEncoder):
    images: int = flag(
        whole_number(0, 1000), "add N images to a prompt, all different from any other", default=0
    )
    image_tokens: int = flag(COUNT, "tokens of each", default=256)
    image_share: float = flag(_CHANCE, "the fraction of requests that get them", default=1)
    whole_images: bool = switch("let no chunk end inside an image, as for Gemma")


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
    drafts: SimulatedDrafts = group(SimulatedDrafts, "speculation")
    images: SimulatedImages = group(SimulatedImages, "images (default limits: those of a GPU)")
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
    speculation: bool = switch("draft, if the node did", default=True)
    drafts: SimulatedDrafts = group(SimulatedDrafts, "speculation (default: as recorded)")
    encoder: SimulatedEncoder = group(SimulatedEncoder, "images (default: as recorded)")
    limits: Changes[SimulatedLimits] = changes(group(SimulatedLimits, "limits"))
    queue: Changes[QueueBounds] = changes(queue_bounds())
    policy: Changes[PolicySettings] = changes(policy_settings())

    def __post_init__(self) -> None:
        if not self.speculation and self.drafts != SimulatedDrafts():
            raise SettingsError("--no-speculation excludes the flags for a drafter. Keep one side.")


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
