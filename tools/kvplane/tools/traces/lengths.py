"""A trace's columns of token counts."""

import json
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from kvplane.tools.traces.source import Source

MOST_TOKENS = 100_000_000  # a prompt is held in memory

_PLAIN_COLUMN = re.compile(r"(?:\d{1,8}\n)*+", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.' \u2019\u00a0\u202f])\d{3}(\1\d{3})*")
_DECIMAL = re.compile(r"\+?\d{1,20}([.,]\d+)?([eE]\+?\d\d?)?", re.ASCII)


def read_lengths(
    source: Source, name: str, lines: Sequence[int], cells: Sequence[Any]
) -> list[int]:
    column = "\n".join(map(str, cells)) + "\n"
    if _PLAIN_COLUMN.fullmatch(column) and column.count("\n") == len(cells):
        return [*map(int, cells)]
    return [_length(source, name, line, cell) for line, cell in zip(lines, cells, strict=True)]


def _length(source: Source, name: str, line: int, cell: Any) -> int:
    text = str(cell).strip()
    if cell is None or not text:
        raise source.error(line, f"{name} is empty. Fill it in, or remove the row.")
    if isinstance(cell, str) and (grouped := _GROUPED.fullmatch(text)):
        if re.fullmatch(r"\d+\.000", text):
            meanings = f"{text[:-4]} or {text[:-4]}000"
            raise source.error(
                line, f"{name} is {text}, which may mean {meanings}. Write it with no point."
            )
        text = text.replace(grouped[1], "")  # tokens are whole, so this is no decimal mark
    if _DECIMAL.fullmatch(text):
        number = Decimal(text.replace(",", "."))
        if number <= MOST_TOKENS and number == int(number):
            return int(number)
    shown = json.dumps(cell, ensure_ascii=False)[:40]
    raise source.error(line, f"{name} is {shown}. Give a whole number from 0 to {MOST_TOKENS}.")
