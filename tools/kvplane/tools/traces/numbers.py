"""Times that are written as plain numbers: their unit, and their decimal mark."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from kvplane.tools.traces.layout import MOONCAKE, Batch
from kvplane.tools.traces.source import Source
from kvplane.tools.traces.spelling import Spelling
from kvplane.tools.traces.trace import NS_PER_S

UNITS_NS = {"s": NS_PER_S, "ms": 10**6}
UNIX_NS = range(10**18, 4 * 10**18)  # the years 2001 to 2096, which only one unit can give

_GROUP_MARK = re.compile(r"[,' \u2019\u00a0\u202f]")
_WHOLE = rf"(?:\d{{1,20}}|[1-9]\d{{0,2}}(?:{_GROUP_MARK.pattern}\d{{3}}){{1,6}})"
_WITH_POINT = re.compile(rf"[+-]?(?:{_WHOLE}(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d\d?)?", re.ASCII)
_SWAP_MARKS = str.maketrans(",.", ".,")
_WHOLE_COLUMN = re.compile(r"(?:\d{1,20}\n)*+", re.ASCII)
_POINT_COLUMN = re.compile(r"(?:\d{1,20}(?:\.\d+)?\n)*+", re.ASCII)


def values(cell: Any) -> tuple[Decimal | None, Decimal | None]:
    """With a decimal point, and with a decimal comma. JSON's own numbers have no comma."""
    text = str(cell).strip()
    with_comma = _value(text.translate(_SWAP_MARKS)) if isinstance(cell, str) else None
    return _value(text), with_comma


def _value(text: str) -> Decimal | None:
    return Decimal(_GROUP_MARK.sub("", text)) if _WITH_POINT.fullmatch(text) else None


class Numbers(Spelling):
    FLAG = "--decimal-mark"
    READINGS = ("point", "comma")
    DOUBT = "may have a decimal mark or a thousands separator"

    def __init__(self, source: Source, first: Batch) -> None:
        super().__init__(source, source.hints.decimal_mark)
        self._delimiter = first.layout.delimiter
        self._has_commas = False
        self._has_whole = False
        self.is_unix = False
        self.is_assumed = False  # JSON that might not be Mooncake's counts milliseconds like it
        self._unit_ns = self._find_unit_ns(first)

    def _find_unit_ns(self, first: Batch) -> int:
        layout = first.layout
        given = self.source.hints.time_unit
        if given and layout.named_unit not in (None, given):
            raise self.source.error(
                first.lines[0],
                f"the name {layout.names['time']} contradicts --time-unit {given}. "
                "Leave out the flag, or change the name to timestamp.",
            )
        if unit := given or layout.named_unit:
            return UNITS_NS[unit]
        numbers = [point or comma or 0 for point, comma in map(values, first.times)]
        unix_unit_ns = _unix_unit_ns(min(numbers), max(numbers))
        # As Mooncake's milliseconds, Unix seconds would be a clock that has run for 12 to 46 days.
        if unix_unit_ns and not (unix_unit_ns == NS_PER_S and layout.publisher is MOONCAKE):
            self.is_unix = True
            return unix_unit_ns
        if layout.publisher.time_unit and not unix_unit_ns:
            self.is_assumed = layout.publisher is MOONCAKE
            return UNITS_NS[layout.publisher.time_unit]
        raise self.source.error(first.lines[0], no_unit(first.times[0]))

    def read_plain(self, lines: Sequence[int], texts: Sequence[str]) -> list[int] | None:
        column = "\n".join(texts) + "\n"
        if column.count("\n") != len(texts):
            return None
        if _WHOLE_COLUMN.fullmatch(column):
            times = [int(text) * self._unit_ns for text in texts]
            self._has_whole |= any(times)
            return times
        if "point" in self.proofs and _POINT_COLUMN.fullmatch(column):
            return [round(Decimal(text) * self._unit_ns) for text in texts]
        return None

    def read(self, line: int, cell: Any) -> tuple[int, int]:
        text = str(cell).strip()
        point, comma = values(cell)
        self._has_commas |= "," in text
        self._has_whole |= bool(point) and text.isdigit()
        if point is None:
            if comma is None:
                problem = f"the time {text!r} is not a plain number."
                raise self.source.error(line, f"{problem} Write all times one way, like 61.114.")
            self.proofs.setdefault("comma", (line, text))
            point = comma
        elif comma is None:
            if not text.isdigit():
                self.proofs.setdefault("point", (line, text))
            comma = point
        return round(point * self._unit_ns), round(comma * self._unit_ns)

    def presumed(self) -> str | None:
        """1.250 has a decimal point, unless two things suggest that it means 1250."""
        signs = (self._unit_ns < NS_PER_S) + self._has_whole + (self._delimiter != ",")
        return None if self._has_commas or signs >= 2 else "point"


def no_unit(cell: Any) -> str:
    return f"the time {str(cell).strip()} has no unit. Give --time-unit s or --time-unit ms."


def _unix_unit_ns(least: Decimal | int, most: Decimal | int) -> int | None:
    for unit_ns in (NS_PER_S, 10**6, 10**3, 1):
        if int(least * unit_ns) in UNIX_NS and int(most * unit_ns) in UNIX_NS:
            return unit_ns
    return None
