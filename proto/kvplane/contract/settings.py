"""Every limit on scheduling. A scheduler owns the policy's settings, a node its limits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import attrgetter
from typing import TYPE_CHECKING

from kvplane.common.errors import SettingsError

if TYPE_CHECKING:
    from kvplane.contract.footprint import Column

POLICIES = ("priority", "fcfs", "slo")
"""The built-in ones. A scheduler may name another, of a package or of a later release."""

# Sums and products of settings must stay far inside an int64 column.
LARGEST_SETTING = 2**31 - 1
LONGEST_NS = 10**15  # over eleven days
HEAVIEST_WEIGHT = 10_000

SHARE_SCALE = 1 << 20
"""A token served to a tenant counts as this, divided by the tenant's weight."""

DRAFTED_IN_A_STEP = 512
"""Tokens, of all drafts together. A node keeps room for the logits of each, out of its KV pool."""


def require_range(name: str, value: int, least: int, most: int = LARGEST_SETTING) -> None:
    if not least <= value <= most:
        flag = "--" + name.replace("_", "-")
        raise SettingsError(f"{flag} is {value}. Give a whole number from {least} to {most}.")


@dataclass(frozen=True, slots=True)
class ServiceClass:
    name: str
    priority: int
    ttft_ns: int  # target for the time to the first token
    tpot_ns: int  # target for the mean time of each later token

    def __post_init__(self) -> None:
        if not (0 < self.ttft_ns <= LONGEST_NS and 0 < self.tpot_ns <= LONGEST_NS):
            raise SettingsError(
                f"The targets of class {self.name!r} must be above 0 and at most "
                f"{LONGEST_NS // 10**9} s."
            )


# Under `slo`, a first token that misses its target is due at these multiples of it.
FAR_LATE = 4  # the bound for 99% of a class
OVERDUE_AFTER = 17  # from here on it goes before every class
BOUND = 20


@lru_cache(maxsize=8)
def by_priority(classes: tuple[ServiceClass, ...]) -> tuple[tuple[ServiceClass, ...], "Column"]:
    """The classes, best first, and the priority at which each but the first begins."""
    import numpy as np  # not at the top, where --help would wait for it

    ordered = tuple(sorted(classes, key=attrgetter("priority")))
    return ordered, np.array([each.priority for each in ordered[1:]], np.int64)


def class_indexes(priorities: "Column", classes: tuple[ServiceClass, ...]) -> "Column":
    """Among the classes by priority: the last whose priority is at most this one, or the first."""
    _, borders = by_priority(classes)
    return borders.searchsorted(priorities, side="right")


def class_of(priority: int, classes: Sequence[ServiceClass]) -> ServiceClass:
    ordered, borders = by_priority(tuple(classes))
    return ordered[borders.searchsorted(priority, side="right")]


DEFAULT_CLASSES = (
    ServiceClass("interactive", 0, ttft_ns=10**9, tpot_ns=50 * 10**6),
    ServiceClass("standard", 1, ttft_ns=10 * 10**9, tpot_ns=200 * 10**6),
    ServiceClass("batch", 2, ttft_ns=300 * 10**9, tpot_ns=10**9),
)


@dataclass(frozen=True, slots=True)
class TenantWeight:
    tenant: str
    weight: int

    def __post_init__(self) -> None:
        require_range("tenant_weights", self.weight, 1, HEAVIEST_WEIGHT)


@dataclass(frozen=True, slots=True)
class PolicySettings:
    scheduling_policy: str = "priority"
    long_prefill_token_threshold: int = 0  # 0 sets no cap
    prefill_schedule_interval: int = 1
    scheduler_reserve_full_isl: bool = True
    max_lease_steps: int = 32
    classes: tuple[ServiceClass, ...] = DEFAULT_CLASSES
    aging_ns: int = 0  # 0 sets no aging
    fair_shares: bool = False
    tenant_weights: tuple[TenantWeight, ...] = ()  # any other tenant has weight 1
    package: str = ""  # that has the policy, as name==version; empty for a built-in one

    def __post_init__(self) -> None:
        require_range("long_prefill_token_threshold", self.long_prefill_token_threshold, 0)
        require_range("prefill_schedule_interval", self.prefill_schedule_interval, 1)
        require_range("max_lease_steps", self.max_lease_steps, 1)
        if not 0 <= self.aging_ns <= LONGEST_NS:
            raise SettingsError(f"--aging-seconds may be at most {LONGEST_NS // 10**9}.")
        if not self.classes:
            raise SettingsError("--classes has no class. Give at least one.")

    @property
    def is_built_in(self) -> bool:
        return self.scheduling_policy in POLICIES and not self.package

    def with_default_policy(self) -> "PolicySettings":
        """What stands in where the policy cannot run. Classes, aging and shares stay."""
        return replace(self, scheduling_policy=POLICIES[0], package="")

    def class_priority(self, priority: int) -> int:
        """What a priority counts as on the node. Queues, shedding and fair shares go by it."""
        if self.scheduling_policy == "slo":
            return class_of(priority, self.classes).priority
        return 0 if self.scheduling_policy == "fcfs" else priority

    def weight_of(self, tenant: str) -> int:
        return next((given.weight for given in self.tenant_weights if given.tenant == tenant), 1)


@dataclass(frozen=True, slots=True)
class Limits:
    kv_blocks: int
    max_num_seqs: int
    max_num_batched_tokens: int
    waiting_window: int
    num_speculative_tokens: int = 0  # 0 without a drafter
    encoder_budget: int = 0  # embedding tokens that a step may encode; 0 without an encoder
    encoder_cache: int = 0  # embedding tokens that the encoder's cache holds
    whole_spans: bool = False  # whether no chunk may end inside an image's span

    def __post_init__(self) -> None:
        for name in ("kv_blocks", "max_num_seqs", "max_num_batched_tokens", "waiting_window"):
            require_range(name, getattr(self, name), 1)
        for name in ("num_speculative_tokens", "encoder_budget", "encoder_cache"):
            require_range(name, getattr(self, name), 0)

    def draft_budget(self, granted_tokens: int) -> int:
        """What a step that has so many tokens leaves for drafts."""
        return min(self.max_num_batched_tokens - granted_tokens, DRAFTED_IN_A_STEP)
