"""What one client sends, or fails to read, must not cost the others."""

import itertools
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from support.processes import eventually, in_some_attempt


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


@pytest.mark.parametrize(("padding", "connection"), [(0, None), (2 << 20, "close")])
def test_no_idle_connection_is_left_holding_a_large_body(node, padding, connection):
    answer = node.http.post("/tokenize", content=b'{"prompt": "Hi"}' + b" " * padding)
    assert (answer.status_code, answer.headers.get("connection")) == (200, connection)
