"""benchmarks/overload.py runs this at full size, and times it."""

import asyncio
import time

import grpc
import pytest

from support.crowd import Crowd
from support.processes import eventually


@pytest.mark.system
def test_at_five_times_its_slots_a_node_completes_or_refuses_each_stream(processes, tiny_model):
    limits = "--max-num-seqs", 40, "--max-num-queued-reqs", 60, "--kv-blocks", 180
    node = processes.serve(tiny_model, "--fake-step-ms", 100, *limits)
    crowd = Crowd(node, output_tokens=16)
    crowd.run({"batch": 190, "interactive": 10}, lambda: len(crowd.completed("batch")) < 60)

    assert crowd.refused("batch")
    assert crowd.completed("interactive")
    assert not crowd.refused("interactive")
    assert node.metric("vllm:num_preemptions_total") > 0
    eventually(lambda: node.metric("vllm:kv_cache_usage_perc") == 0)
    assert node.metric("vllm:num_requests_running") == node.metric("vllm:num_requests_waiting") == 0
    for tier in ("batch", "interactive"):
        for outcome, seen in (("length", crowd.completed(tier)), ("shed", crowd.refused(tier))):
            labels = {"class": tier, "outcome": outcome}
            assert node.metric("kvplane:requests_total", **labels) == len(seen)
    assert node.stop() == 0
    assert "Traceback" not in node.log


@pytest.mark.system
def test_a_burst_of_calls_waits_for_a_busy_front_end_and_is_not_cancelled():
    from kvplane.dataplane.frontend.grpc.server import GRPC_OPTIONS

    async def echo(message, _):
        return message

    async def burst():
        methods = {"Echo": grpc.unary_unary_rpc_method_handler(echo)}
        handlers = [grpc.method_handlers_generic_handler("test", methods)]
        server = grpc.aio.server(handlers=handlers, options=GRPC_OPTIONS)
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            calls = [channel.unary_unary("/test/Echo").future(b"") for _ in range(3500)]
            time.sleep(1)
            codes = await asyncio.to_thread(lambda: {call.code() for call in calls})
        await server.stop(0)
        return codes

    assert asyncio.run(burst()) == {grpc.StatusCode.OK}
