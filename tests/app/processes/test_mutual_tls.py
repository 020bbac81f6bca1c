"""A scheduler and a node apart, with a certificate needed on every port."""

import httpx
import pytest
from grpc import StatusCode

from kvplane.common.access import Access, open_channel
from kvplane.common.tls import Tls
from support.certificates import Authority
from support.guarded import (
    HEALTH,
    complete,
    generate,
    http,
    methods,
    start_node,
    status,
    write_keys,
)
from support.processes import Processes, eventually, story

pytestmark = pytest.mark.system

RECORD = "/kvplane.v1.Scheduler/Record"


@pytest.fixture(scope="module")
def fleet(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mutual")
    with Processes(folder) as fleet:
        fleet.inner, fleet.outer = Authority(folder / "inner"), Authority(folder / "outer")
        fleet.tokens = folder / "tokens"
        fleet.tokens.write_text("hush-1\r\nhush-2\n")
        token = "--scheduler-token-file", fleet.tokens
        certfile, keyfile = fleet.inner.issue("schedulers.test")
        served = "--ssl-certfile", certfile, "--ssl-keyfile", keyfile
        fleet.control = fleet.scheduler(*served, "--ssl-ca-certs", fleet.inner.file, *token)
        fleet.pair = fleet.inner.issue("node")
        keys = write_keys(
            folder / "keys.json",
            {"certificate": "acme.test", "tenant": "acme"},
            {"certificate": "spiffe://test/gateway", "gateway": True},
            {"certificate": "Globex Batch", "tenant": "globex", "best_class": "batch"},
            {"key": "hush-key", "tenant": "keyed"},
        )
        fleet.served = start_node(
            fleet,
            tiny_model,
            *("--scheduler", fleet.control.address, "--scheduler-server-name", "schedulers.test"),
            *("--scheduler-ca-certs", fleet.inner.file, *token),
            *(
                "--scheduler-certfile",
                fleet.pair.certfile,
                "--scheduler-keyfile",
                fleet.pair.keyfile,
            ),
            *(*fleet.outer.server_flags(), "--ssl-ca-certs", fleet.outer.file),
            *("--api-key-file", keys, "--share-prefix-cache"),
            command="node",
        ).connected()
        yield fleet
        logs = fleet.served.log + fleet.control.log
        assert "hush" not in logs
        assert "Traceback" not in logs


def to_scheduler(fleet, pair, token):
    tls = Tls(*map(str, pair or ()), ca_certs=str(fleet.inner.file))
    access = Access(tls, token=token, server_name="schedulers.test")
    return open_channel(fleet.control.address, access, [("grpc.enable_http_proxy", 0)])


def test_a_probe_needs_no_certificate_and_a_key_is_no_substitute(fleet):
    node, anonymous = fleet.served, fleet.outer.context()
    assert http(node, anonymous, path="/health").status_code == 200
    for path in ("/v1/models", "/metrics"):
        refusal = http(node, anonymous, "hush-key", path=path)
        assert refusal.status_code == 401
        assert "client certificate" in refusal.text
    with fleet.outer.channel(node.grpc_address) as channel:
        assert (
            status(channel, "/kvplane.v1.Inference/Generate", "hush-key") == StatusCode.UNAVAILABLE
        )


def test_the_right_name_from_another_authority_counts_for_nothing(fleet):
    forged = fleet.inner.issue("acme.test")
    with pytest.raises(httpx.TransportError):
        http(fleet.served, fleet.outer.context(forged))
    with fleet.outer.channel(fleet.served.grpc_address, forged) as channel:
        assert status(channel, "/kvplane.v1.Inference/Generate") == StatusCode.UNAVAILABLE


@pytest.mark.parametrize(
    ("name", "common_name", "key", "expected"),
    [
        ("acme.test", None, None, ("acme", 0)),
        ("other.test", "Globex Batch", None, ("globex", 2)),
        ("other.test", None, "hush-key", ("keyed", 0)),
        ("spiffe://test/gateway", None, None, ("initech", 1)),
        ("spiffe://test/gateway", None, "hush-key", ("keyed", 0)),
    ],
)
def test_a_certificate_means_the_same_on_both_ports(fleet, name, common_name, key, expected):
    if "://" in name:
        pair = fleet.outer.issue_for_uri("client", name)
    else:
        pair = fleet.outer.issue("client", name, common_name=common_name)
    headers = {"tracestate": "kvplane=priority:1;tenant:initech"}
    over_http = complete(fleet.served, fleet.outer.context(pair), key, headers).json()["id"]
    with fleet.outer.channel(fleet.served.grpc_address, pair) as channel:
        *_, over_grpc = generate(channel, key, headers)
    for found in (story(fleet.db, over_http), story(fleet.db, over_grpc.id)):
        assert (found["tenant"], found["priority"]) == expected
    assert "Deciding in process" not in fleet.served.log
    assert "decides, by priority" in fleet.served.log


def test_a_certificate_that_is_not_listed_needs_a_key(fleet):
    pair = fleet.outer.issue("other.test")
    assert http(fleet.served, fleet.outer.context(pair)).status_code == 401
    with fleet.outer.channel(fleet.served.grpc_address, pair) as channel:
        assert status(channel, "/kvplane.v1.Inference/Generate") == StatusCode.UNAUTHENTICATED


def test_with_the_flag_tenants_share_the_cache_unless_they_salt_it(fleet):
    with fleet.outer.channel(fleet.served.grpc_address, fleet.outer.issue("acme.test")) as channel:

        def cached(key, **fields):
            *_, last = generate(channel, key, text="One system prompt for all. " * 10, **fields)
            return last.usage.cached_tokens > 0

        hits = [cached(None), cached("hush-key"), cached("hush-key", cache_salt="own")]
    assert hits == [False, True, False]


def test_a_scheduler_needs_both_certificate_and_token(fleet):
    with to_scheduler(fleet, fleet.pair, "hush-2") as channel:
        listed = methods(channel)
    assert RECORD in listed
    for pair in (None, fleet.outer.issue("node")):
        with to_scheduler(fleet, pair, "hush-1") as channel:
            assert status(channel, RECORD) == StatusCode.UNAVAILABLE
    for token in ("", "hush-"):
        with to_scheduler(fleet, fleet.pair, token) as channel:
            refused = {m for m in listed if status(channel, m) == StatusCode.UNAUTHENTICATED}
        assert set(listed) - refused == {HEALTH + "Check"}


def test_a_token_is_replaced_without_a_restart_or_a_lost_record(fleet):
    def accepts(token):
        with to_scheduler(fleet, fleet.pair, token) as channel:
            return status(channel, RECORD) != StatusCode.UNAUTHENTICATED

    fleet.tokens.write_text("hush-3\n")
    eventually(lambda: accepts("hush-3") and not accepts("hush-1"))
    context = fleet.outer.context(fleet.outer.issue("acme.test"))
    assert story(fleet.db, complete(fleet.served, context).json()["id"])["outcome"] == "length"


def test_a_new_channel_shows_the_certificate_that_is_on_disk_now(fleet):
    pair = fleet.outer.issue("renewed")

    def answers():
        with to_scheduler(fleet, pair, "") as channel:
            return status(channel, HEALTH + "Check") == StatusCode.OK

    assert not answers()
    for new, old in zip(fleet.inner.issue("renewed"), pair, strict=True):
        new.replace(old)
    eventually(answers)
