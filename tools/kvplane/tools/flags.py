"""Flags that several commands share. Their names follow vLLM's where it has one."""

import math
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable
from dataclasses import fields

from kvplane.contract.settings import LARGEST_SETTING, POLICIES, PolicySettings

DEFAULT_DB = "sqlite:///kvplane.db"
SCHEDULER_PORT = 50050

_DEFAULT = " (default: %(default)s)"


def whole_number(least: int, most: int = LARGEST_SETTING) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if text.isdecimal() and least <= int(text) <= most:
            return int(text)
        raise ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")

    return parse


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value <= LARGEST_SETTING:
        raise ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return value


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
    number("--max-num-queued-reqs", default=1024, meaning="requests that may wait; more get 429")
    number(
        "--waiting-window",
        default=None,
        meaning="requests of each queue that the scheduler sees (default: --max-num-seqs)",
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


def policy_settings(args: Namespace) -> PolicySettings:
    return PolicySettings(**{f.name: getattr(args, f.name) for f in fields(PolicySettings)})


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
