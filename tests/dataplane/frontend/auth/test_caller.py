from dataclasses import asdict
from ipaddress import ip_network
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.requests import Request

from kvplane.common.watched import Watched
from kvplane.contract.settings import DEFAULT_CLASSES
from kvplane.dataplane.engine.requests.classify import with_class
from kvplane.dataplane.frontend.auth.caller import Caller, Callers, Claims
from kvplane.dataplane.frontend.auth.credentials import (
    CERTIFICATE,
    GATEWAY,
    Credentials,
    Keyring,
    Rights,
    digest,
)
from kvplane.dataplane.frontend.errors import ApiError
from kvplane.dataplane.protocol.submission import Submission

RIGHTS = {
    "acme": Rights("acme", "Standard"),
    "numbered": Rights("acme", "5"),
    "misspelt": Rights("acme", "gold"),
    "gateway": Rights("", gateway=True),
    "capped-gateway": Rights("", "standard", gateway=True),
}
KEYRING = Keyring({digest(key): rights for key, rights in RIGHTS.items()})
GUARDED = Callers(Credentials(Watched([], lambda: KEYRING)))


def caller(headers, key=None):
    pairs = [line.split(": ", 1) for line in headers.splitlines()]
    pairs += [("authorization", f"Bearer {key}")] if key else []
    scope = {"type": "http", "headers": [(n.encode(), value.encode()) for n, value in pairs]}
    return (GUARDED if key else Callers()).of_http(Request(scope))


def settled(headers, key=None, **body):
    standing = caller(headers, key).settle(Claims(**body))
    return with_class(Submission("id", b"", 1, 0, **asdict(standing)), DEFAULT_CLASSES)


@pytest.mark.parametrize("key", [None, "gateway"])
@pytest.mark.parametrize(
    ("headers", "body", "tenant", "priority"),
    [
        ("", {}, "default", 0),
        ("", {"tenant": "a", "priority": 7}, "a", 7),
        ("x-kvplane-tenant: Müller\nx-kvplane-priority: -3", {"tenant": "a"}, "Müller", -3),
        ("x-kvplane-class: Batch", {"priority": 0}, "default", 2),
        ("x-vllm-priority: 4", {"service_tier": "interactive"}, "default", 4),
        ("x-vllm-priority: 0", {"priority": 9}, "default", 0),
        ("tracestate: kvplane=priority:3;tenant:acme", {"priority": 1}, "acme", 3),
        ("tracestate: a=1\ntracestate: b=2 , kvplane=class:batch;tenant:a%3Bb;", {}, "a;b", 2),
        ("tracestate: not-kvplane=priority:3", {}, "default", 0),
        ("tracestate: kvplane=priority:3;tenant:a\nx-vllm-priority: 5", {}, "a", 5),
        ("x-llm-d-inference-fairness-id: a\nx-llm-d-inference-objective: batch", {}, "a", 2),
        ("x-gateway-inference-fairness-id: a\nx-gateway-inference-objective: standard", {}, "a", 1),
        ("x-llm-d-inference-objective: not-ours", {"priority": 6}, "default", 6),
        ("x-llm-d-inference-objective: batch\nx-vllm-priority: 1", {}, "default", 1),
        ("x-llm-d-slo-ttft-ms: 10000", {}, "default", 1),
        ("x-llm-d-slo-ttft-ms: 9999.5", {"priority": 2}, "default", 0),
        ("x-slo-ttft-ms: 1e9\nx-slo-tpot-ms: 200", {}, "default", 1),
        ("x-llm-d-slo-tpot-ms: 1", {"priority": 2}, "default", 0),
        ("x-llm-d-slo-tpot-ms: 1e999", {}, "default", 2),
        ("x-llm-d-slo-ttft-ms: 0", {"priority": 2}, "default", 2),
    ],
)
def test_a_trusted_caller_sets_tenant_and_class(key, headers, body, tenant, priority):
    submission = settled(headers, key, **body)
    assert (submission.tenant, submission.priority) == (tenant, priority)
    assert submission.asked_priority is None


@pytest.mark.parametrize(
    ("headers", "complaint"),
    [
        ("x-vllm-priority: high", "whole number"),
        ("x-vllm-priority: 2147483648", "whole number"),
        ("x-slo-ttft-ms: nan", "milliseconds"),
        ("x-slo-tpot-ms: -1", "milliseconds"),
        ("x-kvplane-tenant: a\nx-kvplane-tenant: b", "2 values"),
        ("tracestate: kvplane=tenant:a;tenant:b", "each once"),
        ("tracestate: kvplane=tennant:a", "tennant"),
    ],
)
def test_a_bad_header_is_refused(headers, complaint):
    with pytest.raises(ApiError, match=complaint):
        caller(headers)


def test_a_tenant_cannot_name_another_or_set_a_class_by_header():
    headers = "x-kvplane-tenant: b\nx-vllm-priority: 1\ntracestate: kvplane=tenant:b;priority:1"
    submission = settled(headers + "\nx-slo-ttft-ms: 1", "acme", tenant="b", priority=2)
    assert (submission.tenant, submission.priority) == ("acme", 2)


@pytest.mark.parametrize(
    ("key", "headers", "body", "priority", "asked"),
    [
        ("acme", "", {}, 1, 0),
        ("acme", "", {"priority": -9}, 1, -9),
        ("acme", "", {"service_tier": "interactive"}, 1, 0),
        ("acme", "", {"priority": 1}, 1, None),
        ("acme", "", {"service_tier": "batch"}, 2, None),
        ("numbered", "", {"service_tier": "batch"}, 5, 2),
        ("misspelt", "", {}, 2, 0),
        ("capped-gateway", "x-slo-ttft-ms: 5", {"priority": 2}, 1, 0),
        ("capped-gateway", "x-llm-d-inference-objective: interactive", {}, 1, 0),
    ],
)
def test_no_way_of_asking_beats_the_best_class(key, headers, body, priority, asked):
    submission = settled(headers, key, **body)
    assert (submission.priority, submission.asked_priority) == (priority, asked)


def test_only_a_gateway_reaches_across_tenants():
    tenant, gateway = caller("", "acme"), caller("", "gateway")
    assert (tenant.may_abort("acme"), tenant.may_abort("b")) == (True, False)
    assert (tenant.sees_every_tenant, gateway.sees_every_tenant) == (False, True)
    assert gateway.may_abort("b")
    assert not caller("x-kvplane-tenant: acme", "gateway").may_abort("b")


@given(st.text("a\0:,'\" \\é", min_size=2, max_size=8), st.booleans())
def test_however_a_text_splits_into_tenant_and_salt_the_scopes_differ(text, shares):
    pairs = [(text[:cut], text[cut:]) for cut in range(1, len(text) + 1)]
    scopes = {Caller(shares_cache=shares).settle(Claims(t), salt).cache_scope for t, salt in pairs}
    assert len(scopes) == len(pairs)


@pytest.mark.parametrize("shares", [False, True])
def test_tenants_have_one_scope_only_if_the_cache_is_shared(shares):
    first, second = (Caller(shares_cache=shares).settle(Claims(t)).cache_scope for t in "ab")
    assert (first == second) == shares


def test_with_no_keys_any_valid_certificate_is_the_default_tenant():
    gate, certificate = (
        Credentials(needs_certificate=True),
        {"subjectAltName": (("DNS", "a.test"),)},
    )
    assert gate.admit_http({"headers": [], "state": {CERTIFICATE: certificate}}) == Rights(
        "default"
    )
    with pytest.raises(ApiError, match="client certificate"):
        gate.admit_http({"headers": [], "state": {CERTIFICATE: None}})


@pytest.mark.parametrize(
    ("peer", "trusted"),
    [
        ("ipv4:127.0.1.7:4000", True),
        ("ipv6:%5B::ffff:127.0.1.7%5D:4000", True),
        ("ipv6:%5B::1%5D:4000", True),
        ("ipv4:127.0.0.1:4000", False),
        ("unix:", False),
    ],
)
def test_a_gateway_is_known_in_each_form_of_its_address(peer, trusted):
    gate = Credentials(grpc_gateways=(ip_network("127.0.1.0/24"), ip_network("::1")))
    context = SimpleNamespace(peer=lambda: peer, invocation_metadata=tuple, auth_context=dict)
    if trusted:
        assert gate.admit_grpc(context) == GATEWAY
    else:
        with pytest.raises(ApiError, match="only its gateways"):
            gate.admit_grpc(context)
