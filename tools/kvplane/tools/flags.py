"""Flags that several commands share. Their names follow vLLM's where it has one."""

import math
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from kvplane.contract.settings import (
    DEFAULT_CLASSES,
    HEAVIEST_WEIGHT,
    LARGEST_SETTING,
    POLICIES,
    PolicySettings,
    TenantWeight,
)

if TYPE_CHECKING:
    from kvplane.dataplane.engine.overload import QueueBounds

DEFAULT_DB = "sqlite:///kvplane.db"
SCHEDULER_PORT = 50050

_DEFAULT = " (default: %(default)s)"


def whole_number(least: int, most: int = LARGEST_SETTING) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if text.isdecimal() and least <= int(text) <= most:
            return int(text)
        raise ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")

    return parse


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def seconds(text: str) -> float:
    if not 0 < (value := _number(text)) <= LARGEST_SETTING:
        raise ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return value


def gibibytes(text: str) -> float:
    if not 0 <= (value := _number(text)) <= LARGEST_SETTING:
        raise ArgumentTypeError(f"{text!r} is not a number of GiB, such as 4 or 0.5")
    return value


def tenant_weights(text: str) -> tuple[TenantWeight, ...]:
    weights: dict[str, int] = {}
    for item in text.split(","):
        tenant, _, weight = (part.strip() for part in item.rpartition("="))
        if not tenant or tenant in weights:
            raise ArgumentTypeError(f"{text!r} is not like acme=3,globex=1, with each name once")
        weights[tenant] = whole_number(1, HEAVIEST_WEIGHT)(weight)
    return tuple(TenantWeight(*item) for item in weights.items())


def host_and_port(text: str) -> str:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or host.startswith(("http:", "https:", "grpc:")):
        raise ArgumentTypeError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:{SCHEDULER_PORT}")
    whole_number(1, 65535)(port)
    return text


def add_json(parser: ArgumentParser, meaning: str) -> None:
    parser.add_argument("--json", action="store_true", help=meaning)


def add_db(parser: ArgumentParser) -> None:
    meaning = "the audit database, as an SQLAlchemy URL" + _DEFAULT
    parser.add_argument("--db", metavar="URL", default=DEFAULT_DB, help=meaning)


def add_host(parser: ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="address to listen on" + _DEFAULT)


def add_port(parser: ArgumentParser, flag: str, default: int, meaning: str) -> None:
    meaning += "; 0 takes a free one" + _DEFAULT
    parser.add_argument(flag, type=whole_number(0, 65535), default=default, help=meaning)


def add_scheduler(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--scheduler",
        metavar="HOST:PORT",
        type=host_and_port,
        required=True,
        help="where `kvplane scheduler` listens",
    )


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name, or a folder")
    add = parser.add_argument_group("model").add_argument
    add("--revision", help="a branch, tag or commit on the hub")
    add(
        "--dtype",
        choices=["auto", "float32", "bfloat16", "float16", "float", "half"],
        default="auto",
        help="of weights and KV (default: the checkpoint's)",
    )
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add(
        "--kernels",
        choices=["auto", "cpu", "reference"],
        default="auto",
        help="naming a back end makes its failure fatal (default: the fastest that works)",
    )


def add_api(parser: ArgumentParser) -> None:
    add_host(parser)
    add_port(parser, "--port", 8000, "HTTP port")
    add_port(parser, "--grpc-port", 50051, "gRPC port")
    add = parser.add_argument
    add("--served-model-name", metavar="NAME", help="the name that clients use (default: MODEL)")
    add(
        "--shutdown-timeout",
        metavar="SECONDS",
        type=seconds,
        default=300,
        help="how long SIGTERM waits for requests in flight" + _DEFAULT,
    )
    add(
        "--stall-timeout",
        metavar="SECONDS",
        type=seconds,
        default=120,
        help="/health fails if work waits this long with no step finished" + _DEFAULT,
    )


def add_engine(parser: ArgumentParser, scheduler_timeout_s: float) -> None:
    add = parser.add_argument_group("engine").add_argument

    def number(*names: str, default: int | None, meaning: str) -> None:
        meaning += "" if default is None else _DEFAULT
        add(*names, metavar="N", type=whole_number(1), default=default, help=meaning)

    number("--block-size", default=16, meaning="tokens in a KV block")
    number(
        "--kv-blocks",
        "--num-gpu-blocks-override",
        default=None,
        meaning="blocks in the KV pool (default: sized from free memory)",
    )
    number(
        "--max-model-len",
        default=None,
        meaning="longest prompt plus output (default: the model's, or what the pool holds)",
    )
    number("--max-num-seqs", default=256, meaning="requests that may hold KV at once")
    number("--max-num-batched-tokens", default=2048, meaning="tokens in one step")
    number(
        "--waiting-window",
        default=None,
        meaning="requests of each queue that the scheduler sees (default: --max-num-seqs)",
    )
    add(
        "--swap-space",
        metavar="GIB",
        type=gibibytes,
        help="host memory for the KV of evicted requests (default: 4 on a GPU, 0 on a CPU)",
    )
    add(
        "--enable-prefix-caching",
        action=BooleanOptionalAction,
        default=True,
        help="reuse the KV of a prompt's known start (default: on)",
    )
    add(
        "--scheduler-timeout",
        metavar="SECONDS",
        type=seconds,
        default=scheduler_timeout_s,
        help="wait this long for a plan, then decide in process" + _DEFAULT,
    )
    add("--spool", metavar="DIR", help="where the audit waits (default: under ~/.local/state)")
    add(
        "--spool-max-bytes",
        metavar="N",
        type=whole_number(1, 2**62),
        default=1 << 30,
        help="beyond this the audit records a gap" + _DEFAULT,
    )
    add_queue_bounds(parser, default_reqs=1024)


def add_queue_bounds(parser: ArgumentParser, default_reqs: int | None = None) -> None:
    add = parser.add_argument_group(
        "overload", "Beyond these, the worst class gets 429."
    ).add_argument
    for flag, default, meaning in (
        ("--max-num-queued-reqs", default_reqs, "requests that may wait to start"),
        ("--max-num-queued-tokens", None, "prompt tokens that may wait to start"),
        ("--max-num-queued-reqs-per-tenant", None, "requests of one tenant that may wait to start"),
    ):
        meaning += f" (default: {default or 'no bound'})"
        add(flag, metavar="N", type=whole_number(1), default=default, help=meaning)
    add(
        "--queue-timeout",
        metavar="SECONDS",
        type=seconds,
        help="how long a request may wait to start (default: no bound)",
    )


def queue_bounds(args: Namespace) -> "QueueBounds":
    from kvplane.dataplane.engine.overload import QueueBounds

    return QueueBounds(
        args.max_num_queued_reqs,
        args.max_num_queued_tokens,
        args.max_num_queued_reqs_per_tenant,
        args.queue_timeout and math.ceil(args.queue_timeout * 1e9),
    )


def add_policy(parser: ArgumentParser) -> None:
    add, defaults = parser.add_argument_group("policy").add_argument, PolicySettings()
    add(
        "--scheduling-policy",
        choices=POLICIES,
        default=defaults.scheduling_policy,
        help="how requests rank" + _DEFAULT,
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
        help="while anything decodes, prefill only in every Nth step" + _DEFAULT,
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
        help="steps that one plan may cover; 1 asks before each step" + _DEFAULT,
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
    from kvplane.tools.simulation.class_file import read_classes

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


def add_sampling(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("sampling").add_argument
    add("--chat", action="store_true", help="send each prompt as a user's message")
    add("--max-tokens", metavar="N", type=whole_number(1), default=64, help="of output" + _DEFAULT)
    add("--temperature", metavar="T", type=float, default=0.0, help="(default: 0, greedy)")
    add("--top-k", metavar="K", type=int, help="draw from the K likeliest tokens")
    add("--top-p", metavar="P", type=float, help="draw from the likeliest that add up to P")
    add("--seed", metavar="N", type=int, help="makes the draws repeatable")
    add("--stop", metavar="TEXT", action="append", default=[], help="end here; may be repeated")
    add_json(parser, "print one JSON object for each prompt")
