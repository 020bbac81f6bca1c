"""The real smg in front of a node that has authentication on, in both ways that the docs give."""

from contextlib import closing

import grpc
import pytest

from kvplane.common.access import Access, open_channel
from support import smg
from support.certificates import Authority
from support.collector import Collector
from support.guarded import complete, http, start_node, status, write_keys
from support.processes import story

pytestmark = pytest.mark.system

MODEL_INFO = "/vllm.grpc.engine.VllmEngine/GetModelInfo"


def standing(processes, request_id):
    found = story(processes.db, request_id)
    return found["tenant"], found["priority"]


def test_over_grpc_it_is_known_by_its_address(processes, tiny_model, tmp_path):
    authority = Authority(tmp_path)
    flags = [*authority.server_flags(), "--no-ssl-grpc", "--api-key", "hush"]
    node = start_node(processes, tiny_model, *flags, "--trusted-grpc-gateways", "127.0.0.1")
    with closing(Collector()) as collector:
        tracing = smg.tracing(collector.grpc_address)
        workers = "--worker-urls", f"grpc://{node.grpc_address}"
        gateway = smg.start_smg(processes, *workers, "--api-key", "its-own", *tracing)
        gateway.http.headers["authorization"] = "Bearer its-own"
        state = "kvplane=priority:2;tenant:acme"
        assert gateway.ready().chat(tracestate=state, rid="mine").status_code == 200
        assert gateway.chat(headers={"authorization": "Bearer other"}).status_code == 401
    assert standing(processes, "mine") == ("acme", 2)
    assert http(node, authority.context()).status_code == 401, "the address counts for gRPC only"


def test_from_another_address_it_is_a_stranger(processes, tiny_model):
    node = start_node(processes, tiny_model, "--trusted-grpc-gateways", "127.0.0.2/31,::1")
    gateway = smg.start_smg(processes, "--worker-urls", f"grpc://{node.grpc_address}")
    gateway.wait_for("health check failed")
    assert gateway.workers() == set()
    with open_channel(node.grpc_address, Access(), [("grpc.enable_http_proxy", 0)]) as channel:
        assert status(channel, MODEL_INFO) == grpc.StatusCode.UNAUTHENTICATED
    assert http(node, False).status_code == 401


def test_over_https_it_is_known_by_its_certificate(processes, tiny_model, tmp_path):
    authority = Authority(tmp_path)
    keys = write_keys(tmp_path / "keys.json", {"certificate": "smg.test", "gateway": True})
    flags = "--ssl-ca-certs", authority.file, "--api-key-file", keys
    node = start_node(processes, tiny_model, *authority.server_flags(), *flags)
    certfile, keyfile = authority.issue("smg.test")
    shown = "--client-cert-path", certfile, "--client-key-path", keyfile
    trusts = "--ca-cert-paths", authority.file
    flags = "--worker-urls", node.url, "--api-key", "its-own", *shown, *trusts
    gateway = smg.start_smg(processes, *flags)
    gateway.http.headers["authorization"] = "Bearer its-own"
    assert gateway.ready().chat(headers={"authorization": "Bearer other"}).status_code == 401
    answer = gateway.chat(tracestate="kvplane=priority:2;tenant:acme")
    assert answer.status_code == 200, answer.text
    assert standing(processes, answer.json()["id"]) == ("acme", 2)
    assert complete(node, authority.context()).status_code == 401
