"""Every limit on scheduling. A scheduler owns the policy's settings, a node its limits."""

from dataclasses import dataclass

from kvplane.contract.errors import SettingsError

POLICIES = ("priority", "fcfs")

# Sums and products of settings must stay far inside an int64 column.
LARGEST_SETTING = 2**31 - 1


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


@dataclass(frozen=True, slots=True)
class PolicySettings:
    scheduling_policy: str = "priority"
    long_prefill_token_threshold: int = 0  # 0 sets no cap
    prefill_schedule_interval: int = 1
    scheduler_reserve_full_isl: bool = True
    max_lease_steps: int = 32

    def __post_init__(self) -> None:
        if self.scheduling_policy not in POLICIES:
            raise SettingsError(
                f"There is no scheduling policy {self.scheduling_policy!r}. "
                f"Choose from {', '.join(POLICIES)}."
            )
        require_range("long_prefill_token_threshold", self.long_prefill_token_threshold, 0)
        require_range("prefill_schedule_interval", self.prefill_schedule_interval, 1)
        require_range("max_lease_steps", self.max_lease_steps, 1)


@dataclass(frozen=True, slots=True)
class Limits:
    kv_blocks: int
    max_num_seqs: int
    max_num_batched_tokens: int
    waiting_window: int

    def __post_init__(self) -> None:
        for name in ("kv_blocks", "max_num_seqs", "max_num_batched_tokens", "waiting_window"):
            require_range(name, getattr(self, name), 1)
