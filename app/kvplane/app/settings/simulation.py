"""The flags of `simulate`, `replay` and `calibrate`."""

import math
import re
from argparse import (
    ArgumentParser,
    ArgumentTypeError,
    BooleanOptionalAction,
    Namespace,
    _ActionsContainer,
)
from fractions import Fraction
from pathlib import Path
from typing import Any

from kvplane.app.settings.common import DEFAULT, add_json, length_or_auto, seconds, whole_number
from kvplane.app.settings.engine import add_queue_bounds
from kvplane.app.settings.model import add_model
from kvplane.app.settings.policy import add_policy, policy_settings

POOL_TOKENS = 450_000
SWAP_BLOCKS = 8192

_PERCENT = r"(\d{1,3}(?:\.\d{1,9})?)?%?"


def _above_zero(text: str, least: float = 0, most: float = math.inf) -> float | None:
    try:
        return value if least < (value := float(text)) < most else None
    except ValueError:
        return None


def rate(text: str) -> float:
    if value := _above_zero(text):
        return value
    raise ArgumentTypeError(f"{text!r} is not a number of requests a second above 0, like 2.5")


def _multiple(text: str) -> float:
    if value := _above_zero(text.removesuffix("x"), 0.001, 1_000_000):
        return value
    raise ArgumentTypeError(f"{text!r} is not a number between 0.001 and a million, like 1.5")


def _part(text: str) -> tuple[Fraction, Fraction]:
    if match := re.fullmatch(f"{_PERCENT}:{_PERCENT}", text):
        start, stop = Fraction(match[1] or 0) / 100, Fraction(match[2] or 100) / 100
        if start < stop <= 1:
            return start, stop
    raise ArgumentTypeError(f"{text!r} is not FROM:TO in percent, such as 0:50 or 50:100")


def add_part(parser: _ActionsContainer) -> None:
    parser.add_argument(
        "--part",
        metavar="FROM:TO",
        type=_part,
        default="0:100",
        help="take only these percent of the requests; 0:50 is the first half",
    )


def add_simulate(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("trace", metavar="TRACE", help="requests in Azure's CSV or Mooncake's JSON lines")
    add(
        "--rate",
        metavar="R",
        type=rate,
        help="scale all times to a mean of R requests a second (default: as recorded)",
    )
    add(
        "--find-capacity",
        action="store_true",
        help="find the highest rate at which all requests complete and every class attains 90%%; "
        "--rate is then the first guess",
    )
    add_part(parser)
    add(
        "--cost",
        metavar="FILE",
        type=Path,
        help="from `kvplane calibrate` (default: estimates for an 8B model on an H100)",
    )
    add("--plot", metavar="FILE", type=Path, help="draw the latencies, as .png, .svg or .pdf")
    add_json(parser, "print one JSON object")
    _add_limits(parser)
    add_queue_bounds(parser, default_reqs=None)
    add_policy(parser)


def add_replay(parser: ArgumentParser) -> None:
    """Each of a node's and a policy's flags is None unless it is given."""
    add = parser.add_argument
    meaning = "bring the arrivals X times as fast" + DEFAULT
    add("--rate-multiple", metavar="X", type=_multiple, default=1, help=meaning)
    meaning = "from `kvplane calibrate` (default: fitted to the recorded steps)"
    add("--cost", metavar="FILE", type=Path, help=meaning)
    add_json(parser, "print one JSON object")
    own = len(parser._actions)
    _add_limits(parser)
    add_queue_bounds(parser)
    add_policy(parser)
    add("--no-fair-shares", dest="fair_shares", action="store_false", help="or do not")
    for action in parser._actions[own:]:
        action.default = None
        action.help = (action.help or "").partition(" (default:")[0] + " (default: as recorded)"


def policy_changes(args: Namespace) -> dict[str, Any]:
    """The fields of PolicySettings that `replay` was given."""
    add_policy(defaults := ArgumentParser())
    values = vars(defaults.parse_args([]))
    given = {name: value for name in values if (value := getattr(args, name)) is not None}
    settings = policy_settings(Namespace(**values | given))
    fields = {name.replace("_seconds", "_ns") for name in given}
    fields |= {"fair_shares"} if "tenant_weights" in given else set()
    return {name: getattr(settings, name) for name in fields}


def _add_limits(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("limits").add_argument

    def number(*names: str, default: int | None = None, least: int = 1, meaning: str) -> None:
        meaning += "" if default is None else DEFAULT
        add(*names, metavar="N", type=whole_number(least), default=default, help=meaning)

    number("--block-size", default=16, meaning="tokens in a KV block")
    number(
        "--kv-blocks",
        "--num-gpu-blocks-override",
        meaning=f"blocks in the KV pool (default: the cost file's, or {POOL_TOKENS:,} tokens)",
    )
    number(
        "--swap-blocks",
        least=0,
        meaning=f"blocks of swap space (default: {SWAP_BLOCKS}, or 0 if swapping has no cost)",
    )
    add(
        "--max-model-len",
        metavar="N",
        type=length_or_auto,
        help="longest prompt plus output (default: the cost file's, or what the pool holds)",
    )
    number("--max-num-seqs", default=256, meaning="requests that may hold KV at once")
    number("--max-num-batched-tokens", default=2048, meaning="tokens in one step")
    number(
        "--waiting-window",
        meaning="requests of each queue that the scheduler sees (default: --max-num-seqs)",
    )
    add(
        "--enable-prefix-caching",
        action=BooleanOptionalAction,
        default=True,
        help="reuse the KV of a prompt's known start (default: on)",
    )


def add_calibrate(parser: ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add(
        "--output",
        metavar="FILE",
        type=Path,
        default="cost.json",
        help="where to write the cost for `kvplane simulate --cost`" + DEFAULT,
    )
    add(
        "--duration",
        metavar="SECONDS",
        type=seconds,
        default=60,
        help="about how long to measure; more reaches larger batches" + DEFAULT,
    )
    add(
        "--temperature",
        metavar="T",
        type=float,
        default=0.0,
        help="what clients will ask for, since a draw takes time (default: 0, greedy)",
    )
