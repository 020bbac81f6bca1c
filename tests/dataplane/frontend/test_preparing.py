"""The waits before the queue: ranked, bounded, cancellable, counted and explained."""

import asyncio
import itertools
from contextlib import asynccontextmanager

import grpc
import httpx
import pytest
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto import vllm_engine_pb2_grpc

from kvplane.v1 import inference_pb2, inference_pb2_grpc
from support.processes import Processes, eventually, story

pytestmark = pytest.mark.system

FLOOD = 8
SALTS = itertools.count()


def endless_regex():
    """It takes a trial's whole 3 s."""
    return "a?" * 60_000 + str(next(SALTS))


HEAVY = {
    "grammar": lambda: {"prompt": "Hi", "guided_regex": endless_regex()},
    "tokenizing": lambda: {"prompt": "other words " * 83_000},
}
LIGHT = {
    "grammar": lambda: {"prompt": "Hi", "guided_regex": f"[ab]{next(SALTS)}"},
    "tokenizing": lambda: {"prompt": "other words " * 2000, "truncate_prompt_tokens": 9},
}


@pytest.fixture(scope="module")
def served(tiny_model, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("preparing")) as processes:
        node = processes.serve(tiny_model, "--fake-step-ms", 1, "--max-num-queued-reqs", FLOOD + 2)
        node.db = processes.db
        yield node


@asynccontextmanager
async def flooded(node, stage, count=FLOOD):
    """Yield a way to send a request, and a batch tenant's heavy ones, which then leave."""
    async with httpx.AsyncClient(base_url=node.url, timeout=120, trust_env=False) as http:

        def send(body, tenant="hog", tier="batch", **fields):
            body |= {"max_tokens": 2, "service_tier": tier} | fields
            post = http.post("/v1/completions", json=body, headers={"x-kvplane-tenant": tenant})
            return asyncio.create_task(post)

        flood = [send(HEAVY[stage](), request_id=f"{stage}-{next(SALTS)}") for _ in range(count)]
        while node.metric("kvplane:requests_preparing", stage=stage) < min(count, FLOOD) - 2:
            await asyncio.sleep(0.01)
        try:
            yield send, flood
        finally:
            for task in flood:
                task.cancel()
            await asyncio.gather(*flood, return_exceptions=True)


def unfinished(flood):
    return sum(not task.done() for task in flood)


@pytest.mark.parametrize("stage", HEAVY)
def test_others_pass_one_tenants_heavy_requests_which_the_gauges_count(node, stage):
    async def run():
        async with flooded(node, stage) as (send, flood):
            assert node.metric("vllm:num_requests_waiting") >= FLOOD // 2
            assert node.metric("kvplane:queue_depth", **{"class": "batch"}) >= FLOOD // 2
            others = send(LIGHT[stage](), "acme", "interactive"), send(LIGHT[stage](), "acme")
            for response in await asyncio.gather(*others, send(LIGHT[stage]())):
                assert response.status_code == 200, response.text
            assert unfinished(flood) >= FLOOD // 2

    asyncio.run(run())


@pytest.mark.parametrize("stage", HEAVY)
def test_a_deadline_ends_the_wait_and_the_audit_says_what_it_was_for(node, stage):
    body = HEAVY[stage]()
    fields = {"tenant": "hog", "service_tier": "batch", "timeout_ms": 100}
    request = inference_pb2.GenerateRequest(
        text=body["prompt"], regex=body.get("guided_regex"), **fields
    )

    async def run():
        async with flooded(node, stage) as (_, flood):
            async with grpc.aio.insecure_channel(node.grpc_address) as channel:
                call = inference_pb2_grpc.InferenceStub(channel).Generate(request)
                assert await call.code() == grpc.StatusCode.DEADLINE_EXCEEDED
            assert unfinished(flood) >= FLOOD // 2
            return (await call.trailing_metadata())["x-request-id"]

    told = story(node.db, asyncio.run(run()))
    assert (told["outcome"], told["tenant"], told["service_class"]) == ("expired", "hog", "batch")
    assert f"{stage}_queue" in [part["part"] for part in told["split"]]


@pytest.mark.parametrize("stage", HEAVY)
def test_a_client_that_leaves_gives_up_its_place(node, stage):
    async def run():
        async with flooded(node, stage) as (send, flood):
            last = send(HEAVY[stage](), request_id=f"leaves {stage}")
            while node.metric("kvplane:requests_preparing", stage=stage) < unfinished(flood) + 1:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.1)
            last.cancel()

    asyncio.run(run())
    assert story(node.db, f"leaves {stage}")["outcome"] == "aborted"


def test_too_many_waiting_schemas_get_429(node):
    async def run():
        async with flooded(node, "grammar", FLOOD + 6) as (_, flood):
            return await next(asyncio.as_completed(flood))

    response = asyncio.run(run())
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert story(node.db, response.headers["x-request-id"])["outcome"] == "shed"


def test_a_gateways_abort_ends_a_wait_for_a_grammar(node):
    params = {"regex": endless_regex(), "n": 2}
    request = pb.GenerateRequest(request_id="left", text="Hi", sampling_params=params)
    with grpc.insecure_channel(node.grpc_address) as channel:
        engine = vllm_engine_pb2_grpc.VllmEngineStub(channel)
        call = engine.Generate(request, 100)
        eventually(lambda: engine.GetLoads(pb.GetLoadsRequest()).loads[0].num_waiting_reqs == 2)
        engine.Abort(pb.AbortRequest(request_ids=["left"]))
        assert [response.complete.finish_reason for response in call] == ["abort"] * 2
    eventually(node.is_idle)


def test_many_short_prompts_wait_like_a_long_one(node):
    async def run():
        async with flooded(node, "tokenizing") as (send, _):
            return await send({"prompt": ["other words " * 300] * 10}, truncate_prompt_tokens=1)

    first = story(node.db, asyncio.run(run()).headers["x-request-id"] + "-1")
    assert "tokenizing" in [part["part"] for part in first["split"]]


def test_every_prompt_of_a_response_follows_its_grammar(node):
    answer = node.complete(["a", "b", "c"], guided_regex="yes", n=2).json()
    assert [choice["text"] for choice in answer["choices"]] == ["yes"] * 6


@pytest.mark.parametrize(("timeout_s", "status"), [(300, 400), (0, 503)])
def test_a_drain_finishes_what_is_being_tokenised_or_ends_it_on_record(
    processes, tiny_model, timeout_s, status
):
    node = processes.serve(tiny_model, "--fake-step-ms", 1, "--shutdown-timeout", timeout_s)

    async def run():
        async with flooded(node, "tokenizing") as (_, flood):
            counting = httpx.AsyncClient(base_url=node.url, timeout=120, trust_env=False)
            async with counting:
                count = asyncio.create_task(
                    counting.post(
                        "/tokenize",
                        json=HEAVY["tokenizing"](),
                        headers={"x-kvplane-tenant": "hog", "x-kvplane-class": "batch"},
                    )
                )
                while node.metric("vllm:num_requests_waiting") <= unfinished(flood):
                    await asyncio.sleep(0.01)
                node.popen.terminate()
                return await count, await asyncio.gather(*flood)

    counted, responses = asyncio.run(run())
    assert counted.status_code == (200 if timeout_s else 503)
    as_expected = [response for response in responses if response.status_code == status]
    assert len(as_expected) >= FLOOD // 2
    assert node.popen.wait(100) == 0
    outcome = story(processes.db, as_expected[-1].headers["x-request-id"])["outcome"]
    assert outcome == ("refused" if timeout_s else "interrupted")
