"""The scenario format. docs/scheduling.md describes it."""

from collections import Counter
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import msgspec

from kvplane.common import reading
from kvplane.common.errors import UserError
from kvplane.contract.bounds import Count, Positive, Priority
from kvplane.contract.footprint import FULL_ATTENTION, Footprint
from kvplane.contract.settings import POLICIES, Limits, PolicySettings
from kvplane.controlplane.plugins.deciding import as_installed
from kvplane.controlplane.plugins.installed import warn_if_shadowed
from kvplane.tools.simulator.cost_file import LayerWindows

LONGEST_PROMPT = 100_000_000  # its tokens are held in memory


class ScenarioImage(msgspec.Struct, frozen=True):
    start: Count
    tokens: Positive
    image: str | int | None = None  # equal for equal pictures; without it, it is like no other


class ScenarioRequest(msgspec.Struct, frozen=True):
    id: str | int
    prompt_tokens: Annotated[int, msgspec.Meta(ge=0, le=LONGEST_PROMPT)]
    max_tokens: Count
    step: Positive = 1
    priority: Priority = 0
    stops_after: Positive | None = None
    abort_step: Positive | None = None
    images: tuple[ScenarioImage, ...] = ()


class _Settings(msgspec.Struct):
    block_size: Positive
    kv_blocks: Positive
    max_num_seqs: Positive
    max_num_batched_tokens: Positive
    waiting_window: Positive | None = None
    layer_windows: LayerWindows = (FULL_ATTENTION,)
    state_blocks: Count = 0
    encoder_budget: Positive | None = None
    encoder_cache: Positive | None = None
    whole_spans: bool = False
    scheduling_policy: str | None = None
    long_prefill_token_threshold: Count | None = None
    prefill_schedule_interval: Positive | None = None
    scheduler_reserve_full_isl: bool | None = None
    max_lease_steps: Positive | None = None


class _File(msgspec.Struct):
    settings: Any
    requests: list[Any]
    about: Any = None
    source: Any = None
    expect: Any = None


@dataclass(frozen=True)
class Scenario:
    footprint: Footprint
    limits: Limits
    policy: PolicySettings
    requests: list[ScenarioRequest]


def read_scenario(path: Path) -> Scenario:
    file = reading.convert(reading.read_json(path), _File, str(path))
    settings = reading.convert(file.settings, _Settings, f"{path}, settings", kind="setting")
    requests = [
        _request(request, f"{path}, request {number}")
        for number, request in enumerate(file.requests, 1)
    ]
    for name, count in Counter(str(request.id) for request in requests).items():
        if count > 1:
            raise UserError(f"{path}: {count} requests have the id {name!r}. Give each its own.")
    if (name := (settings.scheduling_policy or "").lower()) in POLICIES:
        settings.scheduling_policy = name
        warn_if_shadowed(name)
    given = {field.name: getattr(settings, field.name, None) for field in fields(PolicySettings)}
    try:
        policy = PolicySettings(**{name: v for name, v in given.items() if v is not None})
        policy = as_installed(policy)
    except UserError as error:
        raise UserError(f"{path}, settings: {error}") from None
    encoder_budget = settings.encoder_budget or settings.max_num_batched_tokens
    limits = Limits(
        kv_blocks=settings.kv_blocks,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens,
        waiting_window=settings.waiting_window or settings.max_num_seqs,
        encoder_budget=encoder_budget,
        encoder_cache=settings.encoder_cache or encoder_budget,
        whole_spans=settings.whole_spans,
    )
    windows = tuple(sorted(settings.layer_windows))
    footprint = Footprint(settings.block_size, windows, settings.state_blocks)
    return Scenario(footprint, limits, policy, requests)


def _request(value: Any, place: str) -> ScenarioRequest:
    request = reading.convert(value, ScenarioRequest, place)
    if request.abort_step is not None and request.abort_step < request.step:
        raise UserError(
            f"{place}: it is aborted at step {request.abort_step}, before it arrives at step "
            f"{request.step}. Raise abort_step."
        )
    end = 0
    for number, image in enumerate(request.images, 1):
        if not end <= image.start <= request.prompt_tokens - image.tokens:
            raise UserError(
                f"{place}, image {number}: it must lie between token {end} and the prompt's end "
                f"at {request.prompt_tokens}. Give the images in order, and lower start or tokens."
            )
        end = image.start + image.tokens
    return request
