import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from kvplane.v1 import inference_pb2_grpc
from kvplane.v1.inference_pb2 import GenerateRequest
from support.processes import story

ENDLESS = {"text": "Hello", "ignore_eos": True}


@pytest.fixture
def channel(node):
    with grpc.insecure_channel(node.grpc_address) as opened:
        yield opened


@pytest.fixture
def generate(channel):
    stub = inference_pb2_grpc.InferenceStub(channel)
    return lambda timeout=None, **fields: stub.Generate(GenerateRequest(**fields), timeout)


def test_generate_streams_what_http_answers(node, generate):
    responses = list(generate(**ENDLESS, max_tokens=16, temperature=0, priority=3))
    [choice] = node.complete("Hello", ignore_eos=True, return_token_ids=True).json()["choices"]
    assert [token for r in responses for token in r.token_ids] == choice["token_ids"]
    assert "".join(response.text for response in responses) == choice["text"]
    assert (responses[-1].finish_reason, responses[-1].usage.completion_tokens) == ("length", 16)
    assert story(node.db, responses[0].id)["priority"] == 3


def test_the_newer_fields_mean_what_they_do_over_http(node, generate):
    asked = {"max_tokens": 12, "min_tokens": 12, "seed": 7, "n": 2, "temperature": 1, "min_p": 0.05}
    asked |= {"presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.3}
    asked |= {"logit_bias": {70: 3}, "logprobs": 2, "truncate_prompt_tokens": 3}
    responses = list(generate(text="Hello", **asked, prompt_logprobs=0))
    answer = node.complete("Hello", **asked, return_token_ids=True).json()
    for choice in answer["choices"]:
        ours = [response for response in responses if response.index == choice["index"]]
        entries = [entry for response in ours for entry in response.logprobs]
        assert [entry.token_id for entry in entries] == choice["token_ids"]
        expected = pytest.approx(choice["logprobs"]["token_logprobs"], abs=1e-4)
        assert [entry.logprob for entry in entries] == expected
        assert {len(entry.top_token_ids) for entry in entries} == {2}
        assert [len(r.prompt_logprobs) for r in ours] == [2] + [0] * (len(ours) - 1)


@pytest.mark.parametrize(
    ("fields", "text", "stop"),
    [
        ({"choice": {"choices": ["yes"]}}, "yes", ""),
        ({"json_schema": '{"const": true}'}, "true", ""),
        ({"regex": "abcd", "stop": ["c"]}, "ab", "c"),
        (
            {"grammar": 'start: "abcd"', "stop": ["c"], "include_stop_str_in_output": True},
            "abc",
            "c",
        ),
    ],
)
def test_output_follows_its_constraint(generate, fields, text, stop):
    responses = list(generate(text="Hello", **fields))
    assert "".join(response.text for response in responses) == text
    assert (responses[-1].finish_reason, responses[-1].stop_string) == ("stop", stop)


def test_only_equal_salts_share_the_cache(generate):
    def cached(salt):
        return list(generate(text="!" * 40, max_tokens=1, cache_salt=salt))[-1].usage.cached_tokens

    assert [cached(salt) for salt in "aba"] == [0, 0, 32]


@pytest.mark.parametrize(
    ("fields", "code", "complaint"),
    [
        ({}, "INVALID_ARGUMENT", "no prompt"),
        ({"token_ids": {"ids": [999]}}, "INVALID_ARGUMENT", "vocabulary"),
        ({"text": "Hi", "max_tokens": 99999}, "INVALID_ARGUMENT", "32000"),
        ({"chat": {}}, "INVALID_ARGUMENT", "no messages"),
        ({"text": "Hi", "model": "other"}, "NOT_FOUND", "tiny"),
    ],
)
def test_a_bad_request_gets_its_status(generate, fields, code, complaint):
    with pytest.raises(grpc.RpcError) as failure:
        list(generate(**fields))
    assert failure.value.code().name == code
    assert complaint in failure.value.details()


def test_health_and_reflection_are_standard(channel):
    health, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
    watch = health.Watch(request)
    assert (
        health.Check(request).status == next(watch).status == health_pb2.HealthCheckResponse.SERVING
    )
    watch.cancel()
    assert "kvplane.v1.Inference" in ProtoReflectionDescriptorDatabase(channel).get_services()
