"""A request moves between real processes."""

from contextlib import closing
from itertools import islice

import pytest

from support.processes import events, eventually

PROMPT = list(range(10, 210))


@pytest.mark.system
def test_a_stream_is_handed_over_and_then_outlives_a_drain(tiny_model, processes):
    scheduler = processes.scheduler()
    flags = "--scheduler", scheduler.address, "--fake-step-ms", 5, "--no-enable-prefix-caching"
    prefill = processes.node(tiny_model, *flags, "--role", "prefill")
    decode = processes.node(tiny_model, *flags, "--role", "decode")
    addresses = [prefill.grpc_address, decode.grpc_address]
    router = processes.router(tiny_model, addresses, scheduler.address, "--node-timeout", 120)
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
