"""Scores a run. It knows no engine, so that any scheduler can be judged by the same rules.

A request attains its class when it completes, and both its time to the first token and its
mean time per later token are within the targets.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from fractions import Fraction
from typing import Any

from kvplane.contract.settings import ServiceClass, class_of
from kvplane.tools.traces.trace import NS_PER_S, Row, Trace

GOAL = Fraction(9, 10)
PERCENTILES = (50, 90, 99)

Percentiles = dict[str, float | None]


@dataclass(frozen=True)
class ClassReport:
    requests: int
    completed: int
    attainment: float | None  # None if the class has no requests
    ttft_s: Percentiles
    tpot_s: Percentiles


@dataclass
class _Tally:
    requests: int = 0
    missed: int = 0
    ttft_ns: list[float] = field(default_factory=list)
    tpot_ns: list[float] = field(default_factory=list)


def percentiles(values_ns: Sequence[float]) -> Percentiles:
    """In seconds, by nearest rank, so that each is a value that occurred."""
    ordered = sorted(values_ns)
    return {
        f"p{share}": ordered[(share * len(ordered) - 1) // 100] / NS_PER_S if ordered else None
        for share in PERCENTILES
    }


def as_percent(attainment: float | None) -> str:
    """Rounded down, so that a class that just misses the goal never shows as meeting it."""
    return "-" if attainment is None else f"{int(attainment * 1000) / 10}%"


class Scoreboard:
    def __init__(self, trace: Trace, classes: Sequence[ServiceClass]) -> None:
        self.classes = classes
        self.ended = 0
        self.lost = False  # the goal is out of reach, whatever the other requests do
        self._tallies = {service_class.name: _Tally() for service_class in classes}
        self._requests = len(trace)
        for row in trace:
            self._tally(row).requests += 1

    def class_of(self, row: Row) -> ServiceClass:
        """Rows with no priority of their own take the classes in turn."""
        if row.priority is None:
            return self.classes[row.number % len(self.classes)]
        return class_of(row.priority, self.classes)

    def priority_of(self, row: Row) -> int:
        return self.class_of(row).priority if row.priority is None else row.priority

    @property
    def sustained(self) -> bool:
        """Every request completed, and every class attained the goal."""
        return self.ended == self._requests and not self.lost

    def note_completed(self, row: Row, first_token_ns: int, ended_ns: int) -> None:
        targets = self.class_of(row)
        tally = self._tally(row)
        ttft_ns = first_token_ns - row.arrival_ns
        later_ns = ended_ns - first_token_ns
        later_tokens = max(0, row.output_tokens - 1)
        self.ended += 1
        tally.ttft_ns.append(ttft_ns)
        if later_tokens:
            tally.tpot_ns.append(later_ns / later_tokens)
        if ttft_ns > targets.ttft_ns or later_ns > targets.tpot_ns * later_tokens:
            tally.missed += 1
            self.lost |= tally.requests - tally.missed < GOAL * tally.requests

    def note_failed(self, row: Row) -> None:
        self.ended += 1
        self._tally(row).missed += 1
        self.lost = True

    def by_class(self) -> dict[str, ClassReport]:
        """If the run stopped early, each attainment is the most that it could still have been."""
        return {
            name: ClassReport(
                tally.requests,
                len(tally.ttft_ns),
                (tally.requests - tally.missed) / tally.requests if tally.requests else None,
                percentiles(tally.ttft_ns),
                percentiles(tally.tpot_ns),
            )
            for name, tally in self._tallies.items()
        }

    def overall(self) -> tuple[Percentiles, Percentiles]:
        """Time to the first token and time per later token, over all classes."""
        return (
            percentiles([ns for tally in self._tallies.values() for ns in tally.ttft_ns]),
            percentiles([ns for tally in self._tallies.values() for ns in tally.tpot_ns]),
        )

    def as_json(self) -> dict[str, Any]:
        """The part of a report that `simulate` and `bench` share."""
        classes = self.by_class()
        ttft_s, tpot_s = self.overall()
        return {
            "ttft_s": ttft_s,
            "tpot_s": tpot_s,
            "attainment": {name: report.attainment for name, report in classes.items()},
            "classes": {name: asdict(report) for name, report in classes.items()},
        }

    def latencies_ns(self, class_index: int) -> tuple[Sequence[float], Sequence[float]]:
        tally = self._tallies[self.classes[class_index].name]
        return tally.ttft_ns, tally.tpot_ns

    def _tally(self, row: Row) -> _Tally:
        return self._tallies[self.class_of(row).name]
