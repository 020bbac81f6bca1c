"""How a node finds its schedulers, and how it stops."""

from argparse import ArgumentParser, ArgumentTypeError

from kvplane.app.settings.common import DEFAULT, seconds, seconds_or_0, whole_number

SCHEDULER_PORT = 50050


def host_and_port(text: str) -> str:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or host.startswith(("http:", "https:", "grpc:")):
        raise ArgumentTypeError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:{SCHEDULER_PORT}")
    whole_number(1, 65535)(port)
    return text


def addresses(text: str) -> str:
    return ",".join(host_and_port(item.strip()) for item in text.split(","))


def add_scheduler(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--scheduler",
        metavar="HOST:PORT,...",
        type=addresses,
        required=True,
        help="where `kvplane scheduler` listens; nodes spread over all addresses of these hosts",
    )


def add_scheduler_timeout(parser: ArgumentParser, scheduler_timeout_s: float) -> None:
    add = parser.add_argument
    add(
        "--scheduler-timeout",
        metavar="SECONDS",
        type=seconds,
        default=scheduler_timeout_s,
        help="wait this long for a plan, then decide in process" + DEFAULT,
    )


def add_lifecycle(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--shutdown-timeout",
        metavar="SECONDS",
        type=seconds_or_0,
        default=300,
        help="how long SIGTERM waits for requests in flight; 0 ends them at once" + DEFAULT,
    )
    add(
        "--stall-timeout",
        metavar="SECONDS",
        type=seconds,
        default=120,
        help="/health and /health/live fail if work waits this long for a step" + DEFAULT,
    )
