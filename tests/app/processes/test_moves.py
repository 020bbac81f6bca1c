"""A request moves between real processes."""

from contextlib import closing
from itertools import islice

import pytest

from kvplane.controlplane.audit.query.story import stories
from kvplane.controlplane.audit.store.database import reading
from support.collector import Collector
from support.processes import events, eventually, kvplane

PROMPT = list(range(10, 210))


@pytest.fixture
def collector():
    with closing(Collector()) as opened:
        yield opened


@pytest.mark.system
def test_a_stream_is_handed_over_and_then_outlives_a_drain(tiny_model, processes, collector):
    traced = "--otlp-traces-endpoint", collector.grpc_address
    scheduler = processes.scheduler(*traced)
    flags = "--scheduler", scheduler.address, "--fake-step-ms", 5, "--no-enable-prefix-caching"
    prefill = processes.node(tiny_model, *flags, "--role", "prefill")
    decode = processes.node(tiny_model, *flags, "--role", "decode")
    addresses = [prefill.grpc_address, decode.grpc_address]
    patient = "--node-timeout", 120, "--scheduler-timeout", 120
    router = processes.router(tiny_model, addresses, scheduler.address, *patient, *traced)
    router.wait_for("places requests")
    router.ready().wait_for(r"(?s)Using the node.*Using the node")

    with closing(router.stream(PROMPT, temperature=0, return_token_ids=True)) as response:
        chunks = events(response)
        eventually(lambda: decode.metric("vllm:generation_tokens_total") and prefill.is_idle())
        assert decode.metric("vllm:prefix_cache_hits_total") == len(PROMPT) - 1, "it came with KV"
        assert decode.stop() == 0
        assert "with no request cut off" in decode.log
        so_far = int(router.metric("vllm:generation_tokens_total"))
        tokens = (token for chunk in chunks for token in chunk["choices"][0]["token_ids"])
        streamed = list(islice(tokens, so_far + 10))

    alone = prefill.complete(
        PROMPT, max_tokens=len(streamed), ignore_eos=True, return_token_ids=True
    )
    assert streamed == alone.json()["choices"][0]["token_ids"]
    eventually(prefill.is_idle)

    # Its audit and its trace tell the same way.
    assert router.metric("kvplane:fallback_placements_total") == 0
    assert [each.stop() for each in (router, prefill, scheduler)] == [0, 0, 0]
    [root] = (span for span in collector.spans if span.name == "llm_request")
    with reading(processes.db) as database:
        [story] = stories(database, root.trace_id)
    placed = [(event["verdict"], event["node"]) for event in story["events"] if "why" in event]
    spans = [span for span in collector.children(root) if "kvplane.node" in span.attributes]
    assert [(span.name, span.attributes["kvplane.node"]) for span in spans] == placed
    assert [verdict for verdict, _ in placed] == ["placed", "moved", "moved"]
    assert (story["attempt"], story["cached_tokens"]) == (2, 0)
    [(_, trace_id, call)] = spans[1].links
    assert collector.wait_for("place", trace_id).parent == call
    assert "3 placements: 3 replayed." in kvplane("audit", "verify", "--db", processes.db).stdout
