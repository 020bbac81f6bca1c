"""What one client sends, or fails to read, must not cost the others."""

import itertools
import json
import random
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from support import needs
from support.processes import events, eventually, in_some_attempt


def meanwhile(slow, quick):
    """Return what `slow` does, and how often `quick` succeeded before that."""
    with ThreadPoolExecutor(1) as pool:
        pending, successes = pool.submit(slow), 0
        while not pending.done():
            successes += quick().is_success
    return pending.result(), successes


def test_other_requests_finish_while_a_long_prompt_is_tokenised(node):
    long, short = (partial(node.complete, prompt) for prompt in ("other words " * 80_000, "Hi"))

    def eight_finish():
        refusal, finished = meanwhile(long, partial(short, max_tokens=1))
        assert "but the request needs" in refusal.text
        return finished >= 8

    assert in_some_attempt(eight_finish)


@pytest.mark.system
def test_other_requests_finish_while_a_large_schema_is_compiled(node):
    one_token, attempts = partial(node.complete, max_tokens=1), itertools.count()

    def eight_finish():
        salt = next(attempts)  # or the grammar would be in the cache
        patterns = (f"^[a-z]{{1,{at % 40 + 2}}}-{at}-{salt}$" for at in range(3000))
        fields = {f"k{at}": {"type": "string", "pattern": text} for at, text in enumerate(patterns)}
        schema = {"type": "object", "properties": fields, "required": list(fields)}
        response, finished = meanwhile(partial(one_token, guided_json=schema), one_token)
        assert response.is_success, response.text
        return finished >= 8

    assert in_some_attempt(eight_finish)


@pytest.mark.system
def test_a_client_that_stops_reading_holds_little_and_loses_nothing(processes, tiny_model):
    node = processes.serve(tiny_model, "--fake-step-ms", 0, "--served-model-name", "m" * 16_000)
    node.complete(n=4, max_tokens=100, ignore_eos=True)
    front_end = psutil.Process(node.popen.pid)
    before = front_end.memory_info().rss
    # The long name is in every chunk: sent a token at a time, these would be 160 MB.
    body = {"prompt": "Hi", "n": 4, "max_tokens": 2500, "ignore_eos": True, "stream": True}
    body |= {"stream_options": {"include_usage": True}}
    data = json.dumps(body).encode()
    head = f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(data)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", node.http.base_url.port)) as connection:
        connection.sendall(head.encode() + data)
        eventually(lambda: node.metric("vllm:generation_tokens_total") == 10_400, timeout_s=200)
        grown = front_end.memory_info().rss - before
        with connection.makefile("rb") as stream:
            *_, usage, _ = (line for line in stream if line.startswith(b"data: "))
    print(f"The front end grew by {grown} bytes")
    assert grown < 20 << 20
    assert json.loads(usage.removeprefix(b"data: "))["usage"]["completion_tokens"] == 10_000


def test_the_spec_describes_each_route_with_its_bounds(node):
    spec = node.http.get("/openapi.json").json()
    assert {"/v1/chat/completions", "/v1/models", "/tokenize", "/health"} <= spec["paths"].keys()
    top_p = spec["components"]["schemas"]["CompletionBody"]["properties"]["top_p"]["anyOf"][0]
    assert top_p == {"type": "number", "minimum": 0, "maximum": 1}


@pytest.mark.system
def test_schemathesis_finds_no_server_error(processes, tiny_model, tmp_path):
    node = processes.serve(tiny_model, "--max-model-len", 48, "--fake-step-ms", 0)
    command = [needs.program("schemathesis"), "run", f"{node.url}/openapi.json", "--no-color"]
    command += [
        "--checks",
        "not_a_server_error,content_type_conformance,response_schema_conformance",
    ]
    command += ["--phases", "coverage,fuzzing", "--max-examples", "10", "--seed", "1"]
    command += ["--suppress-health-check", "all", "--request-timeout", "60"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    print(result.stdout[-1500:])
    assert result.returncode == 0, result.stdout
    assert node.metric("vllm:generation_tokens_total") > 100
    assert "Traceback" not in node.log


# Schemathesis seldom draws many sound values at once.
EITHER = {
    "n": [2],
    "temperature": [0, 1e-30, 100],
    "top_k": [1, 10**6],
    "min_p": [1],
    "min_tokens": [8],
    "frequency_penalty": [-2],
    "repetition_penalty": [0.01, 100],
    "logit_bias": [{"0": 100}, {"2": 100}, {"200": 100, "1": -100}],
    "stop": ["e", ["\ufffd", "<|"]],
    "stop_token_ids": [[2], list(range(320))],
    "guided_regex": ["", "é+", "a"],
    "truncate_prompt_tokens": [1, -1],
    "ignore_eos": [True],
    "include_stop_str_in_output": [True],
    "skip_special_tokens": [False],
}
TOOLS = [{"type": "function", "function": {"name": "f", "strict": True}}]
BY_ROUTE = {
    "/v1/completions": {"logprobs": [0, 20], "echo": [True]},
    "/v1/chat/completions": {"logprobs": [True], "tools": [TOOLS], "tool_choice": ["required"]},
}


@pytest.mark.system
@pytest.mark.parametrize("route", BY_ROUTE)
def test_any_mix_of_parameters_streams_what_it_returns_or_is_refused(node, route):
    def told(choices):
        by_index = {}
        for choice in choices:
            message = choice.get("delta") or choice.get("message") or {}
            text = choice.get("text") or message.get("content") or ""
            earlier, _ = by_index.get(choice["index"], ("", None))
            by_index[choice["index"]] = earlier + text, choice["finish_reason"]
        return by_index

    dice, answered = random.Random(1), 0
    prompt = (
        {"messages": [{"role": "user", "content": "Hi"}]} if "chat" in route else {"prompt": "Hi"}
    )
    for seed in range(40):
        chosen = dice.sample(sorted((EITHER | BY_ROUTE[route]).items()), 6)
        body = prompt | {"seed": seed, "max_tokens": 8} | {k: dice.choice(v) for k, v in chosen}
        whole = node.http.post(route, json=body)
        assert whole.status_code in (200, 400), (body, whole.text)
        if whole.is_success:
            chunks = events(node.http.post(route, json=body | {"stream": True}))
            streamed = [choice for chunk in chunks for choice in chunk["choices"]]
            assert told(streamed) == told(whole.json()["choices"]), body
            answered += 1
    assert answered > 20
