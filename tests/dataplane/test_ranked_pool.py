import threading
from concurrent.futures import wait

import pytest

from kvplane.dataplane import ranked_pool
from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.dataplane.ranked_pool import LARGE_CHARS, Claim, RankedPool

MB = 1 << 20


class Held:
    """A pool whose jobs run until they are let go."""

    def __init__(self, **bounds):
        self.pool = RankedPool("a test", QueueBounds(**bounds))
        self.gates = {}

    def submit(self, tenant="a", priority=2, size=MB):
        gate = threading.Event()
        job = self.pool.submit(Claim(min(priority, 2), priority, tenant, size), gate.wait)
        self.gates[job] = gate
        return job

    def order_of_starts(self, jobs):
        """Let each go as soon as it is the earliest that runs."""
        left = list(jobs)
        while left:
            if running := [job for job in left if job.started_ns]:
                first = min(running, key=lambda job: job.started_ns)
                self.gates[first].set()
                wait([first])
                left.remove(first)
        return sorted(range(len(jobs)), key=lambda at: jobs[at].started_ns)


@pytest.fixture
def held():
    made = []
    yield lambda **bounds: made.append(Held(**bounds)) or made[-1]
    for gate in (gate for each in made for gate in each.gates.values()):
        gate.set()


@pytest.mark.parametrize("other", [{"tenant": "b"}, {"priority": 0}, {"size": LARGE_CHARS - 1}])
def test_another_tenant_class_or_size_starts_at_once_behind_a_flood(held, other):
    pool = held()
    flood = [pool.submit() for _ in range(12)]
    assert pool.submit(**other).running()
    assert sum(job.running() for job in flood) == 1


def test_a_tenants_jobs_go_by_priority_and_then_by_size(held):
    pool = held()
    jobs = [pool.submit(), pool.submit(priority=3, size=MB // 9), pool.submit()]
    jobs.append(pool.submit(size=MB // 9))
    assert pool.order_of_starts(jobs) == [0, 3, 2, 1]


def test_tenants_take_turns(held):
    pool = held()
    jobs = [pool.submit(tenant) for tenant in "aaabbbc"]
    assert pool.order_of_starts(jobs)[:3] == [0, 3, 6]


def test_a_cancelled_job_gives_up_its_place_and_never_runs(held):
    pool = held(max_num_queued_reqs=1)
    first, gone = pool.submit(), pool.submit()
    assert gone.cancel()
    assert pool.order_of_starts([first, pool.submit()]) == [0, 1]
    assert gone.started_ns is None
    assert gone.spent_ns("grammar")["grammar"] == 0 < gone.spent_ns("grammar")["grammar_queue"]


def rejections(jobs):
    return [job.exception().rejection if job.done() else None for job in jobs]


def test_a_full_pool_sheds_from_the_worst_class_and_the_tenant_with_most(held):
    pool = held(max_num_queued_reqs=3)
    running = [pool.submit(tenant, priority) for tenant in "yz" for priority in (0, 2)]
    jobs = [pool.submit("a"), pool.submit("a"), pool.submit("b"), pool.submit("a")]
    assert rejections(jobs) == [None, None, None, "max_num_queued_reqs"]
    jobs[-1] = pool.submit("c", priority=0)
    assert rejections(jobs) == [None, "displaced", None, None]
    assert all(job.running() for job in running)


def test_a_tenant_at_its_bound_sheds_only_its_own(held):
    pool = held(max_num_queued_reqs_per_tenant=1)
    jobs = [
        pool.submit(tenant, size=size * MB)
        for tenant, size in zip("bbaaa", (9, 9, 1, 1, 1), strict=True)
    ]
    assert rejections(jobs) == [None] * 4 + ["max_num_queued_reqs_per_tenant"]


def test_the_waiting_text_is_bounded_without_any_flag(held):
    pool = held()
    jobs = [pool.submit(size=ranked_pool.MOST_WAITING_CHARS // 2) for _ in range(4)]
    assert rejections(jobs) == [None, None, None, "queued_text"]


def test_a_job_that_fails_or_gets_no_thread_costs_no_other(held, monkeypatch):
    pool = held()
    failing = pool.pool.submit(Claim(2, 2, "z", 1), lambda: 1 / 0)
    assert isinstance(failing.exception(), ZeroDivisionError)

    def no_thread(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", no_thread)
        assert "cannot start a thread" in str(pool.submit().exception())
    assert pool.submit().running()
