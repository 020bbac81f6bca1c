"""Reading the files that people write and save, with errors that name the place and the cure."""

import codecs
import difflib
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from kvplane.contract.errors import UserError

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


def parse_json(text: str, path: Path) -> Any:
    value, end = parse_json_at(text, len(text) - len(text.lstrip()), path)
    if rest := text[end:].lstrip():
        line = _line_at(text, len(text) - len(rest))
        raise UserError(f"{path}, line {line}: this is not valid JSON (more follows its end).")
    return value


def parse_json_at(text: str, start: int, path: Path) -> tuple[Any, int]:
    """The value that begins at `start`, and where it ends."""
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        place = f"{path}, line {error.lineno}, column {error.colno}"
        raise UserError(f"{place}: this is not valid JSON ({error.msg}).") from None
    except _RepeatedKeyError as key:
        raise UserError(
            f"{path}, from line {_line_at(text, start)}: the key {key.args[0]!r} stands twice in "
            "one object. Keep one."
        ) from None
    except (RecursionError, ValueError):
        raise UserError(
            f"{path}: the JSON is nested too deeply, or a number is too long."
        ) from None


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def plain_name(name: str) -> str:
    """`Max-Num-Seqs`, `maxNumSeqs` and `max num seqs` are all the same name."""
    return re.sub(r"[\W_]", "", name).lower()


def unknown(kind: str, name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name.lower(), known, n=1)
    cure = f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(known)}."
    return f"there is no {kind} {name!r}. {cure}"


def convert(value: Any, shape: type[Shape], place: str, kind: str = "key") -> Shape:
    """Check a JSON object against a shape. A null is the same as leaving the key out."""
    if not isinstance(value, dict):
        raise UserError(f"{place}: this should be a JSON object, in braces.")
    names = {plain_name(name): name for name in shape.__struct_fields__}
    given: dict[str, Any] = {}
    for key, item in value.items():
        if (name := names.get(plain_name(key))) is None:
            raise UserError(f"{place}: {unknown(kind, key, shape.__struct_fields__)}")
        if name in given:
            raise UserError(f"{place}: {name} is given twice. Keep one.")
        given[name] = item.strip() if isinstance(item, str) else item
    try:
        return msgspec.convert(
            {name: item for name, item in given.items() if item is not None}, shape, strict=False
        )
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `$.")
        name = where.rstrip("`")
        what = f"{name} is {json.dumps(given[name])[:80]}. " if name in given else ""
        raise UserError(f"{place}: {what}{problem}.") from None
