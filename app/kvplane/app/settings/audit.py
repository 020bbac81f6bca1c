"""Where the audit is kept and for how long, and the commands that read it."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from datetime import UTC, datetime, timedelta

from kvplane.app.settings.common import (
    DEFAULT,
    NewCommand,
    add_json,
    byte_size,
    seconds_with_units,
    whole_number,
)
from kvplane.app.settings.simulation import add_replay
from kvplane.controlplane.audit.store.retention import Retention

DEFAULT_DB = "sqlite:///kvplane.db"

_LONGEST = timedelta(days=36500)
_OUTCOMES = "stop length aborted expired refused shed interrupted error unfinished"


def _duration(text: str) -> timedelta:
    if math.isnan(seconds := 0 if text == "0" else seconds_with_units(text)):
        raise ArgumentTypeError(f"{text!r} is not a duration such as 500ms, 90s, 15m, 1h30m or 7d")
    return timedelta(seconds=min(seconds, _LONGEST.total_seconds()))


def _retention(text: str) -> timedelta | None:
    if text == "forever":
        return None
    if not (age := _duration(text)):
        raise ArgumentTypeError("0 would keep nothing. Give a duration such as 7d, or forever")
    return age


def _moment(text: str) -> datetime:
    try:
        return datetime.now(UTC) - _duration(text)
    except ArgumentTypeError:
        pass
    try:
        moment = datetime.fromisoformat(text.removesuffix(" UTC"))
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise ArgumentTypeError(
            f"{text!r} is neither a time ago, such as 15m, nor a UTC time, such as 2026-03-01T14:30"
        ) from None


def _spool_size(text: str) -> int:
    if not 0 < (size := byte_size(text)) <= 2**62:
        raise ArgumentTypeError(f"{text!r} is not a size that a spool can have, such as 1GiB")
    return size


def _name(text: str) -> str:
    if text != text.encode(errors="replace").decode():
        raise ArgumentTypeError("this is not UTF-8 text")
    return text


def add_db(parser: ArgumentParser) -> None:
    meaning = "the audit database, as an SQLAlchemy URL" + DEFAULT
    parser.add_argument("--db", metavar="URL", default=DEFAULT_DB, help=meaning)


def add_retention(parser: ArgumentParser) -> None:
    for flag, default, what in (
        ("--audit-retention", "7d", "snapshots and plans"),
        ("--audit-request-retention", "30d", "what `explain` and `requests` read"),
    ):
        meaning = f"how long to keep {what}, or `forever`" + DEFAULT
        parser.add_argument(flag, metavar="AGE", type=_retention, default=default, help=meaning)


def retention(args: Namespace) -> Retention:
    return Retention(args.audit_retention, args.audit_request_retention)


def add_spool(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("audit").add_argument
    add("--spool", metavar="DIR", help="where the audit waits (default: under ~/.local/state)")
    add(
        "--spool-max-bytes",
        metavar="SIZE",
        type=_spool_size,
        default="1GiB",
        help="beyond this the audit records a gap" + DEFAULT,
    )
    add("--audit-required", action="store_true", help="refuse requests while the spool is full")


def add_commands(command: NewCommand) -> None:
    explain = command("explain", "Say where a request's time went, and who took its place.")
    explain.add_argument("id", metavar="ID", help="a response's id, a caller's own, or a trace id")
    add_db(explain)
    add_json(explain, "print one JSON object for each request")

    _add_requests(command("requests", "List the requests in the audit, or their totals."))
    _add_audit(command("audit", "Verify, export or prune the audit."))

    replay = command("replay", "Simulate the recorded traffic under other settings.")
    _add_selection(replay)
    meaning = "replay the 10 minutes on either side of this request, and show it too"
    replay.add_argument("--request", metavar="ID", help=meaning)
    add_replay(replay)

    action = _actions(command("db", "Manage the audit database."))
    add_db(action("upgrade", "Create the schema, or bring it up to date."))


def _actions(parser: ArgumentParser) -> NewCommand:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    return lambda name, summary: actions.add_parser(name, help=summary, description=summary)


def _add_selection(parser: ArgumentParser, until: bool = True) -> None:
    add_db(parser)
    add = parser.add_argument
    add("--since", metavar="TIME", type=_moment, help="a time ago, such as 15m, or a UTC time")
    if until:
        add("--until", metavar="TIME", type=_moment, help="in the same forms")
    add("--node", metavar="HOST", type=_name, help="only this node")
    add("--epoch", type=_name, help="only this run of a node")


def _add_requests(parser: ArgumentParser) -> None:
    _add_selection(parser)
    add = parser.add_argument
    add("--tenant", type=_name, help="only this tenant")
    add("--class", dest="service_class", metavar="NAME", type=_name, help="only this class")
    add("--outcome", choices=_OUTCOMES.split(), help="only this outcome")
    add("--slower-than", metavar="DURATION", type=_duration, help="only those that took longer")
    orders = ["arrival", "latency", "ttft"]
    add("--sort", choices=orders, default="arrival", help="newest or slowest first" + DEFAULT)
    groups = ["tenant", "node", "class", "outcome", "model"]
    add("--group-by", choices=groups, help="print totals, the most tokens first")
    add("--limit", metavar="N", type=whole_number(0), default=50, help="0 for all" + DEFAULT)
    add_json(parser, "print one JSON object for each row")


def _add_audit(parser: ArgumentParser) -> None:
    action = _actions(parser)
    verify = action("verify", "Check the chain, the rows and every plan. Exit 1 on a fault.")
    _add_selection(verify, until=False)
    meaning = "also require the chain heads in this earlier export"
    verify.add_argument("--heads", metavar="FILE", help=meaning)
    add_json(verify, "print one JSON object")

    export = action("export", "Print the audit as JSON lines.")
    _add_selection(export)
    export.add_argument("--heads", action="store_true", help="only each epoch's chain head")

    prune = action("prune", "Delete what is old. The rest still verifies.")
    add_db(prune)
    add = prune.add_argument
    add("--older-than", metavar="AGE", type=_duration, required=True, help="segments, such as 7d")
    meaning = "requests and their events too (default: keep them)"
    add("--requests-older-than", metavar="AGE", type=_duration, help=meaning)
