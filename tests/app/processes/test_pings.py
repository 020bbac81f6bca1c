"""gRPC's default counts every ping within minutes of the last, so these need not wait 10 s."""

import socket

import pytest

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
SETTINGS, PING, GOAWAY = 4, 6, 7
ACK = 1


def frame(kind, flags=0, payload=b""):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + bytes(4) + payload


def assert_pings_are_answered(address):
    host, _, port = address.rpartition(":")
    with socket.create_connection((host, port), timeout=100) as peer, peer.makefile("rb") as heard:

        def read_until(wanted):
            while True:
                head = heard.read(9)
                payload = heard.read(int.from_bytes(head[:3]))
                assert head[3] != GOAWAY, payload
                if tuple(head[3:5]) == wanted:
                    return

        peer.sendall(PREFACE + frame(SETTINGS))
        read_until((SETTINGS, 0))
        peer.sendall(frame(SETTINGS, ACK))
        for number in range(10):
            peer.sendall(frame(PING, payload=number.to_bytes(8)))
            read_until((PING, ACK))


@pytest.mark.system
def test_a_scheduler_and_a_node_keep_a_client_that_pings(processes, tiny_model):
    scheduler = processes.scheduler()
    assert_pings_are_answered(scheduler.address)
    node = processes.node(tiny_model, "--scheduler", scheduler.address, "--fake-step-ms", 1)
    assert_pings_are_answered(node.grpc_address)
