"""Where the engine's plans come from."""

from abc import ABC, abstractmethod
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
    came_ns: int = 0  # on the monotonic clock, unless it was there when `ask` returned


class Pending(Protocol):
    def __call__(self, until_ns: int | None = None) -> Answer | None:
        """Wait for the answer. None means that it has not come by `until_ns`, so call again."""


class Decider(ABC):
    settings: PolicySettings  # the policy's, as last seen

    @abstractmethod
    def __call__(self, snapshot: Snapshot) -> Answer:
        """Return a plan that has passed the safety check."""

    def ask(self, snapshot: Snapshot) -> Pending:
        """The same, but a decider that has to wait leaves the caller free meanwhile."""
        answer = self(snapshot)
        return lambda until_ns=None: answer


class InProcess(Decider):
    def __init__(self, decide: Decide, settings: PolicySettings) -> None:
        self._decide = decide
        self.settings = settings

    def __call__(self, snapshot: Snapshot) -> Answer:
        return Answer(self.decide_by(self.settings, snapshot))

    def decide_by(self, settings: PolicySettings, snapshot: Snapshot) -> Plan:
        plan = self._decide(snapshot, settings)
        fault = safety_fault(snapshot, plan)
        assert fault is None, fault
        return plan
