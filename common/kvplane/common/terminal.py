"""Printing what callers have named. Their text must not move the cursor or forge a line."""

import json
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime


def printable(text: str) -> str:
    """Spell out control and direction characters, as Python would."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line))


def print_json(value: object) -> None:
    """One line of ASCII."""
    print(json.dumps(value, default=_as_text))


def aligned(rows: Sequence[Sequence[str]], left: Collection[int] = (0,)) -> list[str]:
    """A table. The columns that are not `left` hold numbers."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    forms = [f"{'<' if index in left else '>'}{width}" for index, width in enumerate(widths)]
    return ["  ".join(map(format, row, forms)).rstrip() for row in rows]


def _as_text(value: datetime | bytes) -> str:
    return value.hex() if isinstance(value, bytes) else value.isoformat()
