"""`kvplane serve` with TLS and API keys."""

import re

import httpx
import psutil
import pytest
from grpc import StatusCode
from smg_grpc_proto import vllm_engine_pb2, vllm_engine_pb2_grpc

from kvplane.common.access import Access, open_channel, private_access
from kvplane.common.tls import Tls
from kvplane.dataplane.frontend.auth.credentials import digest
from support.certificates import Authority
from support.guarded import (
    HEALTH,
    bearer,
    complete,
    generate,
    http,
    methods,
    start_node,
    status,
    write_keys,
)
from support.processes import Processes, eventually, story

ACME, GLOBEX, GATEWAY, PLAIN, WRONG = (f"sk-hush-{number}" for number in range(5))
SITE = "https://chat.example.com"
KEYS = (
    {"key": ACME, "tenant": "acme", "best_class": "standard"},
    {"key_sha256": digest(GLOBEX), "tenant": "globex"},
    {"key": GATEWAY, "gateway": True},
)


@pytest.fixture(scope="module")
def node(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    authority, keys = Authority(folder), write_keys(folder / "keys.json", *KEYS)
    with Processes(folder) as processes, pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_API_KEY", PLAIN)
        flags = "--api-key-file", keys, "--log-level", "debug", "--enable-log-requests"
        flags += "--allowed-origins", f'["{SITE}"]'
        node = start_node(processes, tiny_model, *authority.server_flags(), *flags)
        patch.undo()
        node.db, node.authority, node.keys, node.tls = (
            processes.db,
            authority,
            keys,
            authority.context(),
        )
        with authority.channel(node.grpc_address) as node.channel:
            yield node
        parent = psutil.Process(node.popen.pid)
        listing = [process.cmdline() for process in (parent, *parent.children())]
        assert node.stop() == 0
        assert "Traceback" not in node.log
        assert "hush" not in f"{node.log} {listing}"
        assert not any(b"hush" in path.read_bytes() for path in folder.glob("audit.db*"))


def tenant_and_priority(node, request_id):
    found = story(node.db, request_id)
    return found["tenant"], found["priority"]


@pytest.mark.parametrize("key", [None, WRONG, digest(GLOBEX)])
def test_over_http_a_stranger_gets_health_and_nothing_else(node, key):
    for path in ("/health", "/ping"):
        assert http(node, node.tls, key, path=path).status_code == 200
    paths = "/v1/models /v1/completions /v1/chat/completions /tokenize /metrics /openapi.json"
    paths += " /v1/responses /version /load"
    for path in [*paths.split(), "/", "/added/later", "/health/", "/health/%2e%2e/metrics"]:
        for method in ("GET", "POST"):
            refusal = http(node, node.tls, key, method, path)
            assert (refusal.status_code, refusal.headers["www-authenticate"]) == (401, "Bearer")
            assert refusal.json()["error"]["type"] == "AuthenticationError"
            assert "hush" not in refusal.text


def test_anthropics_routes_take_its_header_and_refuse_in_its_shape(node):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "priority": -5}

    def post(path, key):
        return http(node, node.tls, None, "POST", path, {"x-api-key": key}, json=body)

    assert tenant_and_priority(node, post("/v1/messages", ACME).json()["id"]) == ("acme", 1)
    for path in ("/v1/messages", "/v1/messages/count_tokens"):
        refusal = post(path, WRONG)
        assert refusal.status_code == 401
        assert refusal.json()["error"]["type"] == "authentication_error"


def test_a_page_asks_without_a_key_and_can_read_streams_and_errors(node):
    origin = {"origin": SITE}
    question = origin | {"access-control-request-method": "POST"}
    answers = [
        http(node, node.tls, None, "OPTIONS", "/v1/completions", question),
        http(node, node.tls, None, "OPTIONS", "/v1/completions", origin),
        complete(node, node.tls, None, question),
        complete(node, node.tls, ACME, origin, stream=True),
    ]
    assert [answer.status_code for answer in answers] == [200, 401, 401, 200]
    assert {answer.headers["access-control-allow-origin"] for answer in answers} == {SITE}


def test_over_grpc_a_stranger_gets_health_and_nothing_else(node):
    access = Access(Tls(ca_certs=str(node.authority.file)), token=ACME)
    with open_channel(node.grpc_address, access, []) as keyed:
        listed = methods(keyed)
        assert status(keyed, "/added.Later/Call") == StatusCode.UNIMPLEMENTED
    assert "/kvplane.v1.Inference/Generate" in listed
    for method in [*listed, "/added.Later/Call"]:
        is_open = method in (HEALTH + "Check", HEALTH + "Watch")
        for key in (None, WRONG):
            expected = StatusCode.OK if is_open else StatusCode.UNAUTHENTICATED
            assert status(node.channel, method, key) == expected, method


def test_neither_port_answers_without_tls(node):
    with pytest.raises(httpx.TransportError):
        httpx.get(node.url.replace("https", "http") + "/health", trust_env=False)
    with open_channel(node.grpc_address, Access(), [("grpc.enable_http_proxy", 0)]) as plain:
        assert status(plain, HEALTH + "Check") == StatusCode.UNAVAILABLE


def test_the_private_scheduler_serves_its_own_node_alone(node):
    address = re.search(r"Scheduling by \w+ at (\S+),", node.log)[1]
    for access in (Access(), private_access()):
        with open_channel(address, access, [("grpc.enable_http_proxy", 0)]) as channel:
            for method in ("Decide", "Place", "Record"):
                code = status(channel, f"/kvplane.v1.Scheduler/{method}")
                assert code == StatusCode.UNAUTHENTICATED
    assert complete(node, node.tls, ACME).status_code == 200
    metrics = http(node, node.tls, PLAIN, path="/metrics").text
    assert re.search(r"^kvplane:fallback_decisions_total\S* 0.0$", metrics, re.MULTILINE)


@pytest.mark.parametrize(
    ("key", "tenant", "priority"),
    [(ACME, "acme", 1), (GLOBEX, "globex", -5), (PLAIN, "default", -5), (GATEWAY, "initech", 2)],
    ids=["capped", "hashed", "plain", "gateway"],
)
def test_the_key_decides_what_reaches_the_audit(node, key, tenant, priority):
    headers = {"x-kvplane-tenant": "initech", "x-vllm-priority": "2"}
    over_http = complete(node, node.tls, key, headers, priority=-5).json()["id"]
    *_, over_grpc = generate(node.channel, key, headers, priority=-5, tenant="hooli")
    assert (
        tenant_and_priority(node, over_http)
        == tenant_and_priority(node, over_grpc.id)
        == (tenant, priority)
    )


def test_a_tenant_hits_only_its_own_cache(node):
    def cached(key):
        *_, last = generate(node.channel, key, text="The same long secret prompt. " * 10)
        return last.usage.cached_tokens > 0

    assert [cached(key) for key in (ACME, ACME, GLOBEX, GLOBEX)] == [False, True, False, True]


def test_a_cancelled_stream_ends_its_request(node):
    stream = generate(node.channel, ACME, max_tokens=30000, ignore_eos=True)
    request_id = next(stream).id
    stream.cancel()
    assert story(node.db, request_id)["outcome"] == "aborted"


def test_keys_are_added_and_revoked_without_a_restart(node):
    write_keys(node.keys, *KEYS, {"key": "sk-hush-new", "tenant": "new"})
    eventually(lambda: http(node, node.tls, "sk-hush-new").status_code == 200)
    write_keys(node.keys, *KEYS)
    eventually(lambda: http(node, node.tls, "sk-hush-new").status_code == 401)
    assert status(node.channel, "/added.Later/Call", "sk-hush-new") == StatusCode.UNAUTHENTICATED


def test_both_ports_take_a_new_certificate_without_a_restart(node, tmp_path):
    successor = Authority(tmp_path)

    def answers(authority):
        with authority.channel(node.grpc_address) as channel:
            over_grpc = status(channel, HEALTH + "Check") == StatusCode.OK
        try:
            return over_grpc, http(node, authority.context(), path="/health").is_success
        except httpx.ConnectError:
            return over_grpc, False

    assert answers(successor) == (False, False)
    for new in successor.issue("server", "127.0.0.1"):
        new.replace(node.authority.file.with_name(new.name))
    eventually(lambda: answers(successor) == (True, True))
    assert [*generate(node.channel, ACME)], "an open connection goes on"
    node.authority.server_flags()
    eventually(lambda: answers(node.authority) == (True, True))


def test_nobody_aborts_another_tenants_request_or_reads_its_cache(node):
    stub = vllm_engine_pb2_grpc.VllmEngineStub(node.channel)
    acme, globex = (tuple(bearer(key).items()) for key in (ACME, GLOBEX))
    request = vllm_engine_pb2.GenerateRequest(
        request_id="acme's",
        tokenized={"input_ids": [1, 2, 3]},
        sampling_params={"max_tokens": 30000, "ignore_eos": True},
        stream=True,
    )
    abort = vllm_engine_pb2.AbortRequest(request_ids=["acme's"])
    stream = stub.Generate(request, 120, acme)
    next(stream)
    stub.Abort(abort, 60, (*globex, ("x-kvplane-tenant", "acme")))
    assert all(next(stream).HasField("chunk") for _ in range(300))
    stub.Abort(abort, 60, acme)
    *_, last = stream
    assert last.complete.finish_reason == "abort"

    events = "/vllm.grpc.engine.VllmEngine/SubscribeKvEvents"
    assert status(node.channel, events, GLOBEX) == StatusCode.PERMISSION_DENIED
    assert status(node.channel, events, GATEWAY) == StatusCode.OK
