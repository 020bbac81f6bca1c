"""Kinds of value, and the flags that many commands have."""

import json
import math
import re
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv6Address
from typing import Any

from kvplane.contract.settings import LARGEST_SETTING

DEFAULT = " (default: %(default)s)"

NewCommand = Callable[[str, str], ArgumentParser]
"""Adds a command, given its name and a summary."""

_SIZE = re.compile(r"(\d{1,19}(?:\.\d{1,9})?) ?(?:([kmgt])(i?b?)|b?)", re.IGNORECASE | re.ASCII)
_UNITS_S = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_AMOUNT = re.compile(rf"([0-9]{{1,12}}(?:\.[0-9]+)?)({'|'.join(_UNITS_S)})")


def _integer(text: str) -> int | None:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if not (match := re.fullmatch(r"([0-9]{1,30}(?:\.[0-9]{1,9})?)([kKmMgG]?)", text)):
        return None
    power = ("", "k", "m", "g").index(match[2].lower())
    value = Fraction(match[1]) * (1024 if match[2].isupper() else 1000) ** power
    return int(value) if value.denominator == 1 else None


def length_or_auto(text: str) -> int | None:
    return None if text.lower() in ("auto", "-1") else whole_number(1)(text)


def whole_number(least: int, most: int = LARGEST_SETTING) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if (value := _integer(text)) is not None and least <= value <= most:
            return value
        raise ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")

    return parse


def byte_size(text: str) -> int:
    """GiB is binary and GB decimal. A lone letter is as in vLLM: G is binary and g decimal."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise ArgumentTypeError(f"{text!r} is not a size, such as 80GiB, 24GB or 512MiB")
    number, prefix, rest = match.groups("")
    base = 1024 if "i" in rest.lower() or (not rest and prefix.isupper()) else 1000
    return int(Decimal(number) * base ** " kmgt".index(prefix.lower()))


def json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise ArgumentTypeError(f"{text!r} is not a JSON object, such as '{{\"name\": 1}}'")


def seconds_with_units(text: str) -> float:
    """Such as 1h30m. Anything else, a plain number too, gives NaN."""
    if not text or _AMOUNT.sub("", text):
        return math.nan
    return sum(float(amount) * _UNITS_S[unit] for amount, unit in _AMOUNT.findall(text))


def _number(text: str, with_unit: Callable[[str], float]) -> float:
    for parse in (float, with_unit):
        with suppress(ValueError, ArgumentTypeError):
            return parse(text)
    return math.nan


def seconds(text: str) -> float:
    if not 0 < (value := _number(text, seconds_with_units)) <= LARGEST_SETTING:
        raise ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return value


def seconds_or_0(text: str) -> float:
    if not 0 <= (value := _number(text, seconds_with_units)) <= LARGEST_SETTING:
        raise ArgumentTypeError(f"{text!r} is not a number of seconds, 0 or more")
    return value


def gibibytes(text: str) -> float:
    if not 0 <= (value := _number(text, lambda size: byte_size(size) / 2**30)) <= LARGEST_SETTING:
        raise ArgumentTypeError(f"{text!r} is not a number of GiB, such as 4 or 0.5")
    return value


def _host(text: str) -> str:
    host = text.removeprefix("[").removesuffix("]")
    # An empty one, as from a variable that is not set, would mean every interface.
    with suppress(ValueError):
        if re.fullmatch(r"[\w.-]+", host, re.ASCII) or IPv6Address(host):
            return host
    raise ArgumentTypeError(
        f"{text!r} is not an address or name, such as 127.0.0.1 or 0.0.0.0. A port goes in --port"
    )


def add_json(parser: ArgumentParser, meaning: str) -> None:
    parser.add_argument("--json", action="store_true", help=meaning)


def add_host(parser: ArgumentParser) -> None:
    meaning = "address to listen on; 0.0.0.0 is all of IPv4, and :: all of both kinds" + DEFAULT
    parser.add_argument("--host", type=_host, default="127.0.0.1", help=meaning)


def add_port(parser: ArgumentParser, flag: str, default: int, meaning: str) -> None:
    meaning += "; 0 takes a free one" + DEFAULT
    parser.add_argument(flag, type=whole_number(0, 65535), default=default, help=meaning)
