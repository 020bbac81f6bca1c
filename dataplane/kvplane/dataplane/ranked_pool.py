"""Threads for the slow work before a request can queue, such as tokenising and decoding images.

A job cannot be interrupted, so rank alone would still leave an urgent one behind a long one. The
pool therefore has *lanes* that run side by side: one for the small jobs of each class, and one for
the large. A lane has two threads, a tenant uses one of them at most, and tenants take turns. So
whatever one tenant sends, another's job starts at once.
"""

import os
import sys
import threading
import time
from bisect import insort
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from kvplane.contract.settings import ServiceClass, class_of
from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.dataplane.protocol.submission import Rejection, Submission
from kvplane.dataplane.protocol.waiting import DISPLACED

LARGE_CHARS = 32 << 10
MOST_WAITING_CHARS = 256 << 20
_THREADS_IN_A_LANE = 2
# A tenant's small job passes its larger ones, unless they have waited this long for each
# character more: 10 s for a megabyte.
_PATIENCE_NS = 10_000

Result = TypeVar("Result")


class ShedError(Exception):
    def __init__(self, why: str, rejection: Rejection | None) -> None:
        super().__init__(why)
        self.rejection = rejection


class Claim(NamedTuple):
    service_class: int  # 0 for the best, 1 for the next, and so on
    priority: int
    tenant: str
    size: int  # in characters

    @staticmethod
    def of(classified: Submission, classes: Sequence[ServiceClass], size: int) -> "Claim":
        own = class_of(classified.priority, classes)
        return Claim(
            service_class=sum(each.priority < own.priority for each in classes),
            priority=classified.priority,
            tenant=classified.tenant,
            size=size,
        )


class Job(Future[Result], Generic[Result]):
    """Cancelling it before it starts gives up its place. It fails with ShedError if it is shed."""

    def __init__(self, claim: Claim, work: Callable[[], Result]) -> None:
        super().__init__()
        self.claim = claim
        self.work = work
        self.queued_ns = time.monotonic_ns()
        self.started_ns: int | None = None

    def spent_ns(self, part: str) -> Counter[str]:
        """Until now, as parts of a request's latency."""
        now_ns = time.monotonic_ns()
        started_ns = self.started_ns or now_ns
        return Counter({f"{part}_queue": started_ns - self.queued_ns, part: now_ns - started_ns})


@dataclass(slots=True)
class _Line:
    """The waiting jobs of one tenant in one lane, the next one first."""

    jobs: list[Job[Any]] = field(default_factory=list)
    size: int = 0


@dataclass(slots=True)
class _Lane:
    lines: dict[str, _Line] = field(default_factory=dict)  # by tenant, in order of their turns
    running: set[str] = field(default_factory=set)  # tenants


class RankedPool:
    def __init__(self, name: str, bounds: QueueBounds) -> None:
        """The bounds on the number of queued requests hold for the waiting jobs too."""
        self._name = name
        self._bounds = bounds
        self._lock = threading.RLock()
        self._lanes: dict[tuple[int, bool], _Lane] = {}  # by class, and whether it is for the large
        self._per_tenant: Counter[str] = Counter()
        self._waiting = 0
        self._waiting_chars = 0

    def submit(self, claim: Claim, work: Callable[[], Result]) -> Job[Result]:
        job = Job(claim, work)
        with self._lock:
            lane = self._lane(job)
            insort(lane.lines.setdefault(claim.tenant, _Line()).jobs, job, key=_place_in_line)
            self._count(job, 1)
            self._start_jobs(lane)
            while full := self._bound_exceeded(claim.tenant):
                own = full.rejection is Rejection.QUEUED_PER_TENANT
                worst = self._worst(job, only_own=own)
                self._leave(worst)
                if worst.set_running_or_notify_cancel():
                    displaced = ShedError(DISPLACED, Rejection.DISPLACED)
                    worst.set_exception(full if worst is job else displaced)
        job.add_done_callback(self._leave)  # type: ignore[arg-type]  # it is given the job
        return job

    def _lane(self, job: Job[Any]) -> _Lane:
        key = job.claim.service_class, job.claim.size >= LARGE_CHARS
        return self._lanes.setdefault(key, _Lane())

    def _count(self, job: Job[Any], change: int) -> None:
        tenant = job.claim.tenant
        self._lane(job).lines[tenant].size += change * job.claim.size
        self._waiting += change
        self._waiting_chars += change * job.claim.size
        self._per_tenant[tenant] += change
        if not self._per_tenant[tenant]:
            del self._per_tenant[tenant]

    def _leave(self, job: Job[Any]) -> None:
        """Take a job out of its line, if it is in one."""
        with self._lock:
            lines = self._lane(job).lines
            line = lines.get(job.claim.tenant)
            if line and job.started_ns is None and job in line.jobs:
                line.jobs.remove(job)
                self._count(job, -1)
                if not line.jobs:
                    del lines[job.claim.tenant]

    def _bound_exceeded(self, tenant: str) -> ShedError | None:
        bounds = self._bounds
        waiting = f"are waiting for {self._name}. Try again later."
        most = bounds.max_num_queued_reqs_per_tenant
        if most and self._per_tenant[tenant] > most:
            why = f"{most} of this tenant's requests {waiting}"
            return ShedError(why, Rejection.QUEUED_PER_TENANT)
        most = bounds.max_num_queued_reqs
        if most and self._waiting > most:
            return ShedError(f"{most} requests {waiting}", Rejection.QUEUED_REQUESTS)
        if self._waiting_chars > MOST_WAITING_CHARS:
            return ShedError(f"{MOST_WAITING_CHARS} bytes {waiting}", Rejection.QUEUED_TEXT)
        return None

    def _worst(self, arrival: Job[Any], only_own: bool) -> Job[Any]:
        """The last of the worst class's largest line. Of equal lines, the arrival's gives way."""
        own = arrival.claim.tenant
        lines = (
            ((service_class, line.size, tenant == own), line)
            for (service_class, _), lane in self._lanes.items()
            for tenant, line in lane.lines.items()
            if tenant == own or not only_own
        )
        _, line = max(lines, key=lambda entry: entry[0])
        return line.jobs[-1]

    def _start_jobs(self, lane: _Lane) -> None:
        while len(lane.running) < _THREADS_IN_A_LANE:
            tenant = next((tenant for tenant in lane.lines if tenant not in lane.running), None)
            if tenant is None:
                return
            job = lane.lines[tenant].jobs[0]
            self._leave(job)
            if not job.set_running_or_notify_cancel():
                continue
            job.started_ns = time.monotonic_ns()
            try:
                threading.Thread(target=self._run, args=(job, lane), name=self._name).start()
            except RuntimeError as error:
                why = f"The node cannot start a thread ({error}). Try again later."
                job.set_exception(ShedError(why, None))
            else:
                lane.running.add(tenant)

    def _run(self, job: Job[Any], lane: _Lane) -> None:
        try:
            _give_way(job.claim)
            job.set_result(job.work())
        except BaseException as error:  # a panic in Rust is no Exception
            job.set_exception(error)
        tenant = job.claim.tenant
        del job  # or its exception would hold it through this frame, with its text
        with self._lock:
            lane.running.remove(tenant)
            if tenant in lane.lines:  # it has had its turn
                lane.lines[tenant] = lane.lines.pop(tenant)
            self._start_jobs(lane)


def _give_way(claim: Claim) -> None:
    """Where cores are short, a worse class's long job must not slow the running streams.

    It still gets a tenth of a busy core. Only Linux has a niceness for each thread.
    """
    if claim.size >= LARGE_CHARS and sys.platform == "linux":
        os.nice(min(10, 5 * claim.service_class))


def _place_in_line(job: Job[Any]) -> tuple[int, int]:
    return job.claim.priority, job.queued_ns + job.claim.size * _PATIENCE_NS
