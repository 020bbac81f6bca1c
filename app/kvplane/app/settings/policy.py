"""The flags that make a `PolicySettings`."""

from pathlib import Path

from kvplane.app.settings.flags import flag, group
from kvplane.app.settings.kinds import COUNT, SECONDS_AS_NS, SWITCH, Kind, one_of, whole_number
from kvplane.contract.settings import (
    DEFAULT_CLASSES,
    HEAVIEST_WEIGHT,
    POLICIES,
    PolicySettings,
    ServiceClass,
    TenantWeight,
)


def _classes(path: str) -> tuple[ServiceClass, ...]:
    from kvplane.app.settings.class_file import read_classes

    return read_classes(Path(path)) if path else DEFAULT_CLASSES


def _weights(text: str) -> tuple[TenantWeight, ...]:
    weights: dict[str, int] = {}
    for item in text.split(","):
        tenant, _, weight = (part.strip() for part in item.rpartition("="))
        if not tenant or tenant in weights:
            raise ValueError(text)
        weights[tenant] = whole_number(1, HEAVIEST_WEIGHT).read(weight)
    return tuple(TenantWeight(tenant=tenant, weight=weight) for tenant, weight in weights.items())


CLASS_FILE = Kind("FILE", _classes)
_WEIGHTS = Kind(
    "NAME=N,...",
    _weights,
    f"like acme=3,globex=1, with each name once and weights from 1 to {HEAVIEST_WEIGHT}",
)


def policy_settings() -> PolicySettings:
    names = ", ".join(service_class.name for service_class in DEFAULT_CLASSES)
    return group(
        PolicySettings,
        "policy",
        scheduling_policy=flag(one_of(*POLICIES), "how requests rank"),
        long_prefill_token_threshold=flag(
            whole_number(0),
            "cap a prefill's turn at N tokens while others of its class wait (default: no cap)",
        ),
        prefill_schedule_interval=flag(
            COUNT, "while anything decodes, prefill only in every Nth step"
        ),
        scheduler_reserve_full_isl=flag(SWITCH, "admit a request only if its whole prompt fits"),
        max_lease_steps=flag(COUNT, "steps that one plan may cover; 1 asks before each step"),
        classes=flag(CLASS_FILE, f"classes and their latency targets (default: {names})"),
        aging_ns=flag(
            SECONDS_AS_NS,
            "a request this old joins the best class (default: no aging)",
            name="--aging-seconds",
        ),
        fair_shares=flag(SWITCH, "share each class's tokens between tenants"),
        tenant_weights=flag(
            _WEIGHTS,
            "fair shares by weight; any other tenant has weight 1",
            implies="--fair-shares",
        ),
    )
