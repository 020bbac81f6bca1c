"""What a node asks of a router, and what it does about one that misbehaves or goes away."""

import math
import time
from array import array
from contextlib import suppress

import grpc
import pytest
from msgspec.structs import replace

from kvplane.common.access import Access
from kvplane.common.tls import Tls
from kvplane.common.watched import Watched
from kvplane.dataplane.frontend.auth.credentials import (
    GATEWAY,
    Authenticator,
    Keyring,
    Rights,
    digest,
)
from kvplane.dataplane.frontend.routers import service
from kvplane.dataplane.frontend.routers.checks import fault_of
from kvplane.dataplane.protocol.messages import LENGTH, Abort, Submit
from kvplane.dataplane.protocol.router_link import LINK, Assign, Hello, Outbox, Pulse
from kvplane.dataplane.protocol.sampling import SamplingParams, ThinkingBudget
from kvplane.dataplane.protocol.submission import Outcome
from support.certificates import Authority
from support.linked import VOCAB_SIZE, in_a_fleet, request, until

KEYS = {
    "user": Rights(),
    "gateway": GATEWAY,
    "capped": Rights(tenant="", best_class="batch", gateway=True),
}


def guard(keys=False, token=""):
    keyring = Keyring({digest(key): rights for key, rights in KEYS.items()})
    return Authenticator(
        keyring=Watched([], lambda: keyring) if keys else None,
        needs_certificate=False,
        grpc_gateways=(),
        fleet=Access(token=token),
    )


async def bytes_of(*messages):
    outbox = Outbox()
    for message in messages:
        outbox.send(message)
    outbox.close()
    return b"".join([piece async for piece in outbox.pieces()])


async def status_after(node, data):
    """Of a link on which nothing more is sent."""
    async with grpc.aio.insecure_channel(node.address) as channel:
        call = channel.stream_stream(LINK)()
        await call.write(data)
        with suppress(grpc.aio.AioRpcError):
            async for _ in call:
                pass
        return await call.code(), await call.details()


@pytest.mark.parametrize(
    ("authenticator", "admitted", "refused"),
    [
        (guard(keys=True), ["gateway"], ["", "user", "capped"]),
        (guard(keys=True, token="fleet"), ["fleet", "gateway"], ["", "user"]),
        (guard(token="fleet"), ["fleet"], ["", "gateway"]),
    ],
)
@in_a_fleet
async def test_a_router_needs_more_than_an_api_key(fleet, caplog, authenticator, admitted, refused):
    await fleet.node(authenticator)
    for token in admitted:
        await fleet.router(access=Access(token=token)).with_nodes(1)
    for token in refused:
        caplog.clear()
        router = fleet.router(access=Access(token=token))
        await until(lambda: "takes a router only with a token" in caplog.text)
        assert not router.router.members.nodes
        await router.kill()


@in_a_fleet
async def test_a_router_may_prove_itself_by_a_gateways_certificate(fleet, caplog, tmp_path):
    authority = Authority(tmp_path)

    def tls(name, **more):
        return Tls(*map(str, authority.issue(name)), ca_certs=str(authority.file), **more)

    keyring = Keyring(by_certificate={"router": GATEWAY, "user": Rights()})
    by_certificate = Authenticator(
        keyring=Watched([], lambda: keyring), needs_certificate=True, grpc_gateways=()
    )
    await fleet.node(by_certificate, tls=tls("localhost", cert_reqs=2))
    router = await fleet.router(access=Access(tls=tls("router"))).with_nodes(1)
    await fleet.finish(router, [router.submit()])
    fleet.router(access=Access(tls=tls("user")))
    await until(lambda: "takes a router only with a token" in caplog.text)


def tokens(*ids):
    return array("i", ids).tobytes()


def sampled(**fields):
    return {"sampling": SamplingParams(**fields)}


def budget(parser="qwen3", closing=(1,)):
    return ThinkingBudget(tokens=1, parser=parser, opened=True, closing=closing)


@pytest.mark.parametrize(
    "fields",
    [
        {"id": ""},
        {"tenant": "a\0"},
        {"prompt": b"abc"},
        {"prompt": tokens(VOCAB_SIZE)},
        {"prompt": tokens(-1)},
        {"output": tokens(VOCAB_SIZE)},
        {"output": tokens(1, 2), "max_tokens": 2},
        {"max_tokens": 2**63},
        {"priority": 2**40},
        {"attempt": -1},
        {"deadline_ns": 2**64 - 1},
        {"ttft_target_ns": -1},
        {"prepared_ns": {"decode": 1}},
        {"prepared_ns": {"parsing_queue": -1}},
        {"stop": ("",)},
        {"stop_token_ids": frozenset({-1})},
        sampled(temperature=math.nan),
        sampled(top_p=0),
        sampled(top_k=-1),
        sampled(seed=-1),
        sampled(repetition_penalty=0),
        sampled(logprobs=VOCAB_SIZE + 1),
        sampled(logit_bias=((VOCAB_SIZE, 1.0),)),
        sampled(logit_bias=((1, math.inf),)),
        sampled(allowed_token_ids=(-1,)),
        sampled(bad_words=((),)),
        sampled(thinking_budget=budget(parser="none")),
        sampled(thinking_budget=budget(closing=())),
    ],
    ids=str,
)
def test_what_could_harm_an_engine_is_a_fault(fields):
    assert fault_of(Submit([request(**sampled(thinking_budget=budget()))]), VOCAB_SIZE) is None
    assert fault_of(Submit([request(**fields)]), VOCAB_SIZE)


@in_a_fleet
async def test_a_faulty_request_is_refused_before_the_engine(fleet):
    router = await fleet.of(1)
    end = await router.end_of(router.submit(request(prompt=tokens(VOCAB_SIZE))))
    assert (end.outcome, fleet.nodes[0].engine.seen) == (Outcome.REFUSED, [])
    await fleet.finish(router, [router.submit()])


@in_a_fleet
async def test_a_malformed_message_ends_its_link_and_no_other(fleet):
    router = await fleet.of(1)
    node = await fleet.holder(bystander := router.submit())
    hello = await bytes_of(Hello("test"))
    assign = Assign(Submit([request()]))
    for data in (
        await bytes_of(assign),
        hello + hello,
        hello + LENGTH.pack(3) + b"abc",
        hello + LENGTH.pack(2**31),
        hello + await bytes_of(assign, assign),
        hello + await bytes_of(Assign(Submit([]))),
        hello + await bytes_of(Assign(Submit([request()], n=10**9))),
        hello + await bytes_of(Assign(Submit([request()], n=2, trace_ids=[""]))),
        hello + await bytes_of(Abort(bystander.id, Outcome.STOP)),
        hello + await bytes_of(Pulse(on_change_s=0, at_least_s=0)),
    ):
        assert (await status_after(node, data))[0] is grpc.StatusCode.ABORTED
    assert list(node.engine.live) == [bystander.id]
    await fleet.finish(router, [bystander])


@in_a_fleet
async def test_a_routers_death_ends_only_its_own_requests(fleet):
    dying = await fleet.of(1)
    other = await fleet.router().with_nodes(1)
    node = await fleet.holder(orphan := dying.submit())
    await fleet.holder(spared := other.submit())
    await dying.kill()
    await until(lambda: orphan.id not in node.engine.live)
    await fleet.finish(other, [spared])


@in_a_fleet
async def test_a_frozen_routers_requests_end_and_its_clock_does_not_matter(fleet, monkeypatch):
    monkeypatch.setattr(service, "ROUTER_TIMEOUT_S", 0.1)
    node = await fleet.node()
    their_now_ns = 10**18
    asked = replace(request(), arrived_ns=their_now_ns - 1000, deadline_ns=their_now_ns + 10**12)
    before_ns = time.monotonic_ns()
    data = await bytes_of(Hello("test"), Assign(Submit([asked]), sent_ns=their_now_ns))
    assert "the router has been silent" in (await status_after(node, data))[1]
    [seen] = node.engine.seen
    assert before_ns - 1000 <= seen.arrived_ns <= time.monotonic_ns()
    assert before_ns <= seen.deadline_ns - 10**12 <= time.monotonic_ns()
    assert not node.engine.live
