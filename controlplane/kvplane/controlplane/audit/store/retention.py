"""For how long the audit is kept. `pruning` acts on it.

It stands apart so that the command line can name it without loading SQLAlchemy.
"""

from dataclasses import dataclass
from datetime import timedelta


@dataclass(frozen=True)
class Retention:
    """None keeps for ever. A request's row stays at least as long as its segment."""

    segments: timedelta | None = None
    requests: timedelta | None = None

    @property
    def ages(self) -> list[timedelta]:
        return [age for age in (self.segments, self.requests) if age is not None]


KEEP_ALL = Retention()
