import os
import signal
import sys

import pytest

from kvplane.common.child import Child

PROGRAM = """
def greet(parent, *names):
    parent.send(names)
    parent.recv_bytes()
    parent.send("still here")
    parent.poll(None)

def linger(parent):
    import time
    time.sleep(600)
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "little.py").write_text(PROGRAM)
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    return lambda name, *arguments: Child(f"little:{name}", *arguments, env=env)


def test_a_child_gets_its_arguments_and_ends_with_its_connection_and_not_by_a_signal(start):
    child = start("greet", "hunter2", b"x" * (1 << 22))
    assert child.connection.recv() == ("hunter2", b"x" * (1 << 22))
    assert "hunter2" not in " ".join(child.process.args)
    for number in (signal.SIGINT, signal.SIGTERM):
        child.process.send_signal(number)
    child.connection.send_bytes(b"")
    assert child.connection.recv() == "still here"
    assert child.stop() == 0


def test_a_child_that_does_not_end_is_killed(start):
    assert start("linger").stop(timeout_s=0) == -signal.SIGKILL


def test_a_child_that_cannot_start_shows_as_a_closed_connection(start):
    child = start("no_such_function")
    with pytest.raises(EOFError):
        child.connection.recv()
    assert child.stop() == 1
