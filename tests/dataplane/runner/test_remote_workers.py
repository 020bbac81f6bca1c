"""What worker 0 learns when a worker in another process cannot do as it is told."""

import os
import sys
from pathlib import Path
from queue import SimpleQueue

import pytest

from kvplane.common.child import Child
from kvplane.common.errors import SettingsError, UserError
from kvplane.dataplane.runner.remote_workers import RemoteWorker, StepTooLargeError, call, follow


class Failing:
    def fail(self, error):
        raise error


def main(connection):
    follow(connection, Failing, clean_up=lambda: None)


@pytest.fixture
def child():
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    started = Child(f"{Path(__file__).stem}:main", env=os.environ | {"PYTHONPATH": path})
    yield started
    started.kill()


@pytest.mark.parametrize(
    ("error", "answered"),
    [(MemoryError("out of memory"), False), (StepTooLargeError("out of memory"), True)],
    ids=["in a step", "in the warm-up"],
)
def test_a_failure_arrives_unasked_while_the_worker_still_holds_its_sockets(child, error, answered):
    losses = SimpleQueue()
    remote = RemoteWorker(child.connection, "", on_loss=losses.put)
    call([remote], "fail", error, answered=answered)
    assert losses.get(timeout=60) == f"has failed ({type(error).__name__}: out of memory)"
    child.connection.recv()  # a heartbeat, since it is still there
    assert child.stop() == 0


def test_a_refusal_is_the_answer(child):
    remote = RemoteWorker(child.connection, "", on_loss=print)
    for _ in range(2):
        call([remote], "fail", SettingsError("Lower --kv-blocks."), answered=True)
        with pytest.raises(UserError, match="Lower --kv-blocks"):
            remote.answer()
