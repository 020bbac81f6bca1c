"""What numbers and dates have in common: a cell such as 1,250 or 03/04/2025 has two readings."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from kvplane.tools.traces.source import Source

Cell = tuple[int, str]  # the line, and its text


class Spelling(ABC):
    FLAG: ClassVar[str]
    READINGS: ClassVar[tuple[str, str]]  # the flag's values
    DOUBT: ClassVar[str]  # ends the sentence "'x' ..."

    def __init__(self, source: Source, given: str | None) -> None:
        self.source = source
        self.given = given  # the flag's value
        self.proofs: dict[str, Cell] = {}  # for a reading, the first cell that allows no other

    @abstractmethod
    def read_plain(self, lines: Sequence[int], texts: Sequence[str]) -> list[int] | None:
        """A quick way for the published spelling, which has one reading. None for any other."""

    @abstractmethod
    def read(self, line: int, cell: Any) -> tuple[int, int]:
        """Nanoseconds under each reading. A cell that allows only one has that one twice."""

    def presumed(self) -> str | None:
        """The reading to take if no cell proves one."""
        return None
