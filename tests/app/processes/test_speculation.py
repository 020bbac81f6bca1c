"""A real node with a real model: every API gives the same stream with speculation on and off."""

import json

import grpc
import pytest

from kvplane.v1 import inference_pb2, inference_pb2_grpc
from support.processes import Processes

pytestmark = pytest.mark.system

ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
COUNTING = "one two three four five six seven, " * 3 + "one two"
REPEAT = [{"role": "user", "content": "Repeat this: The quick brown fox jumps over the lazy dog."}]
SAY = {
    "name": "say",
    "parameters": {
        "type": "object",
        "properties": {"text": {"enum": ["The quick brown fox jumps over the lazy dog."]}},
        "required": ["text"],
    },
}
REQUESTS = {
    "logprobs": ("completions", {"prompt": COUNTING, "max_tokens": 20, "logprobs": 2}),
    "a stop string": ("completions", {"prompt": COUNTING, "max_tokens": 20, "stop": "x sev"}),
    "seeded choices": (
        "completions",
        {"prompt": COUNTING, "max_tokens": 12, "n": 2, "temperature": 0.6, "seed": 1}
        | {"frequency_penalty": 0.1},
    ),
    "a tool call": (
        "chat/completions",
        {"messages": REPEAT, "max_tokens": 40, "tools": [{"type": "function", "function": SAY}]}
        | {"tool_choice": {"type": "function", "function": {"name": "say"}}},
    ),
    "responses": ("responses", {"input": REPEAT, "max_output_tokens": 16}),
    "messages": ("messages", {"messages": REPEAT, "max_tokens": 16}),
}


@pytest.fixture(scope="module")
def nodes(real_model, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("nodes")) as processes:
        scheduler = processes.scheduler()
        flags = ["--scheduler", scheduler.address, "--dtype", "float32", "--kv-blocks", 64]
        yield [
            processes.node(real_model, *flags, "--served-model-name", "m", *more)
            for more in ([], ["--speculative-config", '{"method": "ngram"}'])
        ]


def streamed(node, route, body):
    """By choice: all its texts and ends joined, and its logprobs."""
    body = {"model": "m", "temperature": 0, "stream": True} | body
    texts = {}
    logprobs = []
    for line in node.http.post(f"/v1/{route}", json=body).raise_for_status().iter_lines():
        if not line.startswith("data: {"):
            continue
        event = json.loads(line.removeprefix("data: "))
        [part] = event.get("choices") or [event]
        delta = part.get("delta") or {}
        if isinstance(delta, str):
            delta = {"text": delta}
        calls = (call["function"].get("arguments") for call in delta.get("tool_calls", []))
        pieces = part.get("text"), delta.get("text"), *calls, part.get("finish_reason")
        index = part.get("index", 0)
        texts[index] = texts.get(index, "") + "".join(filter(None, pieces))
        logprobs += (part.get("logprobs") or {}).get("token_logprobs", [])
    return texts, logprobs


@pytest.mark.parametrize("name", REQUESTS)
def test_a_stream_is_the_same(nodes, name):
    (texts, logprobs), drafted = (streamed(node, *REQUESTS[name]) for node in nodes)
    assert all(len(text) > 10 for text in texts.values())
    assert drafted == (texts, pytest.approx(logprobs, abs=1e-3))


def test_grpc_gives_the_same_tokens_and_some_were_drafted(nodes):
    request = inference_pb2.GenerateRequest(text=COUNTING, max_tokens=20, temperature=0, logprobs=0)
    outputs = []
    for node in nodes:
        with grpc.insecure_channel(node.grpc_address) as channel:
            responses = list(inference_pb2_grpc.InferenceStub(channel).Generate(request))
        assert all(len(each.logprobs) == len(each.token_ids) for each in responses)
        outputs.append([token for each in responses for token in each.token_ids])
    assert outputs[0] == outputs[1]
    assert nodes[1].metric(ACCEPTED) > 0
