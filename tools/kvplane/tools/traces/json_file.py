"""The objects of a JSON file: one to a line, spread over lines, or in one list."""

import re
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import msgspec

from kvplane.common.errors import UserError
from kvplane.common.reading import parse_json_at
from kvplane.tools.traces.layout import Batch, Layout, find_layout
from kvplane.tools.traces.source import Source

Objects = list[tuple[int, dict[str, Any]]]  # each with its first line

_BETWEEN = re.compile(r"(?:[\s,\[\]]+|(?:#|//).*)*+")
_LONGEST_OBJECT = 1 << 24
_LINE = msgspec.json.Decoder(dict[str, Any])


def is_json(first_block: str) -> bool:
    return bool(re.search(r'^\s*\[?\s*\{\s*("|$)', first_block[:10_000], re.MULTILINE))


def json_objects(source: Source, blocks: Iterator[str]) -> Iterator[Objects]:
    """The objects of each block, if it has any."""
    line = 1
    for block in blocks:
        if objects := _one_to_a_line(block, line):
            line += len(objects)
            yield objects
        else:
            line = yield from _in_any_form(source, block, line, blocks)


def _one_to_a_line(block: str, first_line: int) -> Objects | None:
    """The published form, which is several times quicker to read."""
    try:
        entries = [*map(_LINE.decode, block.removesuffix("\n").split("\n"))]
    except (msgspec.MsgspecError, RecursionError):
        return None
    if block.count('":') != sum(map(len, entries)) or not block.endswith("\n"):
        return None  # msgspec would keep quiet about a repeated key
    return list(enumerate(entries, first_line))


def _in_any_form(
    source: Source, text: str, line: int, blocks: Iterator[str]
) -> Generator[Objects, None, int]:
    """Read on until an object and a block end together. Return the line that comes next."""
    objects: Objects = []
    position = 0
    while (gap := _BETWEEN.match(text, position)) and gap.end() < len(text):
        start = gap.end()
        line += gap[0].count("\n")
        try:
            entry, position = parse_json_at(text, start, source.path, line)
        except UserError:
            # Either the object goes on in the next block, or it is wrong.
            more = next(blocks, "") if len(text) - start < _LONGEST_OBJECT else ""
            if not more:
                _raise_in_place(source, text, start, line)
            text = text[start:] + more
            position = 0
            if objects:
                yield objects
                objects = []
            continue
        if not isinstance(entry, dict):
            raise source.error(line, "a request should be a JSON object, in braces.")
        objects.append((line, entry))
        line += text.count("\n", start, position)
    if objects:
        yield objects
    return line + text.count("\n", position)


def _raise_in_place(source: Source, text: str, start: int, line: int) -> None:
    """The parser counts lines and columns itself, so it must see as many as the file has."""
    column = start - text.rfind("\n", 0, start) - 1
    before = "\n" * (line - 1) + " " * column
    parse_json_at(before + text[start:], len(before), source.path, line)


def json_batches(source: Source, groups: Iterable[Objects]) -> Iterator[Batch]:
    layouts: dict[tuple[str, ...], Layout] = {}

    def layout_of(line: int, entry: dict[str, Any]) -> Layout:
        if (keys := tuple(entry)) not in layouts:
            layouts[keys] = find_layout(keys, source, line, is_json=True)
            first = next(iter(layouts.values()))
            if _unit(layouts[keys], first) != _unit(first, first):
                raise source.error(line, "the unit of time changes. Keep to one.")
        return layouts[keys]

    for objects in groups:
        named = [(entry, layout_of(line, entry).names) for line, entry in objects]
        yield Batch(
            layout=layout_of(*objects[0]),
            lines=[line for line, _ in objects],
            times=[entry[names["time"]] for entry, names in named],
            prompts=[entry[names["prompt"]] for entry, names in named],
            outputs=[entry[names["output"]] for entry, names in named],
            hash_ids=[entry[n["hash_ids"]] if "hash_ids" in n else None for entry, n in named],
        )


def _unit(layout: Layout, first: Layout) -> str | None:
    return layout.named_unit or first.publisher.time_unit
