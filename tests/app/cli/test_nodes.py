"""`kvplane nodes`, and the route that it asks."""

import json
import ssl
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import grpc
import pytest
import trustme

from kvplane.app.cli import main
from support.processes import eventually, free_port


@pytest.fixture
def nodes(capsys):
    def run(*words, status=0):
        assert main.run(["nodes", *map(str, words)]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


@pytest.mark.system
def test_it_lists_each_node_with_its_state_and_load(tiny_model, processes, nodes):
    scheduler = processes.scheduler().address
    flags = "--fake-step-ms", 100, "--kv-blocks", 4000, "--max-num-seqs", 1, "--node-name", "gpu-1"
    node = processes.node(tiny_model, "--scheduler", scheduler, *flags)
    dead = f"127.0.0.1:{free_port()}"
    router = processes.router(tiny_model, [node.grpc_address, dead], scheduler, "--api-key", "k")
    url = router.ready().url

    def listed():
        return [json.loads(line) for line in nodes(url, "--bearer", "k", "--json").splitlines()]

    assert "Give a valid key with --bearer" in nodes(url, status=2)
    assert "is no router" in nodes(node.url, status=2)
    streams = node.stream(), node.stream()
    eventually(lambda: [each["waiting"] for each in listed()] == [1, None])
    busy, unusable = listed()
    wanted = {"name": "gpu-1", "address": node.grpc_address, "state": "ready", "role": "both"}
    assert (wanted | {"running": 1, "kv_blocks": 4000, "fault": None}).items() <= busy.items()
    assert 0 < busy["kv_usage"] < 1
    assert (unusable["address"], unusable["state"]) == (dead, "unusable")

    headings, first, second, fault = nodes(f"{url}/v1/", "--bearer", "k").splitlines()
    assert headings.split()[:5] == [*wanted, "revision"]
    assert first.split()[:7] == [*wanted.values(), busy["revision"], "1", "1"]
    assert second.split() == ["-", dead, "unusable", *"-----"]
    assert fault.startswith(f"{dead} is unusable: ")

    node.popen.terminate()
    eventually(lambda: listed()[0]["state"] == "draining")
    router.http.headers["authorization"] = "Bearer k"
    for state, count in ("ready", 0), ("draining", 1), ("unusable", 1):
        assert router.metric("kvplane:router_nodes", state=state) == count
    for stream in streams:
        stream.close()


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("127.0.0.1:{port}", "Check that the router is up"),
        ("ftp://127.0.0.1:{port}", "a URL like"),
        ("127.0.0.1:{port} --router-server-name a", "Begin it with https://"),
        ("https://127.0.0.1:{port} --router-ca-certs {folder}/absent", "--router-ca-certs"),
        ("https://127.0.0.1:{port} --router-keyfile a", "without --router-certfile"),
    ],
)
def test_a_slip_gets_its_cure(nodes, tmp_path, line, complaint):
    assert complaint in nodes(*line.format(port=free_port(), folder=tmp_path).split(), status=2)


def test_it_names_a_grpc_port(nodes):
    server = grpc.server(ThreadPoolExecutor(1))
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        assert "Give the HTTP port" in nodes(f"127.0.0.1:{port}", status=2)
    finally:
        server.stop(None)


def test_it_says_how_to_trust_an_authority(nodes):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        Thread(target=server.handle_request, daemon=True).start()
        assert "--router-ca-certs" in nodes(f"https://127.0.0.1:{server.server_port}", status=2)
