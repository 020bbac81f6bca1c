import socket

import pytest

from kvplane.common.listening import bind


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
def test_an_ipv6_port_takes_ipv4_too():
    # This needs what :: needs, and stays on loopback.
    with bind("::ffff:127.0.0.1", 0, "--port") as listener:
        assert not listener.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
        with socket.create_connection(("127.0.0.1", listener.getsockname()[1])):
            accepted, peer = listener.accept()
            accepted.close()
    assert peer[0] == "::ffff:127.0.0.1"
