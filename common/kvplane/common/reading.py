"""Reading the files that people write and save, with errors that name the place and the cure."""

import difflib
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import webencodings

from kvplane.common.errors import UserError

Shape = TypeVar("Shape", bound=msgspec.Struct)


def read_bytes(path: Path | str, flag: str = "") -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        named = f"{flag} {path}".lstrip()
        raise UserError(f"Cannot read {named}: {error.strerror}. Check the path.") from None


def read_text(path: Path | str, flag: str = "") -> str:
    """UTF-8, or UTF-16 with a byte-order mark, with any line ends."""
    try:
        text, _ = webencodings.decode(read_bytes(path, flag), "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    return io.StringIO(text, newline=None).read()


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


def read_json(path: Path, *, secret: bool = False) -> Any:
    """No error quotes a `secret` file."""
    text = read_text(path)
    if not text.strip():
        raise UserError(f"{path} is empty. Check that it was saved.")
    with _json_errors(path, str(path), secret):
        return _DECODER.decode(text)


def parse_json_at(text: str, start: int, path: Path, line: int) -> tuple[Any, int]:
    """The value that begins at `start`, which is on `line`, and where it ends."""
    with _json_errors(path, f"{path}, from line {line}", secret=False):
        return _DECODER.raw_decode(text, start)


@contextmanager
def _json_errors(path: Path, place: str, secret: bool) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        place = f"{path}, line {error.lineno}, column {error.colno}"
        raise UserError(f"{place}: this is not valid JSON ({_cause(error)}).") from None
    except _RepeatedKeyError as error:
        name = "a name" if secret else f"the key {error.args[0]!r}"
        raise UserError(f"{place}: {name} stands twice in one object. Keep one.") from None
    except (RecursionError, ValueError):
        raise UserError(
            f"{place}: the JSON is nested too deeply, or a number is too long."
        ) from None


def _cause(error: json.JSONDecodeError) -> str:
    before = error.doc[: error.pos].rstrip()
    after = error.doc[error.pos :]
    # Python points at the bracket, and from 3.13 on at the comma.
    if re.match(r",\s*[]}]", after) or (before.endswith(",") and after.startswith(("]", "}"))):
        return "remove the comma after the last item"
    if after.startswith(("//", "/*", "#")):
        return "it has no comments: remove this one"
    if after.startswith("```"):
        return "remove the Markdown fence"
    if after.startswith(("'", "\u201c", "\u201d")):
        return 'use straight double quotes, "'
    return error.msg


def plain_name(name: str) -> str:
    """`Max-Num-Seqs`, `maxNumSeqs` and `max num seqs` are all the same name."""
    return re.sub(r"[\W_]", "", name).lower()


def unwrapped(value: Any, name: str) -> Any:
    """A file's list may stand alone, or as the only key of an object."""
    if isinstance(value, dict) and [*map(plain_name, value)] == [name]:
        [value] = value.values()
    return value


def convert(
    value: Any, shape: type[Shape], place: str, kind: str = "key", *, secret: bool = False
) -> Shape:
    """Check a JSON object against a shape. A null is the same as leaving the key out.

    With `secret`, an unknown key is not quoted. Nor is the value of a field of type Any, ever.
    """
    if not isinstance(value, dict):
        raise UserError(f"{place}: this should be a JSON object, in braces.")
    known = shape.__struct_fields__
    names = {plain_name(name): name for name in known}
    given: dict[str, Any] = {}
    for key, item in value.items():
        name = names.get(plain_name(key))
        if name is None:
            problem = f"a {kind} has an unknown name" if secret else f"there is no {kind} {key!r}"
            close = difflib.get_close_matches(key.lower(), known, n=1)
            cure = f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(known)}."
            raise UserError(f"{place}: {problem}. {cure}")
        if name in given:
            raise UserError(f"{place}: {name} is given twice. Keep one.")
        given[name] = item.strip() if isinstance(item, str) else item
    given = {name: item for name, item in given.items() if item is not None}
    try:
        return msgspec.convert(given, shape, strict=False)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `$.")
        name = where.rstrip("`")
        what = f"{name} is {json.dumps(given[name])[:80]}. " if name in given else ""
        raise UserError(f"{place}: {what}{problem}.") from None
