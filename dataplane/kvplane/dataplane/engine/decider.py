"""Where the engine's plans come from."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from kvplane.contract.plan import Plan
from kvplane.contract.safety import safety_fault
from kvplane.contract.settings import PolicySettings
from kvplane.contract.snapshot import Snapshot

Decide = Callable[[Snapshot, PolicySettings], Plan]


class Answer(NamedTuple):
    plan: Plan
    fallback: bool = False


class Decider(Protocol):
    @property
    def settings(self) -> PolicySettings:
        """The policy's settings, as last seen."""

    def __call__(self, snapshot: Snapshot) -> Answer:
        """Return a plan that has passed the safety check."""


class InProcess:
    def __init__(self, decide: Decide, settings: PolicySettings) -> None:
        self._decide = decide
        self.settings = settings

    def __call__(self, snapshot: Snapshot) -> Answer:
        plan = self._decide(snapshot, self.settings)
        fault = safety_fault(snapshot, plan)
        assert fault is None, fault
        return Answer(plan)
