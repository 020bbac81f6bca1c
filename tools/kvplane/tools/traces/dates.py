"""Times that are written as dates, in the spellings that people and spreadsheets give them."""

import re
import warnings
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
from dateutil import parser

from kvplane.tools.traces.source import Source
from kvplane.tools.traces.spelling import Cell, Spelling

_ISO = "Write it like 2024-05-31 18:17:03.979"
_PLAIN = r"(?:19|20)\d\d-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:\.\d{1,9})?"
_PLAIN_CELL = re.compile(rf"{_PLAIN}(Z|[+-]\d\d:\d\d|)", re.ASCII)
_FRACTION = re.compile(r"(?<=\d:\d\d:\d\d)[.,](\d+)", re.ASCII)
_YEAR_FIRST = re.compile(r"\d{4}")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SOME_DAY = datetime(2000, 1, 1)  # for times of day with no date


class Dates(Spelling):
    FLAG = "--date-order"
    READINGS = ("mdy", "dmy")
    DOUBT = "may have the day or the month first"

    def __init__(self, source: Source) -> None:
        super().__init__(source, source.hints.date_order)
        self._first_by_zoned: dict[bool, Cell] = {}

    def read_plain(self, lines: Sequence[int], texts: Sequence[str]) -> list[int] | None:
        if not (first := _PLAIN_CELL.fullmatch(texts[0])):
            return None
        zone = first[1]
        column = "\n".join(texts) + "\n"
        pattern = f"(?:{_PLAIN}{re.escape(zone)}\n){{{len(texts)}}}+"
        if not re.fullmatch(pattern, column, re.ASCII):
            return None
        try:
            local = np.array([text.removesuffix(zone) for text in texts], "datetime64[ns]")
        except ValueError:
            return None
        first_ns, _ = self.read(lines[0], texts[0])
        return ((local - local[0]).astype(np.int64) + first_ns).tolist()  # type: ignore[no-any-return]

    def read(self, line: int, cell: Any) -> tuple[int, int]:
        text = str(cell).strip()
        whole, nanoseconds = self._split(line, text)
        month_first = day_first = self._moment(line, text, whole, day_first=False)
        self._check_zone(line, text, month_first)
        if not _YEAR_FIRST.match(text):
            day_first = self._moment(line, text, whole, day_first=True)
            if day_first.day > 12:  # 31/05/2024 can be read in one way only
                reading = "dmy" if text.startswith(str(day_first.day)) else "mdy"
                self.proofs.setdefault(reading, (line, text))
        return _ns(month_first) + nanoseconds, _ns(day_first) + nanoseconds

    def _split(self, line: int, text: str) -> tuple[str, int]:
        """The whole seconds, and the nanoseconds, of which `datetime` would keep too few."""
        if ":" not in text:
            raise self.source.error(line, f"{text!r} is not a date with a time of day. {_ISO}.")
        if fraction := _FRACTION.search(text):
            whole = text[: fraction.start()] + text[fraction.end() :]
            return whole, int(fraction[1][:9].ljust(9, "0"))
        if re.fullmatch(r"\d+:\d\d([.,]\d+)?", text):
            raise self.source.error(
                line,
                f"{text!r} is only a part of a time, as a spreadsheet shows it. "
                "Format the column as yyyy-mm-dd hh:mm:ss.000 and save it again.",
            )
        return text, 0

    def _moment(self, line: int, text: str, whole: str, day_first: bool) -> datetime:
        try:
            return datetime.fromisoformat(whole)
        except ValueError:
            pass
        try:
            with warnings.catch_warnings(action="error"):  # an unknown zone is only a warning
                return parser.parse(whole, default=_SOME_DAY, dayfirst=day_first)
        except (ValueError, OverflowError, Warning):
            raise self.source.error(line, f"{text!r} is not a date and time. {_ISO}.") from None

    def _check_zone(self, line: int, text: str, moment: datetime) -> None:
        zoned = moment.tzinfo is not None
        self._first_by_zoned.setdefault(zoned, (line, text))
        if other := self._first_by_zoned.get(not zoned):
            raise self.source.error(
                line,
                f"of {text!r} and {other[1]!r} on line {other[0]}, only one has a time zone. "
                "Give one to all times or to none.",
            )


def _ns(moment: datetime) -> int:
    since_epoch = moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH
    return since_epoch // timedelta(microseconds=1) * 1000
