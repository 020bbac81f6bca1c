"""Which column or key holds what, and whose conventions a file follows."""

import difflib
from collections.abc import Sequence
from typing import Any, NamedTuple

from kvplane.common.reading import plain_name
from kvplane.tools.traces.source import Source
from kvplane.tools.traces.trace import PIECE_TOKENS

_SPELLINGS = {
    "time": ("TIMESTAMP", "timestamp_s", "timestamp_ms"),
    "prompt": ("ContextTokens", "input_length", "prompt_tokens", "input_tokens", "Request tokens"),
    "output": (
        "GeneratedTokens",
        "output_length",
        "output_tokens",
        "completion_tokens",
        "Response tokens",
    ),
    "hash_ids": ("hash_ids",),
}
ROLES = {plain_name(name): role for role, names in _SPELLINGS.items() for name in names}

_REQUIRED = ("time", "prompt", "output")
_NAMED_UNITS = {"timestamps": "s", "timestampms": "ms"}
_BURST_GPT_NAMES = {"requesttokens", "responsetokens"}
_QWEN_NAMES = {"chatid", "parentchatid"}


class Publisher(NamedTuple):
    name: str
    time_unit: str | None  # of a bare `timestamp` that is a number
    hash_block_size: int = PIECE_TOKENS


AZURE = Publisher("Azure", time_unit=None)  # and any other CSV
BURST_GPT = Publisher("BurstGPT", time_unit="s")
MOONCAKE = Publisher("Mooncake", time_unit="ms")  # and any other JSON
QWEN = Publisher("Qwen-Bailian", time_unit="s", hash_block_size=16)


class Layout(NamedTuple):
    names: dict[str, str]  # by role, as the file spells them
    publisher: Publisher
    delimiter: str = ","

    @property
    def named_unit(self) -> str | None:
        return _NAMED_UNITS.get(plain_name(self.names["time"]))


class Batch(NamedTuple):
    """Some requests, as columns of unchecked cells. A whole column is quicker to convert."""

    layout: Layout
    lines: Sequence[int]
    times: Sequence[Any]
    prompts: Sequence[Any]
    outputs: Sequence[Any]
    hash_ids: Sequence[Any] | None = None


def find_layout(names: Sequence[str], source: Source, line: int, *, is_json: bool) -> Layout:
    """Other fields are left alone, unless one looks like a slip."""
    found: dict[str, str] = {}
    others = {}
    # Beside another name for a length, BurstGPT's is just another field.
    for name in sorted(names, key=lambda name: plain_name(name) in _BURST_GPT_NAMES):
        role = ROLES.get(plain_name(name))
        if role is None:
            others[plain_name(name)] = name
        elif role not in found:
            found[role] = name
        elif plain_name(name) not in _BURST_GPT_NAMES - {plain_name(found[role])}:
            raise source.error(line, f"{found[role]} and {name} mean the same. Keep one.")

    kind = "key" if is_json else "column"
    for role, spellings in _SPELLINGS.items():
        if role in found:
            continue
        for spelling in spellings:
            if slips := difflib.get_close_matches(plain_name(spelling), others, 1, 0.8):
                slip = others[slips[0]]
                raise source.error(line, f"there is no {kind} {slip!r}. Did you mean {spelling!r}?")
        if role in _REQUIRED:
            cure = f"Add it, or {' or '.join(spellings[1:])}."
            raise source.error(line, f"the {kind} {spellings[0]} is missing. {cure}")

    if {*map(plain_name, found.values())} >= _BURST_GPT_NAMES:
        publisher = BURST_GPT
    elif others.keys() >= _QWEN_NAMES:
        publisher = QWEN
    else:
        publisher = MOONCAKE if is_json else AZURE
    return Layout({role: found[role] for role in _SPELLINGS if role in found}, publisher)
