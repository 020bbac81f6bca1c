"""Reading the files that people write and save, with errors that name the place and the cure."""

import codecs
import difflib
import json
import json.scanner
import re
from bisect import bisect_left
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from kvplane.common.errors import UserError

Shape = TypeVar("Shape", bound=msgspec.Struct)

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    marked = (name for mark, name in _MARKS.items() if data.startswith(mark))
    try:
        text = data.decode(next(marked, "utf-8-sig"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    return re.sub(r"\r\n?", "\n", text)


class _RepeatedKeyError(Exception):
    pass


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise _RepeatedKeyError(key)
        found[key] = value
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_refuse_repeats)


class _Object(dict[str, Any]):
    """A JSON object that knows the line on which it opens, and the line of each value."""

    line: int
    lines: dict[str, int]


def parse_json(text: str, path: Path) -> Any:
    """A whole file. `convert` can name the lines of the objects in it."""
    if not text.strip():
        raise UserError(f"{path} is empty. Check that it was saved.")
    breaks = [found.start() for found in re.finditer("\n", text)]

    def parse_object(at: tuple[str, int], strict: bool, scan: Any, *hooks: Any) -> Any:
        lines = []

        def scan_value(text: str, start: int) -> Any:
            lines.append(bisect_left(breaks, start) + 1)
            return scan(text, start)

        plain, end = standard_parse_object(at, strict, scan_value, *hooks)
        located = _Object(plain)
        located.line = bisect_left(breaks, at[1]) + 1
        located.lines = dict(zip(plain, lines, strict=True))
        return located, end

    # Only the library's scanner in Python lets a caller see positions.
    decoder: Any = json.JSONDecoder(object_pairs_hook=_refuse_repeats)
    standard_parse_object, decoder.parse_object = decoder.parse_object, parse_object
    decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    value, end = parse_json_at(text, len(text) - len(text.lstrip()), path, decoder)
    if rest := text[end:].lstrip():
        line = _line_at(text, len(text) - len(rest))
        raise UserError(f"{path}, line {line}: this is not valid JSON (more follows its end).")
    return value


def parse_json_at(
    text: str, start: int, path: Path, decoder: json.JSONDecoder = _DECODER
) -> tuple[Any, int]:
    """The value that begins at `start`, and where it ends."""
    try:
        return decoder.raw_decode(text, start)
    except json.JSONDecodeError as error:
        place = f"{path}, line {error.lineno}, column {error.colno}"
        raise UserError(f"{place}: this is not valid JSON ({_cause(error)}).") from None
    except _RepeatedKeyError as key:
        raise UserError(
            f"{path}, from line {_line_at(text, start)}: the key {key.args[0]!r} stands twice in "
            "one object. Keep one."
        ) from None
    except (RecursionError, ValueError):
        raise UserError(
            f"{path}: the JSON is nested too deeply, or a number is too long."
        ) from None


def _cause(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if before.endswith(",") and after.startswith(("]", "}")):
        return "remove the comma after the last item"
    if after.startswith(("//", "/*", "#")):
        return "it has no comments: remove this one"
    if after.startswith("```"):
        return "remove the Markdown fence"
    if after.startswith(("'", "\u201c", "\u201d")):
        return 'use straight double quotes, "'
    return error.msg


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def plain_name(name: str) -> str:
    """`Max-Num-Seqs`, `maxNumSeqs` and `max num seqs` are all the same name."""
    return re.sub(r"[\W_]", "", name).lower()


def unknown(kind: str, name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name.lower(), known, n=1)
    cure = f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(known)}."
    return f"there is no {kind} {name!r}. {cure}"


def place_of(value: Any, place: str, key: str = "") -> str:
    """Add to a place the line of an object from `parse_json`, or of one of its keys."""
    if not isinstance(value, _Object):
        return place
    return f"{place}, line {value.lines.get(key, value.line)}"


def convert(value: Any, shape: type[Shape], place: str, kind: str = "key") -> Shape:
    """Check a JSON object against a shape. A null is the same as leaving the key out."""
    if not isinstance(value, dict):
        raise UserError(f"{place}: this should be a JSON object, in braces.")
    names = {plain_name(name): name for name in shape.__struct_fields__}
    keys: dict[str, str] = {}  # as the file spells each name
    for key in value:
        if (name := names.get(plain_name(key))) is None:
            problem = unknown(kind, key, shape.__struct_fields__)
            raise UserError(f"{place_of(value, place, key)}: {problem}")
        if keys.setdefault(name, key) != key:
            raise UserError(f"{place_of(value, place, key)}: {name} is given twice. Keep one.")
    given = {
        name: item.strip() if isinstance(item, str) else item
        for name, key in keys.items()
        if (item := value[key]) is not None
    }
    try:
        return msgspec.convert(given, shape, strict=False)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `$.")
        name = where.rstrip("`")
        what = f"{name} is {json.dumps(given[name])[:80]}. " if name in given else ""
        raise UserError(f"{place_of(value, place, keys.get(name, ''))}: {what}{problem}.") from None
