"""The trace formats: Azure's CSV and Mooncake's JSON lines. docs/simulator.md describes them."""

import csv
import difflib
import io
import json
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from kvplane.common import reading
from kvplane.common.errors import UserError
from kvplane.tools.traces.timestamps import read_times
from kvplane.tools.traces.trace import NS_PER_S, PIECE_TOKENS, Row, Trace

MOST_TOKENS = 100_000_000  # a prompt is held in memory

_NS_PER_MS = 10**6
_TIME_UNITS_NS = {"timestamps": NS_PER_S, "timestampms": _NS_PER_MS}
_SPELLINGS = {
    "time": ("TIMESTAMP", "timestamp_s", "timestamp_ms"),
    "prompt": ("ContextTokens", "input_length", "prompt_tokens", "input_tokens"),
    "output": ("GeneratedTokens", "output_length", "output_tokens", "completion_tokens"),
    "pieces": ("hash_ids",),
}
_REQUIRED = ("time", "prompt", "output")
_ROLES = {reading.plain_name(name): role for role, names in _SPELLINGS.items() for name in names}
_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.' \u2019\u00a0\u202f])\d{3}(\1\d{3})*")
_DECIMAL = re.compile(r"\+?\d{1,20}([.,]\d+)?([eE]\+?\d\d?)?", re.ASCII)


class _Record(NamedTuple):
    line: int
    time: str
    prompt_tokens: int
    output_tokens: int
    hash_ids: Sequence[int | str]


def read_trace(path: Path) -> Trace:
    """The requests in order of arrival. Those of one instant keep the order of the file."""
    text = re.sub(r"(?m)^```.*", "", reading.read_text(path))  # as pasted from Markdown
    if not text.strip():
        raise UserError(f"{path} is empty. Check that it was saved.")
    is_json = re.search(r'^\s*\[?\s*\{\s*("|$)', text[:10_000], re.MULTILINE)
    records, unit_ns = _read_json(text, path) if is_json else _read_csv(text, path)
    if not records:
        raise UserError(f"{path} holds no requests. Give it a row for each.")
    times = read_times([(record.line, record.time) for record in records], path, unit_ns)
    order = list(range(len(records)))
    if times[0] > times[-1] and all(a >= b for a, b in pairwise(times)):
        order.reverse()  # the file has the newest first, so its ties are reversed too
    order.sort(key=times.__getitem__)

    names: dict[object, int] = {}
    rows = []
    for number, index in enumerate(order):
        record = records[index]
        pieces: list[object] = [*record.hash_ids]
        if len(pieces) * PIECE_TOKENS < record.prompt_tokens or not pieces:
            pieces.append(("unshared", number))
        named = tuple([names.setdefault(piece, len(names)) for piece in pieces])
        rows.append(
            Row(
                number=number,
                arrival_ns=times[index],
                prompt_tokens=record.prompt_tokens,
                output_tokens=record.output_tokens,
                pieces=named,
            )
        )
    return rows


def _read_csv(text: str, path: Path) -> tuple[list[_Record], int | None]:
    delimiter, header_line, header = _find_header(text, path)
    columns = _roles(header, f"{path}, line {header_line}", "column")
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    records = []
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            line = rows.line_num
            if line <= header_line or not any(cells) or cells == header or cells[0][:1] == "#":
                continue
            if len(cells) <= max(columns.values()) or any(cells[len(header) :]):
                raise UserError(
                    f"{path}, line {line}: the header has {len(header)} cells, but this row has "
                    f"{len(cells)}: {delimiter.join(cells)[:80]!r}. Mend or remove the row."
                )
            records.append(_record(header, cells, columns, path, line))
    except csv.Error as error:
        raise UserError(f"{path}, line {rows.line_num}: {error}. Check the quotes.") from None
    return records, _unit_ns(header, columns)


def _find_header(text: str, path: Path) -> tuple[str, int, list[str]]:
    """The line that names the most known columns. What stands above it is a title."""
    found = None
    most = 0
    for number, line in enumerate(text.split("\n", _HEADER_WITHIN_LINES)[:_HEADER_WITHIN_LINES], 1):
        for delimiter in _DELIMITERS:
            row = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            known = len({_ROLES.get(reading.plain_name(cell)) for cell in row} - {None})
            if known > most:
                found = delimiter, number, [cell.strip() for cell in row]
                most = known
    if found is None:
        raise UserError(
            f"{path}, line 1: this is no trace. A trace is CSV under the header "
            "TIMESTAMP,ContextTokens,GeneratedTokens, or JSON lines with the keys timestamp, "
            "input_length and output_length."
        )
    return found


def _read_json(text: str, path: Path) -> tuple[list[_Record], int | None]:
    records = []
    units = set()
    layouts: dict[tuple[str, ...], dict[str, int]] = {}
    for line, entry in _json_objects(text, path):
        keys = tuple(entry)
        if keys not in layouts:
            layouts[keys] = _roles(keys, f"{path}, line {line}", "key")
            units.add(_unit_ns(keys, layouts[keys]) or _NS_PER_MS)
            if len(units) > 1:
                raise UserError(f"{path}, line {line}: the unit of time changes. Keep to one.")
        records.append(_record(keys, [*entry.values()], layouts[keys], path, line))
    return records, units.pop() if units else None


def _json_objects(text: str, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Objects one to a line, spread over lines, or in one list, each with its first line."""
    between = re.compile(r"(?:[\s,\[\]\ufeff]+|(?:#|//).*)*+")
    position = 0
    line = 1
    while (gap := between.match(text, position)) and gap.end() < len(text):
        line += gap[0].count("\n")
        entry, position = reading.parse_json_at(text, gap.end(), path, line)
        if not isinstance(entry, dict):
            raise UserError(f"{path}, line {line}: a request should be a JSON object, in braces.")
        yield line, entry
        line += text.count("\n", gap.end(), position)


def _roles(names: Sequence[str], place: str, kind: str) -> dict[str, int]:
    """Where each field stands. Other fields are left alone, unless one looks like a slip."""
    columns: dict[str, int] = {}
    others = {}
    for index, name in enumerate(names):
        if (role := _ROLES.get(reading.plain_name(name))) is None:
            others[reading.plain_name(name)] = name
        elif columns.setdefault(role, index) != index:
            raise UserError(f"{place}: {names[columns[role]]} and {name} mean the same. Keep one.")
    for role, spellings in _SPELLINGS.items():
        if role in columns:
            continue
        for spelling in spellings:
            if slips := difflib.get_close_matches(reading.plain_name(spelling), others, 1, 0.8):
                slip = others[slips[0]]
                raise UserError(f"{place}: there is no {kind} {slip!r}. Did you mean {spelling!r}?")
        if role in _REQUIRED:
            raise UserError(
                f"{place}: the {kind} {spellings[0]} is missing. Add it, or "
                f"{' or '.join(spellings[1:])}."
            )
    return columns


def _unit_ns(names: Sequence[str], columns: dict[str, int]) -> int | None:
    return _TIME_UNITS_NS.get(reading.plain_name(names[columns["time"]]))


def _record(
    names: Sequence[str], values: Sequence[Any], columns: dict[str, int], path: Path, line: int
) -> _Record:
    place = f"{path}, line {line}"
    for role in _REQUIRED:
        if values[columns[role]] in (None, ""):
            name = names[columns[role]]
            raise UserError(f"{place}: {name} is empty. Fill it in, or remove the row.")
    prompt, output = (_tokens(values[columns[r]], names[columns[r]], place) for r in _REQUIRED[1:])
    hash_ids = _hash_ids(values[columns["pieces"]], prompt, place) if "pieces" in columns else ()
    return _Record(
        line=line,
        time=str(values[columns["time"]]).strip(),
        prompt_tokens=prompt,
        output_tokens=output,
        hash_ids=hash_ids,
    )


def _tokens(value: Any, name: str, place: str) -> int:
    text = str(value).strip()
    if isinstance(value, str) and (grouped := _GROUPED.fullmatch(text)):
        if re.fullmatch(r"\d+\.000", text):
            raise UserError(
                f"{place}: {name} is {text}, which may mean {text[:-4]} or {text[:-4]}000. "
                "Write it with no point."
            )
        text = text.replace(grouped[1], "")  # tokens are whole, so this is no decimal mark
    if _DECIMAL.fullmatch(text):
        number = Decimal(text.replace(",", "."))
        if number <= MOST_TOKENS and number == int(number):
            return int(number)
    raise UserError(
        f"{place}: {name} is {json.dumps(value, ensure_ascii=False)[:40]}. "
        f"Give a whole number from 0 to {MOST_TOKENS}."
    )


def _hash_ids(value: Any, prompt_tokens: int, place: str) -> list[int | str]:
    if isinstance(value, str):
        value = re.findall(r"[^\s,;\[\]\"']+", value)
    ids = [] if value is None else value
    if not isinstance(ids, list) or not {*map(type, ids)} <= {int, float, str}:
        raise UserError(f"{place}: hash_ids should be a list of ids, like [0, 1, 2].")
    most = -(-prompt_tokens // PIECE_TOKENS)
    if len(ids) > most:
        raise UserError(
            f"{place}: there are {len(ids)} hash_ids, but a prompt of {prompt_tokens} tokens has "
            f"room for {most}. Give one id for every {PIECE_TOKENS} tokens."
        )
    return [int(i) if type(i) is str and re.fullmatch(r"-?\d{1,40}", i) else i for i in ids]
