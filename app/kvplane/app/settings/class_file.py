"""The class file: a JSON list of service classes with their latency targets."""

import re
from pathlib import Path
from typing import Annotated, Any

import msgspec

from kvplane.common import reading
from kvplane.common.errors import UserError
from kvplane.contract.bounds import Priority
from kvplane.contract.settings import ServiceClass

# A target times a count of tokens must stay inside an int64 of nanoseconds.
Target = Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)]

_EXAMPLE = '[{"name": "interactive", "priority": 0, "ttft_s": 0.5, "tpot_s": 0.03}]'


class _Class(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(min_length=1, max_length=64)]
    priority: Priority
    ttft_s: Target
    tpot_s: Target


def read_classes(path: Path) -> tuple[ServiceClass, ...]:
    """The classes in the order of the file."""
    classes: list[ServiceClass] = []
    for number, entry in enumerate(_entries(path), 1):
        place = f"{path}, class {number}"
        given = reading.convert(entry, _Class, place)
        if re.search(r"[\x00-\x1f\x7f]", given.name):
            raise UserError(f"{place}: the name {given.name!r} has a control character. Remove it.")
        for earlier in classes:
            if earlier.name.casefold() == given.name.casefold():
                raise UserError(f"{place}: the name {given.name!r} is taken. Give each its own.")
            if earlier.priority == given.priority:
                raise UserError(
                    f"{place}: {earlier.name!r} has priority {given.priority} too. "
                    "Give each class its own, since a request can name its class by priority."
                )
        classes.append(
            ServiceClass(
                name=given.name,
                priority=given.priority,
                ttft_ns=round(given.ttft_s * 1e9),
                tpot_ns=round(given.tpot_s * 1e9),
            )
        )
    return tuple(classes)


def _entries(path: Path) -> list[Any]:
    entries = reading.unwrapped(reading.read_json(path), "classes")
    if not isinstance(entries, list) or not entries:
        raise UserError(f"{path}: this should be a list of one or more classes, like {_EXAMPLE}.")
    return entries
