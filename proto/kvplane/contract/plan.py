"""A scheduler's answer: one verdict for each row of a snapshot."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from kvplane.contract.footprint import Column
from kvplane.contract.settings import PolicySettings
from kvplane.contract.snapshot import Table


class Verdict(IntEnum):
    GRANTED = 1
    DEFERRED = 2
    PREEMPTED = 3


LARGEST_CODE = 255


class _Code(IntEnum):
    """A later release's scheduler may give a code that has no name here yet."""

    @classmethod
    def _missing_(cls, value: object) -> "_Code | None":
        if not isinstance(value, int) or not 0 < value <= LARGEST_CODE:
            return None
        code = int.__new__(cls, value)
        code._name_ = f"CODE_{value}"
        code._value_ = value
        return code


class Reason(_Code):
    NO_BLOCKS = 1
    NO_SLOT = 2
    NO_BUDGET = 3
    BEHIND = 4
    PREFILL_INTERVAL = 5
    BEYOND_WINDOW = 6  # given by the node, to requests that the snapshot only counts
    NO_SLACK = 7
    PACED = 8
    NO_ENCODER_BUDGET = 9


class Outlook(_Code):
    """Whether a request will meet its class's targets. Only `slo` judges this."""

    ON_TIME = 0
    AT_RISK = 1  # it could, but only by making more requests miss theirs
    LATE = 2
    EARLY = 3  # only in records of policy version 2: its first token was due far off


class Verdicts(NamedTuple):
    """decision.proto says what each column holds. A cell that does not apply is 0."""

    verdict: Column
    tokens: Column
    reason: Column
    other: Column
    needed: Column
    available: Column
    swap: Column
    outlook: Column
    rank: Column
    draft: Column
    encodes: Column

    @classmethod
    def blank(cls, rows: int) -> "Verdicts":
        return cls(*np.zeros((len(cls._fields), rows), np.int64))


@dataclass(frozen=True, eq=False)
class Plan:
    step: int
    lease: int
    policy: PolicySettings
    policy_version: int
    rows: Verdicts
    unknown: Table = field(default_factory=dict)  # a later release's columns

    def table(self) -> Table:
        return self.rows._asdict() | self.unknown
