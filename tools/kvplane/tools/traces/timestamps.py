"""A trace's column of times, in the spellings that people and spreadsheets give it."""

import re
import warnings
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

from dateutil import parser

from kvplane.common.errors import UserError
from kvplane.tools.traces.trace import NS_PER_S

_ISO = "Write it like 2024-05-31 18:17:03.979"
_NUMBER = re.compile(r"[+-]?(\d{1,20}([.,]\d*)?|[.,]\d+)([eE][+-]?\d\d?)?", re.ASCII)
_FRACTION = re.compile(r"(?<=\d:\d\d:\d\d)[.,](\d+)", re.ASCII)
_YEAR_FIRST = re.compile(r"\d{4}")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SOME_DAY = datetime(2000, 1, 1)  # for times of day with no date
_LONGEST_SPAN_NS = 2**62

Cell = tuple[int, str]  # the line, and its text


def read_times(cells: Sequence[Cell], path: Path, unit_ns: int | None) -> list[int]:
    """Nanoseconds since the earliest. Plain numbers count in `unit_ns`, if the file gives one."""
    if any(_NUMBER.fullmatch(text) for _, text in cells[:2]):
        times = _numbers(cells, path, unit_ns)
    else:
        times = _dates(cells, path)
    times = _from_zero(times)
    if (latest := max(times)) > _LONGEST_SPAN_NS:
        line, text = cells[times.index(latest)]
        raise UserError(
            f"{path}, line {line}: {text!r} is over a century after the earliest time, "
            f"on line {cells[times.index(0)][0]}. Check both."
        )
    return times


def _from_zero(times: list[int]) -> list[int]:
    earliest = min(times)
    return [time - earliest for time in times]


def _numbers(cells: Sequence[Cell], path: Path, unit_ns: int | None) -> list[int]:
    for line, text in cells:
        if not _NUMBER.fullmatch(text):
            raise UserError(
                f"{path}, line {line}: the time {text!r} is not a plain number, as others are. "
                "Write all times one way."
            )
    numbers = [Decimal(text.replace(",", ".")) for _, text in cells]
    unit_ns = unit_ns or _unix_unit_ns(numbers)
    if unit_ns is None:
        line, text = cells[0]
        raise UserError(
            f"{path}, line {line}: the time {text} has no unit. Name the column timestamp_s or "
            "timestamp_ms, or give dates and times like 2024-05-31 18:17:03.979."
        )
    return [round(number * unit_ns) for number in numbers]


def _unix_unit_ns(numbers: list[Decimal]) -> int | None:
    """Only one unit puts a Unix time between the years 2001 and 2096."""
    for unit_ns in (NS_PER_S, 10**6, 10**3, 1):
        if min(numbers) * unit_ns >= 10**18 and max(numbers) * unit_ns < 4 * 10**18:
            return unit_ns
    return None


def _dates(cells: Sequence[Cell], path: Path) -> list[int]:
    moments = [_moment(cell, path, day_first=False) for cell in cells]
    zoned = [moment.tzinfo is not None for moment, _ in moments]
    if len(set(zoned)) > 1:
        line, text = cells[zoned.index(not zoned[0])]
        raise UserError(
            f"{path}, line {line}: of {text!r} and {cells[0][1]!r} on line {cells[0][0]}, only "
            "one has a time zone. Give one to all times or to none."
        )
    month_first = [_ns(*moment) for moment in moments]
    if all(_YEAR_FIRST.match(text) for _, text in cells):
        return month_first
    day_first = [_ns(*_moment(cell, path, day_first=True)) for cell in cells]
    if _from_zero(day_first) == _from_zero(month_first):
        return month_first  # only the gaps matter
    # A date such as 31/05/2024 can be read in one way only, which then holds for all.
    proofs = {
        _leads_with_day(text, moment)
        for (_, text), (moment, _) in zip(cells, moments, strict=True)
        if moment.day > 12 and not _YEAR_FIRST.match(text)
    }
    if len(proofs) == 1:
        return day_first if proofs.pop() else month_first
    line, text = next(c for c, a, b in zip(cells, day_first, month_first, strict=True) if a != b)
    raise UserError(f"{path}, line {line}: {text!r} may have the day or the month first. {_ISO}.")


def _leads_with_day(text: str, moment: datetime) -> bool:
    return text.startswith(str(moment.day))


def _moment(cell: Cell, path: Path, day_first: bool) -> tuple[datetime, int]:
    """The whole seconds, and the nanoseconds, of which `datetime` would keep too few."""
    line, text = cell
    if ":" not in text:
        raise UserError(f"{path}, line {line}: {text!r} is not a date with a time of day. {_ISO}.")
    whole = text
    nanoseconds = 0
    if fraction := _FRACTION.search(text):
        whole = text[: fraction.start()] + text[fraction.end() :]
        nanoseconds = int(fraction[1][:9].ljust(9, "0"))
    elif re.fullmatch(r"\d+:\d\d([.,]\d+)?", text):
        raise UserError(
            f"{path}, line {line}: {text!r} is only a part of a time, as a spreadsheet shows "
            "it. Format the column as yyyy-mm-dd hh:mm:ss.000 and save it again."
        )
    try:
        return datetime.fromisoformat(whole), nanoseconds
    except ValueError:
        pass
    try:
        with warnings.catch_warnings(action="error"):  # an unknown zone is only a warning
            day_first = day_first and not _YEAR_FIRST.match(text)
            return parser.parse(whole, default=_SOME_DAY, dayfirst=day_first), nanoseconds
    except (ValueError, OverflowError, Warning):
        raise UserError(f"{path}, line {line}: {text!r} is not a date and time. {_ISO}.") from None


def _ns(moment: datetime, nanoseconds: int) -> int:
    since_epoch = moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH
    return since_epoch // timedelta(microseconds=1) * 1000 + nanoseconds
