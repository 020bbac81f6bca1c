"""Errors that tell the user's fault from a peer's. Our own bugs are assertions."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the cure."""


class SettingsError(UserError):
    """A setting is out of range, or at odds with another."""


class MalformedError(Exception):
    """A peer sent, or a file holds, something that breaks the contract."""


class Problems:
    """The failures of independent checks, so that the user hears of all in one message."""

    def __init__(self, *found: UserError) -> None:
        self.found = list(found)

    @contextmanager
    def noted(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.found.append(error)

    def as_one(self) -> UserError:
        if len(self.found) == 1:
            return self.found[0]
        kind = SettingsError if isinstance(self.found[0], SettingsError) else UserError
        if all(type(error) is type(self.found[0]) for error in self.found):
            kind = type(self.found[0])
        return kind(" Also: ".join(dict.fromkeys(map(str, self.found))))

    def raise_any(self) -> None:
        if self.found:
            raise self.as_one()
