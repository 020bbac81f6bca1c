"""Where the audit is kept and for how long, and the commands that read it."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from kvplane.app.settings.flags import argument, flag, group, settings, switch
from kvplane.app.settings.kinds import (
    FILE,
    Kind,
    one_of,
    seconds_with_units,
    text,
    utf8,
    whole_number,
)
from kvplane.common.errors import UserError
from kvplane.controlplane.audit.store.retention import Retention

if TYPE_CHECKING:  # it imports SQLAlchemy, which --help should not wait for
    from kvplane.controlplane.audit.query.selection import Selection

_LONGEST = timedelta(days=36500)
_OUTCOMES = "stop length aborted expired refused shed interrupted moved error lost unfinished"


def _duration(text: str) -> timedelta:
    seconds = 0 if text == "0" else seconds_with_units(text)
    return timedelta(seconds=min(seconds, _LONGEST.total_seconds()))


def _age_kept(text: str) -> timedelta | None:
    if text == "forever":
        return None
    if not (age := _duration(text)):
        raise UserError("0 would keep nothing. Give a duration such as 7d, or forever.")
    return age


def _moment(text: str) -> datetime:
    with suppress(ValueError):
        return datetime.now(UTC) - _duration(text)
    moment = datetime.fromisoformat(text.removesuffix(" UTC"))
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


_DURATION = Kind("DURATION", _duration, "a duration such as 500ms, 90s, 15m, 1h30m or 7d")
_BUCKET = Kind(
    "DURATION",
    _duration,
    "a duration of 1ms or more, such as 10s, 15m or 1h",
    lambda it: it >= timedelta(milliseconds=1),
)
_AGE_KEPT = Kind("AGE", _age_kept, _DURATION.expected)
_TIME = Kind("TIME", _moment, "a time ago, such as 15m, or a UTC time, such as 2026-03-01T14:30")


def retention() -> Retention:
    return group(
        Retention,
        "audit",
        segments=flag(
            _AGE_KEPT,
            "how long to keep snapshots and plans, or `forever`",
            default="7d",
            name="--audit-retention",
        ),
        requests=flag(
            _AGE_KEPT,
            "how long to keep what `explain` and `requests` read, or `forever`",
            default="30d",
            name="--audit-request-retention",
        ),
    )


@settings
class DatabaseSettings:
    db: str = flag(
        text("URL"), "the audit database, as an SQLAlchemy URL", default="sqlite:///kvplane.db"
    )


@settings
class _Since(DatabaseSettings):
    node: str | None = flag(utf8("NAME"), "only this node, or all nodes of this host")
    epoch: str | None = flag(utf8("EPOCH"), "only this run of a node")
    since: datetime | None = flag(_TIME, "a time ago, such as 15m, or a UTC time")


@settings
class SelectionSettings(_Since):
    until: datetime | None = flag(_TIME, "in the same forms")

    def to_selection(self) -> "Selection":
        from kvplane.controlplane.audit.query.selection import Selection

        return Selection(node=self.node, epoch=self.epoch, since=self.since, until=self.until)


@settings
class ExplainSettings(DatabaseSettings):
    id: str = argument(text("ID"), "a response's id or its start, a caller's own, or a trace id")
    json: bool = switch("print one JSON object for each request")


@settings
class RequestsSettings(SelectionSettings):
    tenant: str | None = flag(utf8("TENANT"), "only this tenant")
    service_class: str | None = flag(utf8("NAME"), "only this class", name="--class")
    outcome: str | None = flag(one_of(*_OUTCOMES.split()), "only this outcome")
    slower_than: timedelta | None = flag(_DURATION, "only those that took longer")
    sort: str = flag(
        one_of("arrival", "latency", "ttft"), "newest or slowest first", default="arrival"
    )
    group_by: str | None = flag(
        one_of("tenant", "node", "class", "outcome", "model"),
        "print totals, with the group that caused the most delay first",
    )
    bucket: timedelta | None = flag(_BUCKET, "print totals for each stretch of this length")
    limit: int = flag(whole_number(0), "0 for all", default=50)
    json: bool = switch("print one JSON object for each row")


@settings
class VerifySettings(_Since):
    heads: Path | None = flag(FILE, "also require the chain heads in this earlier export")
    json: bool = switch("print one JSON object")


@settings
class ExportSettings(SelectionSettings):
    heads: bool = switch("only each epoch's chain head")


@settings
class PruneSettings(DatabaseSettings):
    older_than: timedelta = flag(_DURATION, "segments, such as 7d", required=True)
    requests_older_than: timedelta | None = flag(
        _DURATION, "requests and their events too (default: keep them)"
    )
