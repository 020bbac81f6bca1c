"""The policy's settings."""

import math
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from pathlib import Path

from kvplane.app.settings.common import DEFAULT, seconds, whole_number
from kvplane.contract.settings import (
    DEFAULT_CLASSES,
    HEAVIEST_WEIGHT,
    POLICIES,
    PolicySettings,
    TenantWeight,
)


def tenant_weights(text: str) -> tuple[TenantWeight, ...]:
    weights: dict[str, int] = {}
    for item in text.split(","):
        tenant, _, weight = (part.strip() for part in item.rpartition("="))
        if not tenant or tenant in weights:
            raise ArgumentTypeError(f"{text!r} is not like acme=3,globex=1, with each name once")
        weights[tenant] = whole_number(1, HEAVIEST_WEIGHT)(weight)
    return tuple(TenantWeight(*item) for item in weights.items())


def add_policy(parser: ArgumentParser) -> None:
    add, defaults = parser.add_argument_group("policy").add_argument, PolicySettings()
    add(
        "--scheduling-policy",
        choices=POLICIES,
        default=defaults.scheduling_policy,
        help="how requests rank" + DEFAULT,
    )
    add(
        "--long-prefill-token-threshold",
        metavar="N",
        type=whole_number(0),
        default=defaults.long_prefill_token_threshold,
        help="cap a prefill's turn at N tokens while others of its class wait (default: no cap)",
    )
    add(
        "--prefill-schedule-interval",
        metavar="N",
        type=whole_number(1),
        default=defaults.prefill_schedule_interval,
        help="while anything decodes, prefill only in every Nth step" + DEFAULT,
    )
    add(
        "--scheduler-reserve-full-isl",
        action=BooleanOptionalAction,
        default=defaults.scheduler_reserve_full_isl,
        help="admit a request only if its whole prompt fits (default: on)",
    )
    add(
        "--max-lease-steps",
        metavar="N",
        type=whole_number(1),
        default=defaults.max_lease_steps,
        help="steps that one plan may cover; 1 asks before each step" + DEFAULT,
    )
    names = ", ".join(service_class.name for service_class in defaults.classes)
    add("--classes", metavar="FILE", help=f"classes and their latency targets (default: {names})")
    add(
        "--aging-seconds",
        metavar="SECONDS",
        type=seconds,
        help="a request this old joins the best class (default: no aging)",
    )
    add("--fair-shares", action="store_true", help="share each class's tokens between tenants")
    add(
        "--tenant-weights",
        metavar="NAME=N,...",
        type=tenant_weights,
        default=(),
        help="fair shares by weight; any other tenant has weight 1",
    )


def policy_settings(args: Namespace) -> PolicySettings:
    from kvplane.app.settings.class_file import read_classes

    return PolicySettings(
        scheduling_policy=args.scheduling_policy,
        long_prefill_token_threshold=args.long_prefill_token_threshold,
        prefill_schedule_interval=args.prefill_schedule_interval,
        scheduler_reserve_full_isl=args.scheduler_reserve_full_isl,
        max_lease_steps=args.max_lease_steps,
        classes=read_classes(Path(args.classes)) if args.classes else DEFAULT_CLASSES,
        aging_ns=math.ceil((args.aging_seconds or 0) * 1e9),
        fair_shares=args.fair_shares or bool(args.tenant_weights),
        tenant_weights=args.tenant_weights,
    )
