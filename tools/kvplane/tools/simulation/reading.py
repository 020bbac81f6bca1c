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


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    def refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise UserError(f"{path}: the key {key!r} stands twice in one object. Keep one.")
            found[key] = value
        return found

    try:
        return json.loads(text, object_pairs_hook=refuse_repeats)
    except json.JSONDecodeError as error:
        place = f"{path}, line {error.lineno + first_line - 1}, column {error.colno}"
        raise UserError(f"{place}: this is not valid JSON ({error.msg}).") from None
    except (RecursionError, ValueError):
        raise UserError(
            f"{path}: the JSON is nested too deeply, or a number is too long."
        ) from None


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
