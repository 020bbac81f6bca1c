import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from importlib.metadata import version

import openai
import pydantic
import pytest

from kvplane.dataplane.frontend.http.openai.chat import ChatBody
from kvplane.dataplane.frontend.http.openai.requests import CompletionBody
from support.processes import events, eventually, kvplane, story

HELLO = [{"role": "user", "content": "Hello there"}]
TOOL = {"type": "function", "function": {"name": "f"}}
LONG = {"model": "tiny", "temperature": 0, "max_tokens": 40, "extra_body": {"ignore_eos": True}}


def test_models_lists_the_served_name(client):
    [model] = client.models.list()
    assert (model.id, model.max_model_len) == ("tiny", 32000)
    assert client.models.retrieve("tiny") == model
    with pytest.raises(openai.NotFoundError, match="serves 'tiny', not 'other/model'"):
        client.models.retrieve("other/model")


def test_version_ping_and_load_answer_as_vllms_do(node):
    assert node.http.get("/version").json() == {"version": version("kvplane")}
    assert node.http.get("/ping").status_code == node.http.post("/ping").status_code == 200
    with closing(node.stream()), closing(node.stream()):
        assert node.http.get("/load").json() == {"server_load": 2}
    eventually(lambda: node.http.get("/load").json() == {"server_load": 0})


def test_a_streamed_chat_equals_a_whole_one(client):
    whole = client.chat.completions.create(messages=HELLO, **LONG)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(messages=HELLO, **LONG, **options)
    [choice] = whole.choices
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert chunks[0].choices[0].delta.role == choice.message.role == "assistant"
    assert chunks[-1].choices[0].finish_reason == choice.finish_reason == "length"
    assert last.usage.completion_tokens == whole.usage.completion_tokens == 40
    assert last.choices == []


def test_a_prompt_of_token_ids_equals_its_text_and_hits_the_cache(node):
    options = {"return_token_ids": True, "ignore_eos": True}
    first = node.complete("A prompt that fills two blocks of KV, with some to spare.", **options)
    [choice] = first.json()["choices"]
    second = node.complete(choice["prompt_token_ids"], **options).json()
    assert len(choice["token_ids"]) == 16
    assert second["choices"][0]["token_ids"] == choice["token_ids"]
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] >= 32


def test_a_seed_repeats_its_draws(node):
    def drawn(**options):
        options |= {"temperature": 1, "top_k": 40, "top_p": 0.9, "ignore_eos": True}
        return node.complete(return_token_ids=True, **options).json()["choices"][0]["token_ids"]

    assert drawn(seed=1) == drawn(seed=1) != drawn(seed=-2)
    assert drawn() != drawn()
    assert drawn(seed=-1) != drawn(seed=-1)


def test_the_end_token_stops_a_request_unless_it_is_ignored(node):
    options = {"temperature": 5, "seed": 3, "max_tokens": 5000, "return_token_ids": True}
    [stopped] = node.complete(**options).json()["choices"]
    assert (stopped["finish_reason"], stopped["token_ids"][-1]) == ("stop", 0)
    options["max_tokens"] = len(stopped["token_ids"]) + 2
    [ignored] = node.complete(ignore_eos=True, **options).json()["choices"]
    assert (ignored["finish_reason"], ignored["token_ids"][:-2]) == ("length", stopped["token_ids"])


def test_a_stop_string_cuts_the_text_and_the_audit_agrees(node, client):
    text = client.completions.create(prompt="Hello", **LONG).choices[0].text
    stop = next(text[at : at + 3] for at in range(8, 30) if text[at : at + 3].isascii())
    whole = client.completions.create(prompt="Hello", stop=stop, **LONG)
    chunks = client.completions.create(prompt="Hello", stop=[stop, "☃"], stream=True, **LONG)
    assert (
        whole.choices[0].text == "".join(c.choices[0].text for c in chunks) == text.split(stop)[0]
    )
    told = story(node.db, whole.id)
    assert whole.choices[0].finish_reason == told["outcome"] == "stop"
    assert whole.usage.completion_tokens == told["output_tokens"] < 40


def test_an_urgent_request_evicts_background_work_and_explain_says_so(node):
    before = node.metric("vllm:num_preemptions_total")
    with ExitStack() as streams:
        for _ in range(2):
            newest = events(streams.enter_context(closing(node.stream(priority=9))))
            victim = next(newest)["id"]
            streams.callback(newest.close)
        urgent = node.complete(priority=0).json()["id"]
    assert node.metric("vllm:num_preemptions_total") == before + 1
    story(node.db, victim)
    told = json.loads(kvplane("explain", victim, "--db", node.db, "--json").stdout)
    assert (told["id"], told["outcome"]) == (victim, "aborted")
    assert [e["beneficiary"] for e in told["events"] if e["verdict"] == "preempted"] == [urgent]


def test_a_full_queue_answers_429_and_an_oversize_prompt_400_without_waiting(node):
    with ExitStack() as streams:
        responses = [node.stream(), node.stream()]
        with ThreadPoolExecutor(4) as pool:  # together, since each waits a second for its status
            responses += pool.map(node.stream, ["Hello"] * 4)
        responses.append(node.stream())
        for response in responses:
            streams.callback(response.close)
        assert [response.status_code for response in responses] == [200] * 6 + [429]
        assert int(responses[-1].headers["retry-after"]) >= 1
        refused = node.complete([5] * 40_000, max_tokens=7)
        assert node.metric("vllm:num_requests_waiting") == 4
        responses[-2].close()
        queued = story(node.db, responses[-2].headers["x-request-id"])
    assert refused.status_code == 400
    assert "32000 tokens, but the request needs 40007: 40000" in refused.json()["error"]["message"]
    assert story(node.db, refused.headers["x-request-id"])["outcome"] == "refused"
    assert story(node.db, responses[-1].headers["x-request-id"])["outcome"] == "shed"
    assert (queued["outcome"], queued["output_tokens"]) == ("aborted", 0)


def test_a_tenant_and_a_tier_reach_the_audit(node):
    body = {"prompt": "Hi", "service_tier": "batch"}
    answer = node.http.post("/v1/completions", json=body, headers={"x-kvplane-tenant": "acme"})
    told = story(node.db, answer.json()["id"])
    assert (told["tenant"], told["priority"]) == ("acme", 2)


def test_a_client_that_leaves_before_a_whole_response_aborts_it(node):
    body = {"prompt": "Hi", "max_tokens": 30000, "ignore_eos": True, "request_id": "left-early"}
    data = json.dumps(body).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", node.http.base_url.port)) as connection:
        connection.sendall(head.encode() + data)
        eventually(lambda: node.metric("vllm:num_requests_running") == 1)
    assert story(node.db, "left-early")["outcome"] == "aborted"


def test_two_requests_with_one_callers_id_both_finish(node):
    def send(_):
        return node.complete(request_id="same", max_tokens=200, ignore_eos=True).json()

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(send, range(2))
    assert first["id"] != second["id"]
    assert [story(node.db, answer["id"])["alias"] for answer in (first, second)] == ["same"] * 2


def test_counters_agree_with_what_clients_got(node):
    names = ["vllm:prompt_tokens_total", "vllm:generation_tokens_total"]
    before = [node.metric(name) for name in names]
    usage = node.complete("Count me", max_tokens=9, ignore_eos=True).json()["usage"]
    gained = [node.metric(name) - value for name, value in zip(names, before, strict=True)]
    assert gained == [usage["prompt_tokens"], 9]


@pytest.mark.parametrize(
    ("change", "status", "complaint"),
    [
        ({"model": "gpt-9"}, 404, "serves 'tiny'"),
        ({"prompt": [1, 320]}, 400, "320 at position 1 is outside"),
        ({"prompt": [-1]}, 400, "from 0 to 319"),
        ({"prompt": [2**70]}, 400, "outside the model's vocabulary"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": []}, 400, "empty"),
        ({"prompt": [1, "a"]}, 400, "string or a list of token ids"),
        ({"prompt": ["a"] * 129, "n": 2}, 400, "make 258 choices"),
        ({"prompt": None}, 400, "prompt should be"),
        ({"prompt": "\ud800"}, 400, "JSON"),
        ({"prompt": "word " * 20_000}, 400, "maximum context length is 32000"),
        ({"prompt": "word " * 1_000_000}, 400, "5000000 characters, which is at least"),
        ({"prompt": [7] * 1_000_001}, 400, "but the prompt has 1000001 tokens"),
        ({"stream_options": 1}, 400, "stream_options should be an object"),
        ({"max_tokens": 0}, 400, "max_tokens is 0"),
        ({"max_tokens": 10**30}, 400, "from 1 to"),
        ({"max_tokens": 32000}, 400, "lower max_tokens to"),
        ({"max_tokens": 5.5}, 400, "max_tokens should be a valid integer"),
        ({"temperature": -1}, 400, "temperature is -1"),
        ({"temperature": float("nan")}, 400, "temperature is nan"),
        ({"temperature": 1e308}, 400, "from 0 to 100"),
        ({"top_p": 0}, 400, "keeps no token"),
        ({"top_p": 1.5}, 400, "top_p is 1.5"),
        ({"top_k": -5}, 400, "top_k is -5"),
        ({"seed": 2**80}, 400, "seed is"),
        ({"priority": 2**40}, 400, "priority is"),
        ({"stop": [""]}, 400, "stop strings"),
        ({"stop": 7}, 400, "stop should be a string or a list"),
        ({"request_id": "a\0b"}, 400, "printable"),
        ({"request_id": "a" * 999}, 400, "up to 256"),
        ({"service_tier": "gold"}, 400, "Choose from interactive, standard, batch"),
        ({"n": 0}, 400, "n is 0"),
        ({"n": 257}, 400, "from 1 to 256"),
        ({"stop": ["x"] * 65}, 400, "up to 64 stop strings"),
        ({"stop": "x" * 1025}, 400, "1 to 1024 characters"),
        ({"stop_token_ids": [320]}, 400, "In stop_token_ids, token id 320"),
        ({"stop_token_ids": [1] * 1025}, 400, "up to 1024"),
        ({"min_tokens": 17}, 400, "min_tokens is 17, but max_tokens is 16"),
        ({"min_p": 2}, 400, "min_p is 2"),
        ({"presence_penalty": 2.5}, 400, "from -2 to 2"),
        ({"repetition_penalty": 0}, 400, "repetition_penalty is 0"),
        ({"logit_bias": {"320": 1}}, 400, "In logit_bias, token id 320"),
        ({"logit_bias": {"the": 1}}, 400, "map token ids to numbers"),
        ({"logit_bias": {"5": "nan"}}, 400, "from -100 to 100"),
        ({"logprobs": 21}, 400, "from 0 to 20"),
        ({"logprobs": 19, "n": 10, "max_tokens": 20_001}, 400, "could have 4000200 logprobs"),
        ({"logprobs": 1, "n": 100, "echo": True, "prompt": [5] * 20_000}, 400, "have 4003200"),
        ({"truncate_prompt_tokens": 0}, 400, "at least 1"),
        ({"cache_salt": "s" * 1025}, 400, "up to 1024"),
        ({"prompt_logprobs": 0, "stream": True}, 400, "A stream has no prompt_logprobs"),
        ({"prompt_logprobs": 21}, 400, "from 0 to 20"),
        ({"n": 5}, 400, "need 5 places in the queue, but --max-num-queued-reqs is 4"),
        (
            {"response_format": {"type": "text", "json_schema": {"schema": {}}}},
            400,
            "needs the type",
        ),
        ({"structured_outputs": {"disable_any_whitespace": True}}, 400, "should be False"),
        ({"suffix": "end"}, 400, "does not support this suffix"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, 400, "Give only one"),
        ({"guided_choice": []}, 400, "no choices"),
        ({"guided_json": "{"}, 400, "Cannot read guided_json"),
        ({"guided_json": 5}, 400, "should be a JSON schema"),
        ({"guided_json": {"enum": ["x" * 300_000]}}, 400, "The limit is 262144"),
        ({"guided_grammar": "root ::= ("}, 400, "Cannot read guided_grammar"),
        ({"guided_grammar": "\n" * 200_000}, 400, "GBNF may have up to 16384"),
        ({"structured_outputs": {"structural_tag": "x"}}, 400, "Cannot read structural_tag"),
        ({"response_format": {"type": "json_schema"}}, 400, "json_schema is required"),
        ({"best_of": 3}, 400, "does not support this best_of"),
    ],
)
def test_a_bad_request_gets_a_clear_4xx(node, change, status, complaint):
    response = node.http.post("/v1/completions", content=json.dumps({"prompt": "Hi"} | change))
    error = response.json()["error"]
    assert response.status_code == error["code"] == status
    assert complaint in error["message"]


@pytest.mark.parametrize(
    ("body", "status", "complaint"),
    [
        (b'{"messages": [', 400, "line 1 column 14"),
        (b"", 400, "JSON object"),
        (b"[]", 400, "JSON object"),
        (b"\xff\xfe", 400, "JSON object"),
        (b'{"x":' + b"[" * 100_000, 400, "at most 200 levels"),
        (b'\xef\xbb\xbf{"messages": []}', 400, "at least one"),
        (b'{"messages": "\xe9"}', 400, "in UTF-8"),
        (b"{}", 400, "messages is required"),
        (b'{"messages": []}', 400, "at least one"),
        (b'{"messages": [{"role": "wizard", "content": ""}]}', 400, "messages[0].role should be"),
        (
            b'{"messages": [{"role": "user", "content": [{"image_url": "data:,"}]}]}',
            400,
            "This model takes no images",
        ),
        (b"[" + b"7," * 2_000_000 + b"7]", 413, "2000000 values"),
        (b"[" + b'[],"",' * 100_000 + b"7]", 413, "200000 may be strings"),
        (json.dumps({"messages": '\\"{[,' * 2_000_001}).encode(), 400, "should be a valid"),
        (b" " * (17 << 20), 413, "over 16777216 bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body_gets_a_clear_4xx(node, body, status, complaint):
    response = node.http.post("/v1/chat/completions", content=body)
    assert response.status_code == status
    assert complaint in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"messages": HELLO * 10_001}, "at most 10000 items"),
        ({"messages": [{"role": "user"}]}, "has no content"),
        ({"messages": [HELLO[0] | {"audio": {"id": "x"}}]}, "audio is not supported"),
        ({"top_logprobs": 2}, "Set logprobs to true"),
        ({"functions": [{}]}, "Use tools"),
        ({"reasoning_effort": "some"}, "reasoning_effort should be 'none', 'minimal'"),
        ({"chat_template": "{{ 1 }}"}, "does not support this chat_template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "may not set chat_template"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "Choose one"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tool_choice": "any"}, "should be none, auto, required"),
        ({"tools": [TOOL], "tool_choice": TOOL | {"function": {"name": "g"}}}, "no tool 'g'"),
        ({"tools": [TOOL, TOOL]}, "same name"),
        ({"tools": [TOOL | {"function": {"name": 'a"b'}}]}, "tools[0].function.name"),
    ],
)
def test_a_bad_chat_gets_a_clear_400(node, change, complaint):
    response = node.http.post("/v1/chat/completions", json={"messages": HELLO} | change)
    assert response.status_code == 400
    assert complaint in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "change",
    [
        {"temperature": 1e-300},
        {"temperature": 100, "top_k": 2**31 - 1, "top_p": 1e-300},
        {"seed": 2**64 - 1, "temperature": 1, "priority": -(2**31)},
        {"n": 1, "logprobs": None, "presence_penalty": 0.0, "user": "ann", "stop": []},
        {"prompt": ["one prompt in a list"]},
        {"max_tokens": 3, "max_completion_tokens": 16, "response_format": {"type": "text"}},
        {"structured_outputs": {"whitespace_pattern": None, "disable_any_whitespace": False}},
    ],
)
def test_odd_but_sound_parameters_run(node, change):
    assert node.complete(ignore_eos=True, **change).json()["usage"]["completion_tokens"] == 16


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (CompletionBody, {"prompt": [1.5] * 1000, "stop": [1] * 1000}),
        (CompletionBody, {"prompt": [[1.5] * 1000] * 2}),
        (ChatBody, {"messages": [{}] * 1000}),
        (ChatBody, {"messages": [{"role": "user", "tool_calls": [7] * 1000}]}),
    ],
)
def test_a_long_list_of_mistakes_is_not_read_to_its_end(kind, body):
    with pytest.raises(pydantic.ValidationError) as refusal:
        kind.model_validate(body)
    assert refusal.value.error_count() < 10


def test_an_unknown_route_has_the_same_shape_of_error(node):
    for path, code, cure in (("/v1/nothing", 404, "/v1/models"), ("/v1/completions", 405, "POST")):
        error = node.http.get(path).json()["error"]
        assert (error["code"], cure in error["message"]) == (code, True)


def test_a_path_with_a_last_slash_is_redirected(node):
    moved = node.http.post("/v1/completions/?a=1", json={"prompt": "Hi"})
    assert (moved.status_code, moved.headers["location"]) == (307, "/v1/completions?a=1")
    assert node.http.get("/v1/nothing/").status_code == 404


def exchange(node, head, body=b""):
    """All that the node sends until it closes the connection."""
    with socket.create_connection(("127.0.0.1", node.http.base_url.port), 60) as connection:
        connection.sendall(head + b"\r\nContent-Length: %d\r\n\r\n" % len(body) + body)
        return connection.makefile("rb").read()


def test_a_stream_over_http_1_0_ends_by_closing_even_if_asked_to_stay_open(node):
    head = b"POST /v1/completions HTTP/1.0\r\nConnection: keep-alive"
    answer = exchange(node, head, b'{"prompt": "Hi", "stream": true}')
    assert answer.endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize(
    "header",
    [b"Cookie: " + b"a" * 30_000, b"X-Request-Id: \xe9", b"X-Llm-D-Inference-Objective: \xe9"],
    ids=["long", "id", "objective"],
)
def test_a_header_may_be_long_or_not_utf_8(node, header):
    answer = exchange(node, b"POST /v1/completions HTTP/1.0\r\n" + header, b'{"prompt": "Hi"}')
    assert answer.startswith(b"HTTP/1.0 200")


def test_an_offer_of_http_2_is_passed_over_and_the_body_is_read(node):
    """Java's client makes it by default, and so does `curl --http2`."""
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMA"}
    body = b'{"prompt": "Hi", "max_tokens": 1}'
    with closing(HTTPConnection("127.0.0.1", node.http.base_url.port, timeout=60)) as connection:
        for sent in (body, iter([body[:9], body[9:]]), body + b" " * 500_000):
            connection.request("POST", "/v1/completions", sent, offer)
            assert json.load(connection.getresponse())["usage"]["prompt_tokens"] == 2


def test_a_malformed_header_gets_400_and_stays_out_of_the_log(node):
    answer = exchange(node, b"GET /v1/models HTTP/1.0\r\nAuthorization: Bearer hush\x01")
    assert answer.startswith(b"HTTP/1.0 400")
    assert "hush" not in node.log


def test_a_body_for_the_other_route_is_told_so(node):
    answer = node.http.post("/v1/completions", json={"messages": []})
    assert "use /v1/chat/completions" in answer.json()["error"]["message"]


def test_the_list_of_models_may_end_in_a_slash(node):
    assert node.http.get("/v1/models/").json() == node.http.get("/v1/models").json()
