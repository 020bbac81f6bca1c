"""The parts of config.json that all families spell alike."""

from typing import Any

from kvplane.common.errors import UserError

Fields = dict[str, Any]

FULL = "full_attention"
SLIDING = "sliding_attention"
RECURRENT = "linear_attention"


class UnsupportedError(UserError):
    """A sound config asks for something that our own models lack."""


def without_nulls(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}


def require(what: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        raise UnsupportedError(
            f"The {what} {value} is not supported. "
            f"Choose a model with one of these: {', '.join(map(str, supported))}."
        )
