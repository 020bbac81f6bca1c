"""`kvplane serve` with 256 open files at most: 84 busy HTTP connections, and 28 of gRPC's 32."""

import resource
import socket
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from unittest import mock
from urllib.parse import urlsplit

import grpc
import httpx
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvplane.v1 import inference_pb2, inference_pb2_grpc
from support import processes as support
from support.processes import Processes, eventually, story

pytestmark = pytest.mark.system

ENDLESS = '{"prompt": "Hi", "max_tokens": 30000, "ignore_eos": true, "stream": true}'


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("descriptors")) as started:
        yield started


def limited(processes):
    """Within this context, commands start under a hard limit of 256 and a soft one of 100."""
    script = processes.folder / "limited"
    script.write_text(f'#!/bin/sh\nulimit -n 256\nulimit -Sn 100\nexec {support.KVPLANE} "$@"\n')
    script.chmod(0o755)
    return mock.patch.object(support, "KVPLANE", str(script))


def connect_idly(held, url):
    address = urlsplit(url)
    for _ in range(280):
        held(socket.create_connection((address.hostname, address.port)))


@pytest.fixture(scope="module")
def node(processes, tiny_model):
    with limited(processes):
        node = processes.serve(tiny_model, "--fake-step-ms", 100, "--max-num-seqs", 100)
    # As a kubelet does, each request makes a connection of its own.
    node.http.headers["connection"] = "close"
    yield node
    assert "Too many open files" not in node.log
    assert "Traceback" not in node.log


@pytest.fixture
def held(node):
    with ExitStack() as stack:
        yield stack.enter_context
    eventually(node.is_idle)


def generate(node, held, **fields):
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    channel = held(grpc.insecure_channel(node.grpc_address, options))
    request = inference_pb2.GenerateRequest(text="Hi", ignore_eos=True, **fields)
    return inference_pb2_grpc.InferenceStub(channel).Generate(request, wait_for_ready=True)


def assert_probes_pass(node):
    for path in "/health", "/health/live", "/metrics":
        assert node.http.get(path).status_code == httpx.codes.OK


def test_every_process_has_raised_its_soft_limit(node):
    front_end = psutil.Process(node.popen.pid)
    everyone = [front_end, *front_end.children()]
    assert len(everyone) >= 3
    assert {each.rlimit(resource.RLIMIT_NOFILE) for each in everyone} == {(256, 256)}


def test_surplus_http_clients_get_a_429_and_the_audit_is_shipped(node, processes, held):
    def send():
        client = held(closing(HTTPConnection(urlsplit(node.url).netloc, timeout=100)))
        client.request("POST", "/v1/completions", ENDLESS)
        return client

    responses = [held(client.getresponse()) for client in [send() for _ in range(350)]]
    statuses = [response.status for response in responses]
    assert (statuses.count(200), statuses.count(429)) == (84, 266)
    refused = responses[statuses.index(429)]
    assert refused.getheader("retry-after") == "1"
    assert b'"RateLimitError"' in refused.read()

    assert_probes_pass(node)
    assert node.metric("kvplane:connection_rejections_total", port="http") == 266
    assert node.log.count("ulimit -n") == 1
    *_, last = generate(node, held, max_tokens=1)
    assert story(processes.db, last.id)["outcome"] == "length"


def test_surplus_grpc_clients_are_told_to_try_again(node, held):
    calls = [generate(node, held, max_tokens=30000) for _ in range(28)]
    for call in calls:
        next(call)
    for surplus in [generate(node, held, max_tokens=1) for _ in range(3)]:
        assert surplus.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert "retry-after" in dict(surplus.trailing_metadata())
    assert_probes_pass(node)

    calls.pop().cancel()
    eventually(lambda: succeeds(generate(node, held, max_tokens=1)))


def succeeds(call):
    try:
        return list(call)
    except grpc.RpcError:
        return False


def test_idle_connections_to_both_ports_shut_nobody_out(node, processes, held):
    connect_idly(held, node.url)
    connect_idly(held, f"//{node.grpc_address}")
    assert_probes_pass(node)
    assert story(processes.db, node.complete(max_tokens=1).json()["id"])["outcome"] == "length"
    assert list(generate(node, held, max_tokens=1))


def test_idle_connections_shut_nobody_out_of_a_scheduler(processes, held):
    with limited(processes):
        scheduler = processes.scheduler()
    metrics_url = scheduler.wait_for(r"metrics are at (\S+)")[1]
    connect_idly(held, f"//{scheduler.address}")
    connect_idly(held, metrics_url)
    assert httpx.get(metrics_url, timeout=60, trust_env=False).status_code == 200
    channel = held(grpc.insecure_channel(scheduler.address, [("grpc.enable_http_proxy", 0)]))
    check = health_pb2_grpc.HealthStub(channel).Check
    answer = check(health_pb2.HealthCheckRequest(), timeout=60, wait_for_ready=True)
    assert answer.status == answer.SERVING
    assert "Too many open files" not in scheduler.log
