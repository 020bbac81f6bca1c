"""The engine's end of its socket, with commands that are far larger than the socket holds."""

import socket

import pytest

from kvplane.dataplane.engine.link import FrontEndLink
from kvplane.dataplane.protocol.messages import Abort, framed
from kvplane.dataplane.protocol.submission import Outcome

SMALL = Abort("small", Outcome.ABORTED, "")
LARGE = Abort("large", Outcome.ABORTED, "x" * (4 << 20))


@pytest.fixture
def ends():
    front_end, engine = socket.socketpair()
    front_end.settimeout(60)
    link = FrontEndLink(engine)
    with front_end, engine, link._bell, link._rung, link._selector:
        yield front_end, link


def until_closed(link):
    received = []
    while not link.closed:
        received += link.receive(timeout_s=None)
    return received


@pytest.mark.parametrize("cut", [1, 1000])
def test_the_rest_of_a_command_is_read_while_the_engine_steps(ends, cut):
    front_end, link = ends
    large = framed(LARGE)
    front_end.sendall(framed(SMALL) + large[:cut])
    assert link.receive(timeout_s=0) == [SMALL]
    front_end.sendall(large[cut:] + framed(SMALL))  # it would time out if nothing read meanwhile
    front_end.close()
    assert until_closed(link) == [LARGE, SMALL]


def test_a_front_end_may_go_in_the_middle_of_a_command(ends):
    front_end, link = ends
    front_end.sendall(framed(SMALL) + framed(LARGE)[:1000])
    front_end.close()
    assert until_closed(link) == [SMALL]
