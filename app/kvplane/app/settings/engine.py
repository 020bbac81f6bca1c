"""The engine's limits, and the bounds on its queue."""

import math
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from typing import TYPE_CHECKING

from kvplane.app.settings.common import DEFAULT, gibibytes, length_or_auto, seconds, whole_number

if TYPE_CHECKING:
    from kvplane.dataplane.protocol.limits import QueueBounds


def add_engine(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("engine").add_argument

    def number(*names: str, default: int | None, meaning: str) -> None:
        meaning += "" if default is None else DEFAULT
        add(*names, metavar="N", type=whole_number(1), default=default, help=meaning)

    number("--block-size", default=16, meaning="tokens in a KV block")
    number(
        "--kv-blocks",
        "--num-gpu-blocks-override",
        default=None,
        meaning="blocks in the KV pool (default: sized from free memory)",
    )
    add(
        "--max-model-len",
        metavar="N",
        type=length_or_auto,
        help="longest prompt plus output (default: the model's, or what the pool holds)",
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
        "--async-scheduling",
        action=BooleanOptionalAction,
        help="ask for the next plan while a step computes (default: on, except on a CPU)",
    )
    add(
        "--fake-step-ms",
        metavar="MS",
        type=whole_number(0, 60_000),
        help="for load tests: load no weights, take this long for a step, and make tokens up",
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
    from kvplane.dataplane.protocol.limits import QueueBounds

    return QueueBounds(
        args.max_num_queued_reqs,
        args.max_num_queued_tokens,
        args.max_num_queued_reqs_per_tenant,
        args.queue_timeout and math.ceil(args.queue_timeout * 1e9),
    )
