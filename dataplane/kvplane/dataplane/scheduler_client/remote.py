"""Plans from a scheduler replica, or made in process while none gives any."""

import logging
import time
from functools import partial
from pathlib import Path

from kvplane.contract.plan import Plan
from kvplane.contract.settings import PolicySettings
from kvplane.contract.snapshot import Snapshot
from kvplane.dataplane.scheduler_client.connection import Connection
from kvplane.dataplane.scheduler_client.decider import Answer, Decider, InProcess, Pending
from kvplane.dataplane.scheduler_client.kept_policy import KeptPolicy
from kvplane.dataplane.scheduler_client.plan_stream import PlanStream
from kvplane.dataplane.scheduler_client.replicas import Replica, Replicas

log = logging.getLogger(__name__)


class Remote(Decider):
    def __init__(
        self, replicas: Replicas, timeout_s: float, fallback: InProcess, folder: Path | None = None
    ) -> None:
        """The last policy settings are kept in `folder`."""
        self._timeout_s = timeout_s
        self._fallback = fallback
        self.settings = fallback.settings
        self._kept = KeptPolicy(folder) if folder else None
        if self._kept and (settings := self._kept.read()):
            self._follow(settings)
        self._failed_settings: PolicySettings | None = None  # the last that were logged
        self._connection = Connection(
            PlanStream,
            replicas,
            timeout_s,
            joining=self._join,
            refused=partial(log.warning, "No plans from the scheduler at %s"),
            lost=partial(log.warning, "Deciding in process until a scheduler answers (%s)"),
        )

    @property
    def address(self) -> str | None:
        """Of the replica that decides now."""
        return self._connection.address

    @property
    def last_fault(self) -> str:
        return self._connection.last_fault

    def wait_until_connected(self, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        while self.address is None and time.monotonic() < deadline:
            time.sleep(0.01)
        return self.address is not None

    def __call__(self, snapshot: Snapshot) -> Answer:
        answer = self.ask(snapshot)()
        assert answer is not None
        return answer

    def ask(self, snapshot: Snapshot) -> Pending:
        stream = self._connection.stream
        if stream is None:
            own = Answer(self._own_plan(snapshot), fallback=True)
            return lambda until_ns=None: own
        wait = stream.ask(snapshot, self._timeout_s)

        def answer(until_ns: int | None = None) -> Answer | None:
            given = wait(until_ns)
            if given is None and stream.fault:
                plan = self._own_plan(snapshot)
                return Answer(plan, fallback=True, came_ns=time.monotonic_ns())
            if given is not None and stream is self._connection.stream:
                self._follow(given.plan.policy)
            return given

        return answer

    def close(self) -> None:
        self._connection.close()

    def _own_plan(self, snapshot: Snapshot) -> Plan:
        """What made the scheduler fail may be a fault of the policy, which the node has too."""
        settings = self._fallback.settings
        try:
            return self._fallback(snapshot).plan
        except Exception:
            if settings != self._failed_settings:
                self._failed_settings = settings
                log.exception(
                    "Policy %s fails, so the default policy decides each step that it cannot",
                    settings.scheduling_policy,
                )
            return self._fallback.decide_by(PolicySettings(), snapshot)

    def _follow(self, settings: PolicySettings) -> None:
        if not settings.is_built_in:  # a node runs no other package's code
            settings = settings.with_default_policy()
        self.settings = self._fallback.settings = settings

    def _join(self, replica: Replica, settings: PolicySettings) -> None:
        self._follow(settings)
        if self._kept:
            self._kept.write(self.settings)
        policy = settings.scheduling_policy
        log.info("The scheduler at %s decides, by %s", replica.address, policy)
        if not settings.is_built_in:
            log.info(
                "This node checks the plans of %s for safety, and decides by %s when none comes",
                policy,
                self.settings.scheduling_policy,
            )
